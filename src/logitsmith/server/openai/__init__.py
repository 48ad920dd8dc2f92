"""OpenAI's API: from a request's body to the engine's requests, and from its deltas to replies and errors."""
