"""Who holds which block of the KV cache, and the prefix cache that finds a block by its tokens."""
