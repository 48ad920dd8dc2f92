"""The OpenAI-compatible server. Its public surface is `logitsmith serve` and the HTTP routes, not these modules."""
