"""The KV cache: the tensors of one pool of fixed-size blocks, each known by its place in the pool."""

from typing import Any

import torch

BLOCK = 32  # tokens
DEFAULT_BYTES = 4 * 2**30


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


def token_bytes(config: Any, dtype: torch.dtype) -> int:
    layers, heads, width = _shape(config)
    return 2 * layers * heads * width * dtype.itemsize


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

    def begin(self, places: list[int], start: int, end: int) -> None:
        """Make ready to write these positions, by clearing the block that they will begin and perhaps not fill.

        Attention reads whole blocks, and a NaN left by the last owner would survive a weight of zero.
        """
        last = (end - 1) // BLOCK
        if start <= last * BLOCK:
            self.clear(places[last], 0)

    def clear(self, place: int, start: int) -> None:
        self._pool[:, :, place, :, start:] = 0

    def copy(self, source: int, target: int, start: int, end: int) -> None:
        """Give one block another's keys and values at these offsets."""
        self.begin([target], start, end)
        self._pool[:, :, target, :, start:end] = self._pool[:, :, source, :, start:end]

    def move(self, source: int, target: int) -> None:
        self._pool[:, :, target] = self._pool[:, :, source]

    def swap(self, first: int, second: int) -> None:
        saved = self._pool[:, :, first].clone()
        self.move(second, first)
        self._pool[:, :, second] = saved
