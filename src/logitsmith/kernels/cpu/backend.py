"""The Python side of the CPU kernel: allocates the results, packs a job and launches it."""

import ctypes
import math
from array import array
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from logitsmith.kernels import bitmask
from logitsmith.kernels.backend import DTYPES, Outcome, Rows
from logitsmith.kernels.cpu import threads
from logitsmith.kernels.cpu.buffers import Buffers
from logitsmith.kernels.cpu.job import SAMPLE
from logitsmith.kernels.layout import Stage, Status, Value
from logitsmith.kernels.state import State

_VALUES = len(Value)
_PARALLEL_FROM = 32_768  # logits in a launch; fewer take less time than waking a thread


class CpuBackend:
    """One for each sampler, since it holds the threads' workspaces."""

    def __init__(self) -> None:
        self._workspace = np.empty(0, np.uint8)
        self._workspace_for = (0, 0)  # vocabulary size, threads
        self._workspace_fields = (0, 0)
        self._tables: tuple[Any, Any, Any] = (None, None, None)
        self._table_fields = (0, 0, 0)
        self._buffers = Buffers()

    def sample(self, logits: torch.Tensor, state: State, rows: Rows) -> Outcome:
        count, top = len(rows.slots), max(rows.top, 0)
        tokens, status = np.empty(count, np.int64), np.empty(count, np.int64)
        values = np.empty((count, _VALUES))
        top_tokens, top_logprobs = _top_arrays(count, top) if top else _no_top_arrays(count)
        tops = (_address(top_tokens), _address(top_logprobs)) if top else (0, 0)
        results = (_address(status), _address(tokens), _address(values), top, *tops, 0, 0, 0)
        self._launch(logits, state, rows, count, SAMPLE, results)
        return Outcome(tokens, status, values, top_tokens, top_logprobs)

    def export(
        self, logits: torch.Tensor, state: State, rows: Rows, which: NDArray[np.int64], stage: Stage
    ) -> tuple[torch.Tensor, NDArray[np.int64]]:
        return self.export_with_masks(logits, state, rows, which, stage)[:2]

    def export_with_masks(
        self, logits: torch.Tensor, state: State, rows: Rows, which: NDArray[np.int64], stage: Stage
    ) -> tuple[torch.Tensor, NDArray[np.int64], NDArray[np.int32]]:
        which, status = np.array(which, np.int64), np.empty(len(which), np.int64)
        exported = self._buffers.take(len(which), state.vocab_size)
        masks = np.empty((len(which), bitmask.words(state.vocab_size)), np.int32)
        results = (_address(status), 0, 0, 0, 0, 0, _address(which), _address(exported), _address(masks))
        self._launch(logits, state, rows, len(which), stage, results)
        if status.any():  # Status.OK is 0
            exported[status != Status.OK] = 0 if stage == Stage.FINAL else -math.inf
        return torch.from_numpy(exported), status, masks

    def _launch(
        self, logits: torch.Tensor, state: State, rows: Rows, count: int, stage: int, results: tuple[int, ...]
    ) -> None:
        if not count:
            return
        stride, step = logits.stride()
        if step != 1:
            logits = logits.contiguous()
            stride = logits.stride(0)
        # All of torch's threads or one: OpenMP ends and starts threads whenever the size of a team changes.
        team = threads.available() if count > 1 and count * state.vocab_size >= _PARALLEL_FROM else 1
        source = (logits.data_ptr(), stride * logits.itemsize, DTYPES.index(logits.dtype), state.vocab_size)
        memory = self._memory(state.vocab_size, min(team, count))
        job = array("q", (0, 0, count, stage, *memory, *source, *self._state(state), *_row_fields(rows), *results))
        threads.run(self._work, job.buffer_info()[0], team)

    @cached_property
    def _work(self) -> Any:
        from logitsmith.kernels.cpu.pipeline import work

        return work

    def _memory(self, vocab_size: int, team: int) -> tuple[int, int]:
        if vocab_size != self._workspace_for[0] or team > self._workspace_for[1]:
            from logitsmith.kernels.cpu.row import row_bytes

            size = row_bytes(vocab_size)
            self._workspace = np.empty(2 * size * team + 64, np.uint8)
            self._workspace_for = (vocab_size, team)
            self._workspace_fields = (-(-_address(self._workspace) // 64) * 64, size)
        return self._workspace_fields

    def _state(self, state: State) -> tuple[int, int, int]:
        slots, entries, masks = self._tables
        if slots is not state.slots or entries is not state.entries or masks is not state.masks:
            self._tables = (state.slots, state.entries, state.masks)
            self._table_fields = (state.slots.ctypes.data, state.entries.ctypes.data, state.masks.ctypes.data)
        return self._table_fields


def _top_arrays(count: int, top: int) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    return np.empty((count, top), np.int64), np.empty((count, top))


@cache
def _no_top_arrays(count: int) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Arrays with no items can be shared between steps."""
    return _top_arrays(count, 0)


def _row_fields(rows: Rows) -> tuple[int, ...]:
    if rows.extras is None:
        return _address(rows.slots), 0, 0, 0, 0, 0, 0
    arrays = (rows.slots, rows.extras.view(np.int64), rows.edit_tokens, rows.edit_values, rows.masks)
    processed = 0 if rows.processed is None else rows.processed.data_ptr()
    return *map(_address, arrays), processed, _address(rows.processed_masks)


def _address(values: NDArray[Any] | None) -> int:
    """Three times as fast as `values.ctypes.data`."""
    if values is None or not values.size:
        return 0
    return ctypes.addressof(ctypes.c_char.from_buffer(values))  # type: ignore[arg-type]
