"""Bounds a step's memory on a device, where a dense processor's rows are copies of the caller's."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from logitsmith.kernels.backend import Outcome
from logitsmith.kernels.layout import NONE
from logitsmith.kernels.portable.tensors import send
from logitsmith.sampler.pipeline.inputs import StepInputs, inputs_for

SLICE_LOGITS = 2**22  # 16 MiB as float32


def sample_in_slices(
    sample: Callable[[torch.Tensor, StepInputs], Outcome], logits: torch.Tensor, inputs: StepInputs, size: int
) -> Outcome:
    """Call `sample` for the rows with no dense processor, and then for `size` of the others at a time."""
    layout, live = inputs.layout, {*np.flatnonzero(inputs.rows.slots != NONE).tolist()}
    dense = [row for row in layout.dense_rows if row in live]
    outcome = None
    for rows in (sorted(live.difference(dense)), *(dense[at : at + size] for at in range(0, len(dense), size))):
        part = inputs_for(layout, rows)
        drawn = sample(logits, part)
        if outcome is None:
            outcome = drawn
        else:
            for whole, own in zip(outcome, drawn, strict=True):
                copy_rows(whole, own, rows)
        inputs.merge(part)
        inputs.observed = {**inputs.observed, **part.observed}
    assert outcome is not None
    return outcome


def copy_rows(target: Any, source: Any, rows: Any) -> None:
    """`target[rows] = source[rows]`, with no wait for a device."""
    if isinstance(target, torch.Tensor) and not target.is_cpu:
        rows = send(np.asarray(rows, np.int64), target.device)
    target[rows] = source[rows]
