"""Who holds which block of the KV cache, and the prefix cache that finds a block by its tokens.

On the slow path, whole states take the place of blocks.
"""
