"""The `Processors` route: a logits processor, after which vLLM goes on to draw the token."""
