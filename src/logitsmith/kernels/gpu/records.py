"""What the kernels are given, and how it is laid out.

A slot lives on the device as one buffer of int32: its SLOT record, then its bit mask if it has one, then its ENTRY
records in no order. There `start` counts words from the buffer's beginning, and a position of FAILED ends the slot.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from logitsmith.kernels import layout

jit: Callable[[Callable[..., object]], Any] = triton.jit

# One record for each row of a step. All that changes from step to step is here, and none of it in a launch.
ROW = np.dtype(
    [
        ("address", "i8"),  # of the slot's buffer; 0 skips the row
        ("edited", "i8"),  # whether the row has any mask, entry or edit
        ("patches", "i8"),  # where the row's part of Scratch.patches begins
        ("edit_start", "i8"),  # these four as in EXTRA
        ("edit_end", "i8"),
        ("step_mask", "i8"),
        ("may_stop", "i8"),
    ]
)


class Logits(NamedTuple):
    data: Any
    row_stride: Any
    stride: Any
    size: Any


class Inputs(NamedTuple):
    table: Any  # ROW [rows], as int64
    edit_tokens: Any  # int32; distinct within a row
    edit_values: Any  # float64
    masks: Any  # int32 [masks, words]


class Scratch(NamedTuple):
    """Working memory. A block is the 32 logits of one mask word, and a tile is TILE blocks."""

    allowed: Any  # int32 [rows, blocks]: the intersection of the row's bit masks
    patched: Any  # int32 [rows, blocks]: a bit for each token whose logit is in `patches`
    before: Any  # int32 [rows, blocks]: patched tokens in earlier blocks
    patches: Any  # float32: each row's edited logits, in order of id
    maxima: Any  # float32 [rows, 2, blocks]: each block's largest edited logit, then its largest raw one
    masses: Any  # float32 [rows, blocks]: the weight of each block's survivors, if its largest logit weighs 1
    listed: Any  # int32 [rows, blocks]: the blocks that a pass visits
    moments: Any  # float32 [rows, 4, tiles]: sums over each tile's raw logits, see `survey`
    finals: Any  # float64 [rows, 4]: the largest edited logit, the final cut's two parts, the survivors' weight
    picked_ids: Any  # int32 [rows, top]: the likeliest tokens, in order of id
    picked_logits: Any  # float32 [rows, top]


class Results(NamedTuple):
    """An `Outcome`, but for one name: in a kernel, `values` is the tuple's own attribute."""

    tokens: Any
    status: Any
    details: Any
    top_tokens: Any
    top_logprobs: Any


def _fields(dtype: np.dtype[np.void], names: str) -> list[Any]:
    return [tl.constexpr((dtype.names or ()).index(name)) for name in names.split()]


KEY, POSITION, MASK, START, LENGTH, PENALISED = _fields(layout.SLOT, "key position mask start length penalised")
REPETITION, FREQUENCY, PRESENCE = _fields(layout.SLOT, "repetition_penalty frequency_penalty presence_penalty")
MIN_TOKENS, TEMPERATURE, MIN_P, TOP_K, TOP_P = _fields(layout.SLOT, "min_tokens temperature min_p top_k top_p")
LOGPROBS, LOGPROBS_MODE, STATS = _fields(layout.SLOT, "logprobs logprobs_mode stats")
TOKEN, BIAS, SEEN, COUNT, FLAGS = _fields(layout.ENTRY, "token bias seen count flags")
ADDRESS, EDITED, PATCHES = _fields(ROW, "address edited patches")
EDIT_START, EDIT_END, STEP_MASK, MAY_STOP = _fields(ROW, "edit_start edit_end step_mask may_stop")

SLOT_WORDS = tl.constexpr(layout.SLOT.itemsize // 4)
ENTRY_WORDS = tl.constexpr(layout.ENTRY.itemsize // 4)
ROW_FIELDS = tl.constexpr(ROW.itemsize // 8)
VALUES = tl.constexpr(len(layout.Value))
NONE, STOPS, EXEMPT = tl.constexpr(layout.NONE), tl.constexpr(layout.STOPS), tl.constexpr(layout.EXEMPT)
FAILED = tl.constexpr(-1)

BLOCK = tl.constexpr(32)
TILE = tl.constexpr(128)
CHUNK = tl.constexpr(2048)  # blocks whose summaries are in registers at once, whatever the vocabulary
SPAN = tl.constexpr(1024)  # entries, edits or mask words taken at a time

INF = tl.constexpr(float("inf"))
LARGEST = tl.constexpr(float(np.finfo(np.float32).max))


@jit
def slot_at(address: tl.tensor) -> tl.tensor:
    return address.to(tl.pointer_type(tl.int64))


@jit
def is_live(address: tl.tensor) -> tl.tensor:
    return tl.load(slot_at(address) + POSITION, address != 0, FAILED) != FAILED


@jit
def real(slot: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return tl.load(slot + field).to(tl.float64, bitcast=True)


@jit
def words_of(slot: tl.tensor) -> tl.tensor:
    return slot.to(tl.pointer_type(tl.int32))


@jit
def temperature_of(slot: tl.tensor) -> tl.tensor:
    """float64, and 1 for a greedy row."""
    temperature = real(slot, TEMPERATURE)
    return tl.where(temperature > 0, temperature, 1.0)


@jit
def is_observed(slot: tl.tensor) -> tl.tensor:
    return (tl.load(slot + LOGPROBS) != NONE) | (tl.load(slot + STATS) != 0)
