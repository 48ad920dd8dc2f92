"""Finds the tokens that are left in an exported row, so that work after truncation can skip the rest."""

from typing import NamedTuple

import numpy as np
import torch

from logitsmith.kernels.bitmask import Mask

Index = torch.Tensor | slice  # into a row: ascending token ids, or all of it

_WORTH_GATHERING = 0.25  # of the mask's words; past that, a pass over the whole row is quicker


def survivors(live: Mask | torch.Tensor) -> Index:
    """An index that covers every live token of a row, and maybe others. `live` is a bit mask, or booleans."""
    if isinstance(live, torch.Tensor):  # on a device, counting them would wait for it
        return slice(None)
    words = live.nonzero()[0]
    if len(words) > _WORTH_GATHERING * len(live):
        return slice(None)
    bits = np.unpackbits(live[words].view(np.uint8), bitorder="little").nonzero()[0]
    return torch.from_numpy(words[bits >> 5] * 32 + (bits & 31))


class SavedRow(NamedTuple):
    """A copy of the live logits of a row."""

    token_ids: Index
    logits: torch.Tensor

    def logprob(self, token_id: int) -> float:
        """Of a live token. `log_softmax` works relative to the largest logit, so a large one loses no precision."""
        ids = self.token_ids
        at = token_id if isinstance(ids, slice) else int(ids.numpy().searchsorted(token_id))
        return float(self.logits.log_softmax(0)[at])


def save_row(row: torch.Tensor, index: Index) -> SavedRow:
    return SavedRow(index, row.clone() if isinstance(index, slice) else row[index])
