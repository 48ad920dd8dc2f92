"""Steps with drafts. A request's row at depth d is computed with its first d drafts committed for just that long."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from logitsmith.kernels.state import State
from logitsmith.sampler.observations import Observation
from logitsmith.sampler.pipeline.commit import UndoOnInterrupt, commit_lists
from logitsmith.sampler.pipeline.inputs import StepInputs, inputs_for
from logitsmith.sampler.pipeline.layout import RowLayout
from logitsmith.sampler.pipeline.slices import copy_rows
from logitsmith.sampler.sequence import Sequence

Drafts = dict[Sequence, list[int]]
_Arrays = TypeVar("_Arrays", bound=tuple[Any, ...])  # each with one item for each row


def run_with_drafts(
    run: Callable[[torch.Tensor, StepInputs], _Arrays],
    logits: torch.Tensor,
    sequences: list[Sequence],
    drafts: Drafts,
    state: State,
) -> tuple[StepInputs, _Arrays]:
    """Call `run` on all the logits once for each depth, with the rows of other depths skipped.

    Returns depth 0's inputs and arrays, with the other depths' results and array items copied in.
    """
    depth_of = np.array([depth for each in sequences for depth in range(len(drafts.get(each, ())) + 1)])
    owners = [each for each in sequences for _ in range(len(drafts.get(each, ())) + 1)]
    lengths = {each: len(each.output) for each in drafts if not each.error}
    layout = RowLayout(owners)
    with UndoOnInterrupt(list(lengths)):
        first = inputs_for(layout, np.flatnonzero(depth_of == 0).tolist())
        arrays = run(logits, first)
        first.drop_logits()
        observed = dict(first.observed)  # also after a draft that was not drawn, since a host may still accept it
        for depth in range(1, depth_of.max() + 1):
            commit_lists(state, {each: tokens[depth - 1 : depth] for each, tokens in drafts.items()})
            if any(each.error for each in drafts):  # one that has just failed has given up its slot
                layout = RowLayout(owners)
            rows = np.flatnonzero(depth_of == depth)
            inputs = inputs_for(layout, rows.tolist())
            for array, at_depth in zip(arrays, run(logits, inputs), strict=True):
                copy_rows(array, at_depth, rows)
            first.merge(inputs)
            if layout.has_work_after_draw:
                for row, observation in inputs.observed.items():
                    if row - 1 in observed:
                        observed[row] = observation._replace(draft=drafts[owners[row]][depth - 1])
        for sequence, length in lengths.items():
            sequence.rewind_to(length)  # this also revives a sequence that failed at one of its drafts
    first.observed = _after_matches(observed)
    for row, observation in sorted(observed.items()):
        if observations := owners[row].observations:
            observations.drawn[int(depth_of[row]) :] = [observation]
    return first, arrays


def _after_matches(observed: dict[int, Observation]) -> dict[int, Observation]:
    """The observations of the rows before which every draft was the token drawn."""
    matched: dict[int, Observation] = {}
    for row, observation in sorted(observed.items()):
        if observation.draft is None or (row - 1 in matched and matched[row - 1].token == observation.draft):
            matched[row] = observation
    return matched
