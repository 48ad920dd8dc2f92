"""Finds the tokens that are left in an exported row, so that work after truncation can skip the rest."""

from typing import Any

import numpy as np
import torch

_WORTH_GATHERING = 0.25  # of the row; past that, a pass over all of it is quicker


def survivors(row: torch.Tensor) -> Any:
    """An index into the row that covers every logit above minus infinity, and maybe others."""
    if not row.is_cpu:  # counting them would wait for the device
        return slice(None)
    is_left = row.numpy() > -np.inf
    is_sparse = np.count_nonzero(is_left) < _WORTH_GATHERING * len(row)
    return torch.from_numpy(np.flatnonzero(is_left)) if is_sparse else slice(None)
