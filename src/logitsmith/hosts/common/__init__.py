"""What the adapters share. It reaches the sampler only through public calls, as they do."""
