"""Stands in for the parts of vLLM that its V1 logits processors import, so that their files load unchanged."""
