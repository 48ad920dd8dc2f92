"""The model: loading it, its attention over a packed step, and its KV cache."""
