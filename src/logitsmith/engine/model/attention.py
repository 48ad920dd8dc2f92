"""Attention for a step whose sequences are packed into one row of tokens, over the block KV cache."""

import itertools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from logitsmith.engine.chunk import Chunk
from logitsmith.engine.model.cache import BLOCK, KVCache, blocks_for


def packed_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, *, packed: "PackedBatch", **layer: Any
) -> tuple[Tensor, None]:
    """The function for transformers' `AttentionInterface`. Its tensors are [1, head, token, width]."""
    packed.store(module.layer_idx, key[0].transpose(0, 1), value[0].transpose(0, 1))
    queries = query[0].transpose(0, 1) * layer["scaling"]
    return packed.attend(module.layer_idx, queries, layer.get("sliding_window"), layer.get("softcap"))[None], None


class PackedBatch:
    """The layout of one step, worked out once for all layers. Prefills must come last."""

    def __init__(self, chunks: list[Chunk], cache: KVCache) -> None:
        device = cache.keys[0].device
        columns, decodes, prefills = [], [], []
        for chunk in chunks:
            places, token_ids = [block.place for block in chunk.generation.table.blocks], chunk.token_ids
            positions = range(chunk.start, chunk.start + len(token_ids))
            cache.begin(places, positions.start, positions.stop)
            for token_id, at in zip(token_ids, positions, strict=True):
                columns.append((token_id, at, places[at // BLOCK], at % BLOCK))
            if chunk.is_prefill:
                prefills.append(_Prefill(positions, places, device))
            else:
                decodes += [(at, places[: at // BLOCK + 1]) for at in positions]
        self.token_ids, self.positions, self._blocks, self._offsets = torch.tensor(columns, device=device).T
        self._cache = cache
        self._parts: list[_Part] = [_Decode(decodes, device), *prefills] if decodes else [*prefills]
        self._sizes = [len(part.positions) for part in self._parts]

    def store(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self._cache.keys[layer][self._blocks, :, self._offsets] = keys
        self._cache.values[layer][self._blocks, :, self._offsets] = values

    def are_finite(self) -> list[bool]:
        """After the pass, whether each packed token's keys and values are. A NaN in any layer reaches the last."""
        keys, values = (pool[-1][self._blocks, :, self._offsets] for pool in (self._cache.keys, self._cache.values))
        finite: list[bool] = (keys.isfinite() & values.isfinite()).flatten(1).all(1).tolist()
        return finite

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

    def __init__(self, positions: range, places: list[int], device: torch.device) -> None:
        super().__init__(torch.arange(positions.start, positions.stop, device=device), positions.stop)
        self._blocks = torch.tensor(places[: blocks_for(positions.stop)], device=device)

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
    """Single tokens, each with its position and the places of its blocks, attended without copying keys and values.

    Each block is multiplied where it lies by the queries of the rows that read it: one, or several if sequences share
    it or a sequence has drafts. Only the scores, which are far smaller than the blocks, are gathered into rows for the
    softmax, and the weights go back the same way. A *cell* is one row's use of one block, in a [row, width] table.
    """

    def __init__(self, rows: list[tuple[int, list[int]]], device: torch.device) -> None:
        width = max(len(places) for _, places in rows)
        super().__init__(torch.tensor([position for position, _ in rows], device=device), width * BLOCK)
        cells_of: dict[int, list[int]] = defaultdict(list)
        for row, (_, places) in enumerate(rows):
            for cell, place in enumerate(places, start=row * width):
                cells_of[place].append(cell)
        # Blocks are multiplied together if they have about as many readers: 1, up to 4, up to 16, and so on.
        classes: dict[int, dict[int, list[int]]] = defaultdict(dict)
        for place, cells in cells_of.items():
            classes[((len(cells) - 1).bit_length() + 1) // 2][place] = cells
        self._groups = [_BlockGroup(each, width, device) for each in classes.values()]
        results = itertools.chain.from_iterable(group.result_cells for group in self._groups)
        result_of = {cell: at for at, cell in enumerate(results)}
        # Short rows are padded with their own first cell, so that not even a NaN can cross between rows.
        firsts = range(0, len(rows) * width, width)
        table = [result_of.get(first + at, result_of[first]) for first in firsts for at in range(width)]
        self._table = torch.tensor(table, device=device)
        real = [[at < len(places) for at in range(width)] for _, places in rows]
        self._real = torch.tensor(real, device=device)[:, :, None]

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, window: int | None, cap: float | None) -> Tensor:
        rows, heads, _ = queries.shape
        scores = self._by_cell([group.scores(queries, keys) for group in self._groups])
        by_row = scores.view(rows, -1, heads, BLOCK).transpose(1, 2).flatten(2)
        weights = _weights(by_row, self.hidden(window)[:, None], cap)  # [row, head, position]
        by_cell = weights.view(rows, heads, -1, BLOCK).transpose(1, 2).flatten(0, 1)
        shares = self._by_cell([group.shares(by_cell, values) for group in self._groups])
        return (shares.view(rows, -1, queries[0].numel()) * self._real).sum(1).view(queries.shape)

    def _by_cell(self, results: list[Tensor]) -> Tensor:
        return (results[0] if len(results) == 1 else torch.cat(results)).index_select(0, self._table)


class _BlockGroup:
    """Blocks that one product takes, padded to the same number of readers. Results are [block x reader, head, ...]."""

    def __init__(self, cells_of: dict[int, list[int]], width: int, device: torch.device) -> None:
        span = range(min(cells_of), max(cells_of) + 1)
        scattered = len(span) > 2 * len(cells_of)  # then a copy is cheaper than reading the blocks between
        read = sorted(cells_of) if scattered else span
        self._read = torch.tensor(read, device=device) if scattered else slice(span.start, span.stop)
        self._readers = max(map(len, cells_of.values()))
        padding = [-1] * self._readers
        self.result_cells = [cell for place in read for cell in (cells_of.get(place, []) + padding)[: self._readers]]
        # Padding borrows cell 0, and its result is never used.
        self._cells = torch.tensor(self.result_cells, device=device).clamp(min=0)
        self._rows = self._cells // width

    def scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        return self._product(queries.index_select(0, self._rows), keys[self._read].mT)

    def shares(self, weights: Tensor, values: Tensor) -> Tensor:
        return self._product(weights.index_select(0, self._cells), values[self._read])

    def _product(self, left: Tensor, blocks: Tensor) -> Tensor:
        """`left` is [block x reader, head, m], and `blocks` is [block, KV head, m, n]."""
        count, kv_heads, _, size = blocks.shape
        if self._readers == 1:  # the usual case, which needs no reordering
            return (left.view(count, kv_heads, -1, left.shape[2]) @ blocks).view(count, -1, size)
        grouped = left.view(count, self._readers, kv_heads, -1, left.shape[2]).transpose(1, 2)
        product = (grouped.flatten(2, 3) @ blocks).view(*grouped.shape[:-1], size)
        return product.transpose(1, 2).reshape(len(left), -1, size)


def _weights(scores: Tensor, hidden: Tensor, softcap: float | None) -> Tensor:
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    return scores.masked_fill(hidden, -torch.inf).softmax(-1, dtype=torch.float32).to(scores.dtype)
