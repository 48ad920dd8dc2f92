"""Adapters for other engines. They translate onto `Sampler`, and hold no sampling logic of their own."""
