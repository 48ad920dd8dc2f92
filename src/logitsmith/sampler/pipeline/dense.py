"""Runs the processors that read logits, at the three points of a step where a row can leave the kernel."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import torch

from logitsmith.batch import BatchProcessor
from logitsmith.contracts import DenseProcessor, Vocabulary
from logitsmith.kernels.backend import Backend
from logitsmith.kernels.layout import NONE, Stage, Status
from logitsmith.kernels.state import State
from logitsmith.registry.registry import Registry
from logitsmith.sampler.instance import ProcessorInstance
from logitsmith.sampler.pipeline import masking
from logitsmith.sampler.pipeline.dense_pass import Calls, DensePass
from logitsmith.sampler.pipeline.inputs import StepInputs
from logitsmith.sampler.v1.driver import BatchDriver


class DenseProcessors:
    """The dense and batch processors of one sampler."""

    def __init__(
        self, registry: Registry, vocabulary: Vocabulary, backend: Backend, state: State, device: torch.device
    ) -> None:
        self._backend, self._state = backend, state
        self._driver = BatchDriver(registry.batch_processors, vocabulary, device)
        self.has_batch_processors = bool(registry.batch_processors)
        self._classes: dict[Stage, list[Any]] = {Stage.EDITED: [], Stage.SCALED: [], Stage.TRUNCATED: []}
        for cls in registry.ordered:
            if issubclass(cls, BatchProcessor | DenseProcessor):
                self._classes[self._stage_of(cls)].append(cls)

    def _stage_of(self, cls: type[BatchProcessor] | type[DenseProcessor]) -> Stage:
        if issubclass(cls, BatchProcessor):
            return Stage.SCALED if self._driver.is_invariant[cls] else Stage.EDITED
        if cls.after_truncation:
            return Stage.TRUNCATED
        return Stage.SCALED if cls.argmax_invariant else Stage.EDITED

    def any_after_temperature(self, used: Iterable[type]) -> bool:
        """Whether any of these classes runs past Stage.EDITED, or any batch processor, as those see every request."""
        late = (*self._classes[Stage.SCALED], *self._classes[Stage.TRUNCATED])
        return not {*used, *self._driver.classes}.isdisjoint(late)

    def run(self, logits: torch.Tensor, inputs: StepInputs, last: Stage, to_the_end: Collection[int] = ()) -> None:
        """Run the stages up to `last`, and the later ones too for the rows in `to_the_end`."""
        if not (inputs.layout.dense_rows or self.has_batch_processors):
            return
        by_class: dict[Any, dict[int, ProcessorInstance]] = {cls: {} for cls in self._driver.classes}
        for row in inputs.layout.dense_rows:
            for instance in inputs.layout.owners[row].dense:
                by_class.setdefault(instance.cls, {})[row] = instance
        self._driver.update(inputs)
        for stage, classes in self._classes.items():
            wanted = range(len(logits)) if stage <= last else to_the_end
            if wanted and (calls := [(cls, by_class[cls]) for cls in classes if cls in by_class]):
                self._run_stage(logits, inputs, stage, calls, wanted)

    def _run_stage(
        self, logits: torch.Tensor, inputs: StepInputs, stage: Stage, calls: Calls, wanted: Collection[int]
    ) -> None:
        slots = inputs.rows.slots.tolist()
        rows = {row for row in wanted if slots[row] != NONE}
        if stage == Stage.SCALED:
            temperatures = self._state.slots["temperature"]  # which a processor may have set for this step
            rows = {row for row in rows if temperatures[slots[row]] > 0}
        DensePass(self._backend, self._state, logits, inputs, stage, rows).run(self._driver, calls)
        # min_tokens gives way when nothing else is left, so a row that it masks is run again with it lifted. That is
        # not tried later, when the truncation has already been made without those tokens.
        if stage == Stage.EDITED and (again := self._emptied_under_min_tokens(logits, inputs)):
            extras = inputs.rows.with_extras()
            extras["may_stop"][again], extras["stage"][again] = 1, Stage.RAW
            DensePass(self._backend, self._state, logits, inputs, stage, set(again)).run(self._driver, calls)

    def _emptied_under_min_tokens(self, logits: torch.Tensor, inputs: StepInputs) -> list[int]:
        rows = [row for row in inputs.last_dense if masking.masked_by_min_tokens(inputs.layout.owners[row])]
        if not rows:
            return []
        _, status = self._backend.export(logits, self._state, inputs.rows, np.array(rows), Stage.EDITED)
        return [row for row, code in zip(rows, status.tolist(), strict=True) if code == Status.EMPTY]
