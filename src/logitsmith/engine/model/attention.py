"""Attention for a step whose sequences are packed into one row of tokens, over the block KV cache."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from logitsmith.engine.model.cache import BLOCK, KVCache, blocks_for
from logitsmith.engine.scheduler import Chunk


def packed_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, *, packed: "PackedBatch", **layer: Any
) -> tuple[Tensor, None]:
    """The function for transformers' `AttentionInterface`. Its tensors are [1, head, token, width]."""
    packed.store(module.layer_idx, key[0].transpose(0, 1), value[0].transpose(0, 1))
    queries = query[0].transpose(0, 1) * layer["scaling"]
    return packed.attend(module.layer_idx, queries, layer.get("sliding_window"), layer.get("softcap"))[None], None


class PackedBatch:
    """The layout of one step, worked out once for all layers. One-token chunks must come first."""

    def __init__(self, chunks: list[Chunk], cache: KVCache) -> None:
        device = cache.keys[0].device
        places = [(generation, position) for generation, start, end in chunks for position in range(start, end)]
        columns = [
            (generation.token_ids[at], at, generation.blocks[at // BLOCK], at % BLOCK) for generation, at in places
        ]
        self.token_ids, self.positions, self._blocks, self._offsets = torch.tensor(columns, device=device).T
        self._cache = cache
        for generation, start, end in chunks:
            cache.begin(generation.blocks, start, end)
        single = [chunk for chunk in chunks if chunk.end - chunk.start == 1]
        self._parts: list[_Part] = [_Decode(single, device)] if single else []
        self._parts += [_Prefill(chunk, device) for chunk in chunks[len(single) :]]
        self._sizes = [len(part.positions) for part in self._parts]

    def store(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self._cache.keys[layer][self._blocks, :, self._offsets] = keys
        self._cache.values[layer][self._blocks, :, self._offsets] = values

    def attend(self, layer: int, queries: Tensor, window: int | None, softcap: float | None) -> Tensor:
        """Scaled queries in, results out, both [token, head, width]."""
        keys, values = self._cache.keys[layer], self._cache.values[layer]
        pairs = zip(self._parts, queries.split_with_sizes(self._sizes), strict=True)
        results = [part.attend(own, keys, values, window, softcap) for part, own in pairs]
        return results[0] if len(results) == 1 else torch.cat(results)


class _Part:
    """Queries at `positions` of their sequences, each looking at `length` cached positions."""

    def __init__(self, positions: Tensor, length: int) -> None:
        self.positions = positions
        self._length = length
        self._hidden: dict[int | None, Tensor] = {}

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, window: int | None, cap: float | None) -> Tensor:
        raise NotImplementedError

    def hidden(self, window: int | None) -> Tensor:
        """[query, length]: true where a position is in the query's future or behind its sliding window."""
        if window not in self._hidden:
            age = self.positions[:, None] - torch.arange(self._length, device=self.positions.device)
            self._hidden[window] = age < 0 if window is None else (age < 0) | (age >= window)
        return self._hidden[window]


class _Prefill(_Part):
    """Several tokens of one sequence."""

    def __init__(self, chunk: Chunk, device: torch.device) -> None:
        super().__init__(torch.arange(chunk.start, chunk.end, device=device), chunk.end)
        self._blocks = torch.tensor(chunk.generation.blocks[: blocks_for(chunk.end)], device=device)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, window: int | None, cap: float | None) -> Tensor:
        queries, hidden = queries.transpose(0, 1)[None], self.hidden(window)
        keys, values = self._gather(keys), self._gather(values)
        if cap is None:
            result = scaled_dot_product_attention(queries, keys, values, ~hidden, scale=1.0, enable_gqa=True)
        else:
            scores = torch.unflatten(queries, 1, (keys.shape[1], -1)) @ keys.mT[:, :, None]
            result = (_weights(scores, hidden, cap) @ values[:, :, None]).flatten(1, 2)
        return result[0].transpose(0, 1)

    def _gather(self, pool: Tensor) -> Tensor:
        return pool.index_select(0, self._blocks).transpose(0, 1).flatten(1, 2)[None, :, : self._length]


class _Decode(_Part):
    """One token each of many sequences, attended together without copying their keys and values.

    Each block is multiplied where it lies by its owner's query. Only the scores, which are far smaller than the
    blocks, are gathered into rows for the softmax, and the weights go back the same way.
    """

    def __init__(self, chunks: list[Chunk], device: torch.device) -> None:
        owned = [chunk.generation.blocks[: blocks_for(chunk.end)] for chunk in chunks]
        width = max(map(len, owned))
        super().__init__(torch.tensor([chunk.start for chunk in chunks], device=device), width * BLOCK)
        place = {block: row * width + at for row, blocks in enumerate(owned) for at, block in enumerate(blocks)}
        span = range(min(place), max(place) + 1)
        scattered = len(span) > 2 * len(place)  # then a copy is cheaper than reading the blocks between
        read = sorted(place) if scattered else span
        index = {block: at for at, block in enumerate(read)}
        self._read = torch.tensor(read, device=device) if scattered else slice(span.start, span.stop)
        # For each block read, its cell in the table. A block of no row borrows cell 0, and its result is never used.
        self._cells = torch.tensor([place.get(block, 0) for block in read], device=device)
        self._owners = self._cells // width
        # Short rows are padded with their own first block, so that not even a NaN can cross between rows.
        table = [index[block] for blocks in owned for block in blocks + blocks[:1] * (width - len(blocks))]
        self._table = torch.tensor(table, device=device)
        real = [[at < len(blocks) for at in range(width)] for blocks in owned]
        self._real = torch.tensor(real, device=device)[:, :, None]

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, window: int | None, cap: float | None) -> Tensor:
        rows, heads, _ = queries.shape
        keys, values = keys[self._read], values[self._read]
        grouped = torch.unflatten(queries.index_select(0, self._owners), 1, (keys.shape[1], -1))
        scores = grouped @ keys.mT  # [block, KV head, group, BLOCK]
        by_row = scores.index_select(0, self._table).view(rows, -1, heads, BLOCK).transpose(1, 2).flatten(2)
        weights = _weights(by_row, self.hidden(window)[:, None], cap)  # [row, head, position]
        by_cell = weights.view(rows, heads, -1, BLOCK).transpose(1, 2).flatten(0, 1)
        shares = by_cell.index_select(0, self._cells).view(scores.shape) @ values
        shares = shares.index_select(0, self._table).view(rows, -1, queries[0].numel())
        return (shares * self._real).sum(1).view(queries.shape)


def _weights(scores: Tensor, hidden: Tensor, softcap: float | None) -> Tensor:
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    return scores.masked_fill(hidden, -torch.inf).softmax(-1, dtype=torch.float32).to(scores.dtype)
