"""The KV cache: one pool of fixed-size blocks, lent to sequences."""

import heapq
from typing import Any

import torch

BLOCK = 32  # tokens
DEFAULT_BYTES = 4 * 2**30


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


def affordable_tokens(config: Any, dtype: torch.dtype) -> int:
    """How many tokens fit the default memory budget."""
    layers, heads, width = _shape(config)
    return DEFAULT_BYTES // (2 * layers * heads * width * dtype.itemsize)


def _shape(config: Any) -> tuple[int, int, int]:
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return config.num_hidden_layers, heads, width


class KVCache:
    def __init__(self, config: Any, tokens: int, dtype: torch.dtype, device: torch.device) -> None:
        layers, heads, width = _shape(config)
        self.size = blocks_for(tokens)
        # On a CPU the system supplies a page when it is first written, so an unused budget costs nothing.
        self._pool = torch.empty(2, layers, self.size, heads, BLOCK, width, dtype=dtype, device=device)
        self.keys, self.values = self._pool[0].unbind(), self._pool[1].unbind()  # [block, head, BLOCK, width] a layer
        self.release_all()

    @property
    def used(self) -> int:
        return self.size - len(self._free)

    def has_room(self, tokens: int) -> bool:
        return blocks_for(tokens) <= len(self._free)

    def grow(self, blocks: list[int], tokens: int) -> bool:
        """Extend `blocks` to hold this many tokens, or change nothing and return False."""
        missing = blocks_for(tokens) - len(blocks)
        if missing > len(self._free):
            return False
        # Lowest first keeps a batch's blocks close together, where attention reads them in place.
        blocks += [heapq.heappop(self._free) for _ in range(missing)]
        return True

    def begin(self, blocks: list[int], start: int, end: int) -> None:
        """Make ready to write these positions, by clearing the block that they will begin and perhaps not fill.

        Attention reads whole blocks, and a NaN left by the last owner would survive a weight of zero.
        """
        last = (end - 1) // BLOCK
        if start <= last * BLOCK:
            self._pool[:, :, blocks[last]] = 0

    def copy(self, source: list[int], target: list[int], start: int, end: int) -> None:
        """Give one sequence another's keys and values at these positions."""
        self.begin(target, start, end)
        for at in range(start // BLOCK, blocks_for(end)):
            length = min(end - at * BLOCK, BLOCK)
            self._pool[:, :, target[at], :, :length] = self._pool[:, :, source[at], :, :length]

    def release(self, blocks: list[int]) -> None:
        while blocks:
            heapq.heappush(self._free, blocks.pop())

    def release_all(self) -> None:
        self._free = list(range(self.size))
