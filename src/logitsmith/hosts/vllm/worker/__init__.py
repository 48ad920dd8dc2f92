"""The `Worker` route: logitsmith draws the token, in place of vLLM's sampler."""
