"""`return_sampling_mask`: the tokens that each draw could have given."""

from typing import Any

import numpy as np
import torch

from logitsmith.contracts.detail import packed_mask
from logitsmith.kernels.backend import Backend
from logitsmith.kernels.layout import NONE, Stage
from logitsmith.kernels.state import State
from logitsmith.sampler.pipeline.inputs import StepInputs

_ROWS_AT_ONCE = 16  # each is exported whole


def sampling_masks(backend: Backend, logits: torch.Tensor, state: State, inputs: StepInputs) -> dict[int, Any]:
    """By row, packed. They are read from logits, since a float32 probability rounds the far tail to zero."""
    rows = [row for row in inputs.layout.sampling_mask_rows if inputs.rows.slots[row] != NONE]
    masks = {}
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        part = rows[start : start + _ROWS_AT_ONCE]
        truncated, _ = backend.export(logits, state, inputs.rows, np.array(part), Stage.TRUNCATED)
        for row, survivors in zip(part, truncated.cpu().numpy() > -np.inf, strict=True):
            masks[row] = packed_mask(np.flatnonzero(survivors))
    return masks
