"""What a back end is given and what it returns.

Every back end draws the same way: with u = rng.uniform(key, position, DRAW_LANE), the token is the first, in order of
id, at which the survivors' cumulative probability exceeds u. So a token depends on the final distribution alone, and
back ends differ only where rounding moves a boundary across u.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray

from logitsmith.kernels.bitmask import Mask
from logitsmith.kernels.layout import EXTRA, NONE, Stage
from logitsmith.kernels.state import State

DTYPES = (torch.float32, torch.bfloat16, torch.float16)

Array = NDArray[Any] | torch.Tensor


class ProcessedRows(NamedTuple):
    """What a dense processor has left."""

    rows: list[int]  # of the step
    sources: list[int]  # for each of those, its row of `logits` and `masks`
    logits: torch.Tensor
    masks: Mask | None  # as `Rows.processed_masks`


@dataclass(slots=True)
class Rows:
    """One step's inputs beside the logits. Everything but `processed` is on the host."""

    slots: NDArray[np.int64]  # [rows]; NONE skips the row
    top: int = NONE  # the largest `logprobs` among the rows' slots
    extras: NDArray[np.void] | None = None  # EXTRA [rows]; None when no processor takes part
    edit_tokens: NDArray[np.int32] | None = None  # in any order, and may repeat within a row
    edit_values: NDArray[np.float32] | None = None  # added after the penalties; minus infinity bans
    masks: NDArray[np.int32] | None = None  # [masks, words]; a row's mask is intersected with its slot's
    processed: torch.Tensor | None = None  # contiguous float32 [sources, vocab]
    # [sources, words], for the CPU kernel only: it masks a processed row with these, and then checks its values.
    # Other back ends take `processed` as it is, so it must hold no NaN or plus infinity.
    processed_masks: Mask | None = None

    def with_extras(self) -> NDArray[np.void]:
        if self.extras is None:
            self.extras = np.zeros(len(self.slots), EXTRA)
            self.extras["mask"] = NONE
        return self.extras

    def resume(self, stage: Stage, parts: list[ProcessedRows]) -> None:
        """Have the rows of each part go on from `stage`. The kernel reads one tensor, so the parts are joined."""
        extras, tensors, masks = self.with_extras(), [], []
        extras["stage"][[row for part in parts for row in part.rows]] = Stage.RAW
        if self.processed is not None and extras["stage"].any():  # other rows still need the earlier tensor
            tensors, masks = [self.processed], [self.processed_masks]
        for part in parts:
            extras["stage"][part.rows], extras["source"][part.rows] = (
                stage,
                np.add(part.sources, sum(map(len, tensors))),
            )
            tensors.append(part.logits)
            masks.append(part.masks)
        self.processed = tensors[0] if len(tensors) == 1 else torch.cat(tensors)
        given = [mask for mask in masks if mask is not None]
        self.processed_masks = np.concatenate(given) if len(given) > 1 else masks[0]


class Outcome(NamedTuple):
    """One step's results, as NumPy arrays or as tensors on the logits' device. They belong to the caller."""

    tokens: Array  # int64 [rows]; NONE unless the status is OK
    status: Array  # int64 [rows]: a Status
    values: Array  # float64 [rows, len(Value)]; NaN where not asked for or failed, and otherwise finite
    top_tokens: Array  # int64 [rows, max(top, 0)], likeliest first; padded with NONE, and never a token of no mass
    top_logprobs: Array  # float64, of the same shape; padded with minus infinity


class Backend(Protocol):
    """Logits are [rows, vocab] in one of DTYPES, with any strides. Neither they nor the host's slots are changed.

    Edited logits are rounded to float32, and those that overflow stay at its largest finite magnitude.
    """

    def sample(self, logits: torch.Tensor, state: State, rows: Rows) -> Outcome: ...

    def export(
        self, logits: torch.Tensor, state: State, rows: Rows, which: NDArray[np.int64], stage: Stage
    ) -> tuple[torch.Tensor, NDArray[np.int64]]:
        """The rows `which` at `stage`, as a new float32 [len(which), vocab] tensor, and each one's Status.

        FINAL gives probabilities, and the others logits, minus infinity where masked. TRUNCATED ones are divided by the
        temperature, and so are SCALED ones unless it is last; if the largest would then pass SCALED_LIMIT in magnitude,
        it is subtracted first, to keep precision. A row that is not OK is all minus infinity, or all zeros when FINAL.
        """
        ...


class CpuKernel(Backend, Protocol):
    """The CPU kernel. It reads the host's slots, gives NumPy arrays, and takes `Rows.processed_masks`."""

    def export_with_masks(
        self, logits: torch.Tensor, state: State, rows: Rows, which: NDArray[np.int64], stage: Stage
    ) -> tuple[torch.Tensor, NDArray[np.int64], Mask]:
        """As `export`, and a bit mask of the tokens left in each row that is OK."""
        ...


def is_cpu_kernel(backend: Backend) -> TypeGuard[CpuKernel]:
    """Not by its class, so that asking imports no kernel."""
    return hasattr(backend, "export_with_masks")


SCALED_LIMIT = 256.0
