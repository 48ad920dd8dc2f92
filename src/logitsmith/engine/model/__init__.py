"""The model: loading it, its attention over a packed step, its KV cache, and the slow path for other models."""
