"""What a back end is given and what it returns.

Every back end draws the same way: with u = rng.uniform(key, position, DRAW_LANE), the token is the first, in order of
id, at which the survivors' cumulative probability exceeds u. So a token depends on the final distribution alone, and
back ends differ only where rounding moves a boundary across u.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from logitsmith.kernels.layout import EXTRA, NONE, Stage
from logitsmith.kernels.state import State

DTYPES = (torch.float32, torch.bfloat16, torch.float16)

Array = NDArray[Any] | torch.Tensor


@dataclass(slots=True)
class Rows:
    """One step's inputs beside the logits. Everything but `processed` is on the host."""

    slots: NDArray[np.int64]  # [rows]; NONE skips the row
    top: int = NONE  # the largest `logprobs` among the rows' slots
    extras: NDArray[np.void] | None = None  # EXTRA [rows]; None when no processor takes part
    edit_tokens: NDArray[np.int32] | None = None  # in any order, and may repeat within a row
    edit_values: NDArray[np.float32] | None = None  # added after the penalties; minus infinity bans
    masks: NDArray[np.int32] | None = None  # [masks, words]; a row's mask is intersected with its slot's
    processed: torch.Tensor | None = None  # contiguous float32 [sources, vocab]; never NaN or plus infinity, unless...
    # ...the CPU kernel is given these [sources, words] masks. It then applies them first, and checks what is left.
    processed_masks: NDArray[np.int32] | None = None

    def with_extras(self) -> NDArray[np.void]:
        if self.extras is None:
            self.extras = np.zeros(len(self.slots), EXTRA)
            self.extras["mask"] = NONE
        return self.extras

    def resume(
        self,
        rows: list[int],
        stage: Stage,
        processed: torch.Tensor,
        masks: NDArray[np.int32] | None,
        sources: list[int],
    ) -> None:
        """Have `rows` go on from `stage`, with the logits that the rows `sources` of `processed` hold."""
        extras, index, first = self.with_extras(), np.array(rows, np.int64), 0
        extras["stage"][index] = Stage.RAW
        if self.processed is not None and extras["stage"].any():  # other rows still need the earlier tensor
            first, processed = len(self.processed), torch.cat([self.processed, processed])
            if masks is not None and self.processed_masks is not None:
                masks = np.concatenate([self.processed_masks, masks])
        self.processed, self.processed_masks = processed, masks
        extras["stage"][index], extras["source"][index] = stage, np.add(sources, first)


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


SCALED_LIMIT = 256.0
