"""One step's launches, and the host-side preparation that they need."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from numpy.typing import NDArray

from logitsmith.kernels import bitmask
from logitsmith.kernels.backend import Outcome, Rows
from logitsmith.kernels.gpu.describe import describe
from logitsmith.kernels.gpu.draw import draw
from logitsmith.kernels.gpu.patch import patch
from logitsmith.kernels.gpu.records import ROW, ROW_FIELDS, TILE, Inputs, Logits, Results, Scratch
from logitsmith.kernels.gpu.survey import survey
from logitsmith.kernels.layout import NONE, Value
from logitsmith.kernels.portable.edits import summed_edits
from logitsmith.kernels.portable.tensors import send

OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}  # unfused, the arithmetic is that of the interpreter
_SCRATCH_BLOCKS = 2**21  # 56 MiB. A batch with more blocks is launched in slices of rows, which share the scratch
_ALIGNED_ROWS = 16  # a slice that starts at a multiple of this has aligned addresses, and so needs no other build


class Launch(NamedTuple):
    """A step, ready to run. `run` allocates nothing, copies nothing and reads nothing back, as a CUDA graph needs."""

    logits: Logits
    inputs: Inputs
    scratch: Scratch
    outcome: Outcome
    edited: bool  # whether any row has masks or edits
    observed: bool  # whether any asks for logprobs or statistics

    def run(self) -> Outcome:
        rows, room = len(self.outcome.tokens), len(self.scratch.listed)
        for start in range(0, rows, room):
            (self if rows <= room else self._slice(start, start + room)).run_at_once()
        return self.outcome

    def _slice(self, start: int, end: int) -> "Launch":
        return self._replace(
            logits=self.logits._replace(data=self.logits.data[start:end]),
            inputs=self.inputs._replace(table=self.inputs.table[start * ROW_FIELDS.value :]),
            outcome=Outcome(*(array[start:end] for array in self.outcome)),
        )

    def run_at_once(self) -> None:
        (rows, width), blocks = self.outcome.top_tokens.shape, self.scratch.listed.shape[1]
        given, options = (self.logits, self.inputs, self.scratch), {"BLOCKS": blocks, **OPTIONS}
        with on_device(self.logits.data.device):
            if self.edited:
                patch[(rows,)](*given, **options)
            survey[(rows, -(-bitmask.words(self.logits.size) // TILE.value))](*given, **options)
            draw[(rows,)](*given, Results(*self.outcome), **options)
            if self.observed:
                describe[(rows,)](*given, Results(*self.outcome), width, **options)


class Resident:
    """A host array's copy on the device, sent again only when it changes: most steps repeat the last one's rows."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._last: tuple[NDArray[np.int64], torch.Tensor] | None = None

    def copy_of(self, array: NDArray[np.int64]) -> torch.Tensor:
        if self._last is None or not np.array_equal(array, self._last[0]):
            self._last = array, send(array, self._device)
        return self._last[1]


class Workspace:
    """Prepares launches, and keeps their scratch memory from step to step."""

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self._device, self._table = device, Resident(device)
        self._blocks = max(triton.next_power_of_2(bitmask.words(vocab_size)), TILE.value)
        self._most_rows = max(_SCRATCH_BLOCKS // self._blocks // _ALIGNED_ROWS, 1) * _ALIGNED_ROWS
        self._room = (0, 0, 0)
        self._scratch = self._allocate(*self._room)
        self._nothing = Inputs(None, self._ints(1), self._empty(torch.float64, 1), self._ints(1))

    def prepare(self, logits: torch.Tensor, rows: Rows, settings: NDArray[np.void], copies: NDArray[np.void]) -> Launch:
        """`settings` and `copies` hold each row's slot, as the host and the mirror know it."""
        table, inputs = np.zeros(len(logits), ROW), self._nothing
        table["address"], table["step_mask"] = copies["address"], NONE
        if rows.extras is not None:
            inputs = self._with_extras(table, rows, rows.extras, logits.shape[1])
        patches = copies["capacity"] + table["edit_end"] - table["edit_start"]
        table["patches"] = np.cumsum(patches) - patches
        live, width = rows.slots != NONE, max(rows.top, 0)
        table["edited"] = live & ((patches > 0) | (settings["mask"] != NONE) | (table["step_mask"] != NONE))
        at_once = min(len(logits), self._most_rows)
        return Launch(
            Logits(logits, logits.stride(0), logits.stride(1), logits.shape[1]),
            inputs._replace(table=self._table.copy_of(table.view(np.int64))),
            self._reserve(at_once, int(patches.sum()), at_once * width),
            self._outcome(len(logits), width),
            edited=bool(table["edited"].any()),
            observed=rows.top != NONE or bool(settings["stats"][live].any()),
        )

    def _with_extras(self, table: NDArray[np.void], rows: Rows, extras: NDArray[np.void], size: int) -> Inputs:
        table["step_mask"], table["may_stop"] = extras["mask"], extras["may_stop"]
        inputs = self._nothing
        if rows.masks is not None:
            inputs = inputs._replace(masks=send(rows.masks, self._device))
        if (extras["edit_end"] > extras["edit_start"]).any():
            places, totals = summed_edits(rows, extras, size)
            bounds = np.searchsorted(places, np.arange(len(table) + 1) * size)
            table["edit_start"], table["edit_end"] = bounds[:-1], bounds[1:]
            tokens = send((places % size).astype(np.int32), self._device)
            inputs = inputs._replace(edit_tokens=tokens, edit_values=send(totals, self._device))
        return inputs

    def _reserve(self, rows: int, patches: int, picks: int) -> Scratch:
        if rows > self._room[0] or patches > self._room[1] or picks > self._room[2]:
            self._room = (max(rows, self._room[0]), max(2 * patches, self._room[1]), max(picks, self._room[2]))
            self._scratch = self._allocate(*self._room)
        return self._scratch

    def _allocate(self, rows: int, patches: int, picks: int) -> Scratch:
        return Scratch(
            allowed=self._ints(rows, self._blocks),
            patched=self._ints(rows, self._blocks),
            before=self._ints(rows, self._blocks),
            patches=self._empty(torch.float32, patches + 1),
            maxima=self._empty(torch.float32, rows, 2, self._blocks),
            masses=self._empty(torch.float32, rows, self._blocks),
            listed=self._ints(rows, self._blocks),
            moments=self._empty(torch.float32, rows, 4, self._blocks // TILE.value),
            finals=self._empty(torch.float64, rows, 4),
            picked_ids=self._ints(picks + 1),
            picked_logits=self._empty(torch.float32, picks + 1),
        )

    def _outcome(self, rows: int, width: int) -> Outcome:
        return Outcome(
            tokens=self._empty(torch.int64, rows),
            status=self._empty(torch.int64, rows),
            values=self._empty(torch.float64, rows, len(Value)),
            top_tokens=self._empty(torch.int64, rows, width),
            top_logprobs=self._empty(torch.float64, rows, width),
        )

    def _ints(self, *shape: int) -> torch.Tensor:
        return self._empty(torch.int32, *shape)

    def _empty(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)


@contextlib.contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    """Triton launches on the current GPU. Its interpreter runs on NumPy, which warns of infinities that are meant."""
    context: Any = torch.cuda.device(device) if device.type == "cuda" else np.errstate(all="ignore")
    with context:
        yield
