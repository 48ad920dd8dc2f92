"""Adapters for other engines. They use only the public calls of `Sampler`, and hold no sampling logic."""
