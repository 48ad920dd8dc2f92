"""Runs `BatchProcessor`s, the classes written for vLLM's V1 interface, inside a step."""
