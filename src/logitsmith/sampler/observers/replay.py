"""Replays one row's step under the names that its request would know.

No processor runs again: sparse ones left their edits by name, and dense and batch ones a copy of their result.
"""

from collections.abc import Iterator
from math import inf

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from logitsmith.contracts.vocabulary import known_tokens
from logitsmith.kernels import bitmask
from logitsmith.kernels.layout import NONE, Stage
from logitsmith.kernels.portable import Trace
from logitsmith.kernels.portable.tensors import finite
from logitsmith.kernels.state import State
from logitsmith.params.sampling import in_stages
from logitsmith.sampler.pipeline.inputs import DenseResult, StepInputs

# A built-in processor is named after the field that turns it on.
_MASKING_FIELDS = in_stages("masks")


class Replay:
    """Iterating yields each stage's name and the logits that it was given, with `trace` standing just after it."""

    def __init__(self, logits: Tensor, state: State, inputs: StepInputs, row: int) -> None:
        rows, self._sequence = inputs.rows, inputs.layout.owners[row]
        extra = None if rows.extras is None else rows.extras[row]
        may_stop = extra is not None and bool(extra["may_stop"])
        self.trace = Trace(logits[row], state, self._sequence.slot, may_stop=may_stop)
        self._edits = inputs.edits_of(row)
        self._step_mask = (
            None if extra is None or rows.masks is None or extra["mask"] == NONE else rows.masks[extra["mask"]]
        )
        self._results = _last_attempt(inputs.explained[row])
        self._given = self.trace.logits

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        for name in self._stages():
            yield name, self._given
            self._given = self.trace.logits

    def final_probabilities(self) -> Tensor:
        """The distribution that the step drew from."""
        for _ in self:
            pass
        return self.trace.probabilities()

    def _stages(self) -> Iterator[str]:
        sparse = [instance.name for instance in self._sequence.sparse]
        yield from self._masks([name for name in sparse if name in _MASKING_FIELDS])
        yield from (name for name in self.trace.advance(Stage.EDITED, before="edits") if name != "masks")
        for name in sparse:
            if name not in _MASKING_FIELDS:
                self._edit(name)
                yield name
        for stage in (Stage.EDITED, Stage.SCALED, Stage.TRUNCATED):
            yield from self.trace.advance(stage)
            yield from self._dense(stage)
        shown = {*sparse, *(result.name for result in self._results)}
        yield from (instance.name for instance in self._sequence.observers if instance.name not in shown)

    def _masks(self, sparse: list[str]) -> Iterator[str]:
        """The kernels' one rule `masks`, taken apart. A field may both ban tokens for good and have a processor."""
        plan, known = self._sequence.plan, known_tokens(self._sequence.plan.vocabulary)
        if known is not None:
            self._keep(known)
            yield "vocabulary"
        if plan.mask is not None:
            self._keep(bitmask.unpack(plan.mask, len(self._given)))
            yield "allowed_token_ids"
        for name in dict.fromkeys([*plan.bans.values(), *sparse]):
            banned = torch.tensor([token for token, source in plan.bans.items() if source == name], dtype=torch.int64)
            self.trace.replace(self.trace.logits.index_fill_(0, banned, -inf))
            self._edit(name)
            yield name

    def _edit(self, name: str) -> None:
        edits, size = self._edits, len(self._given)
        total = np.zeros(size)
        for source, tokens, values in edits.biases:
            if source == name and len(tokens):
                np.add.at(total, tokens, values)
        before = self.trace.logits
        after = finite(before + torch.from_numpy(total), torch.float32)
        self.trace.replace(after.masked_fill(before.isneginf() | torch.from_numpy(total == -inf), -inf))
        for source, mask in (*edits.masks, *self._forcing()):
            if source == name:
                self._keep(bitmask.unpack(mask, size))

    def _forcing(self) -> list[tuple[str, bitmask.Mask]]:
        """The forced or preferred token that the step honoured, as a mask, if there is one."""
        asked = (*self._edits.forced, *self._edits.preferred) if self._step_mask is not None else ()
        masks = ((source, bitmask.only(token, len(self._given))) for source, token in asked)
        return [(source, mask) for source, mask in masks if np.array_equal(mask, np.asarray(self._step_mask))][:1]

    def _dense(self, stage: Stage) -> Iterator[str]:
        results = [(name, result) for at, name, result in self._results if at == stage]
        if results and stage != Stage.EDITED:
            self.trace.scale()
            self._given = self.trace.logits
        for name, result in results:
            self.trace.replace(result.cpu())
            yield name

    def _keep(self, allowed: NDArray[np.bool_]) -> None:
        self.trace.replace(self.trace.logits.masked_fill_(torch.from_numpy(~allowed), -inf))


def _last_attempt(results: list[DenseResult]) -> list[DenseResult]:
    """A row that the processors emptied went through them again, with min_tokens lifted."""
    emptied = [index for index, (_, _, result) in enumerate(results) if result.amax() == -inf]
    return results[emptied[-1] + 1 :] if emptied else results
