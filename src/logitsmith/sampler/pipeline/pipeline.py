"""One step from top to bottom: lay out the rows, collect the edits, run the kernel, commit."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np
import torch

from logitsmith.kernels.backend import Backend, Outcome
from logitsmith.kernels.layout import NONE, Stage
from logitsmith.kernels.state import State
from logitsmith.sampler.observers import explain
from logitsmith.sampler.observers.telemetry import TelemetryObserver
from logitsmith.sampler.pipeline.commit import UndoOnInterrupt, commit_tokens
from logitsmith.sampler.pipeline.dense import DenseProcessors
from logitsmith.sampler.pipeline.device_queue import MAX_LAG, DeviceQueue
from logitsmith.sampler.pipeline.drafts import Drafts, run_with_drafts
from logitsmith.sampler.pipeline.inputs import StepInputs
from logitsmith.sampler.pipeline.layout import RowLayout
from logitsmith.sampler.pipeline.sparse import collect_edits
from logitsmith.sampler.sequence import Sequence
from logitsmith.sampler.step import Processed, Step, StepResult, blank


class Pipeline:
    """Its arguments have been checked by `Sampler`."""

    def __init__(self, backend: Backend, state: State, dense: DenseProcessors, telemetry: TelemetryObserver) -> None:
        self._backend, self._state, self._dense, self._telemetry = backend, state, dense, telemetry
        self.queue = DeviceQueue()  # always empty with the CPU kernel
        self.layout: RowLayout | None = None  # the last step's, until a sequence is removed
        self._turnover = 0  # the state's, when that layout was made

    def step(self, logits: torch.Tensor, sequences: list[Sequence], drafts: Drafts, *, commit: bool) -> Step:
        if self.queue.steps:
            self.queue.drain(keep=MAX_LAG - 1 if self._device_suffices(sequences, drafts, logits.dtype) else 0)
        if drafts:
            inputs, outcome = run_with_drafts(self._sample, logits, sequences, drafts, self._state)
        else:
            inputs = StepInputs(self._lay_out(sequences))
            outcome = self._sample(logits, inputs)
        if self._state.mirror or not logits.is_cpu:
            return self._finish_later(inputs, drafts, commit, outcome)
        if not isinstance(outcome.tokens, np.ndarray):  # the portable back end gives tensors
            outcome = Outcome(*map(np.asarray, outcome))
        return Step(outcome, self._finish(inputs, drafts, commit, outcome))

    def _lay_out(self, sequences: list[Sequence]) -> RowLayout:
        layout = self.layout
        if not layout or layout.sequences != sequences or self._turnover != self._state.turnover or layout.failures:
            layout = self.layout = RowLayout(sequences)
            self._turnover = self._state.turnover
        return layout

    def _sample(self, logits: torch.Tensor, inputs: StepInputs) -> Outcome:
        if inputs.layout.sparse_rows:
            collect_edits(logits, inputs)
        self._dense.run(logits, inputs)
        outcome = self._backend.sample(logits, self._state, inputs.rows)
        if inputs.explained:
            explain.add_notes(logits, self._state, inputs, outcome)
        return outcome

    def _finish(self, inputs: StepInputs, drafts: Drafts, commit: bool, outcome: Outcome) -> StepResult:
        """Given the outcome as NumPy arrays: find why rows failed, commit the tokens, and tell telemetry."""
        sequences = inputs.layout.sequences
        row_errors, refused = inputs.row_errors(outcome.status), {}
        if commit:
            tokens: Any = outcome.tokens
            if drafts:  # a request with drafts commits nothing
                tokens = np.where([each in drafts for each in sequences], NONE, tokens)
            with UndoOnInterrupt(sequences):
                refused = commit_tokens(self._state, sequences, inputs.rows.slots, tokens, inputs.notes, mirrored=True)
            for row, cause in row_errors.items():
                if sequences[row] not in drafts:
                    sequences[row].fail(cause)
        if refused:
            blank(outcome, list(refused))
            row_errors = dict(sorted((row_errors | refused).items()))
        if self._telemetry.logs:
            self._telemetry.observe_step(sequences, drafts, commit, outcome)
        errors: dict[Hashable, str] = {}
        for row, cause in row_errors.items():
            errors.setdefault(sequences[row].id, cause)
        return StepResult(outcome, inputs.notes, row_errors, errors, list(refused))

    def export(self, logits: torch.Tensor, sequences: list[Sequence], drafts: Drafts, stage: Stage) -> Processed:
        """Every row as it stands after `stage` and that stage's processors. Nothing is drawn or committed."""
        self.queue.drain()
        if drafts:
            inputs, arrays = run_with_drafts(partial(self._export, stage), logits, sequences, drafts, self._state)
        else:
            inputs = StepInputs(self._lay_out(sequences))
            arrays = self._export(stage, logits, inputs)
        return Processed(arrays[0], inputs.row_errors(arrays[1]))

    def _export(self, stage: Stage, logits: torch.Tensor, inputs: StepInputs) -> tuple[torch.Tensor, Any]:
        if inputs.layout.sparse_rows:
            collect_edits(logits, inputs)
        self._dense.run(logits, inputs, last=min(stage, Stage.SCALED))
        return self._backend.export(logits, self._state, inputs.rows, np.arange(len(logits)), stage)

    def measure(self, logits: torch.Tensor, sequences: list[Sequence]) -> Outcome:
        """The kernel's outcome with no processor run, for the statistics of the raw logits."""
        self.queue.drain()
        return self._backend.sample(logits, self._state, StepInputs(RowLayout(sequences)).rows)

    def _device_suffices(self, sequences: list[Sequence], drafts: Drafts, dtype: torch.dtype) -> bool:
        """Whether a step can run on the device's copy of the slots, while the host lacks the latest tokens."""
        mirror = self._state.mirror
        if not mirror or drafts or self._dense.has_batch_processors:
            return False
        if not all(each.is_plain and not each.needs_accept for each in sequences):
            return False
        return mirror.suffices(np.array([each.slot for each in sequences], np.int64), dtype)

    def _finish_later(self, inputs: StepInputs, drafts: Drafts, commit: bool, outcome: Outcome) -> Step:
        sequences = inputs.layout.sequences
        committing = [each for each in sequences if commit and each not in drafts]
        if self._state.mirror and committing:
            slots = np.where([each in drafts for each in sequences], NONE, inputs.rows.slots)
            self._state.mirror.advance(slots, torch.as_tensor(outcome.tokens))
        return Step(outcome, self.queue.put(outcome, committing, partial(self._finish_queued, inputs, drafts, commit)))

    def _finish_queued(self, inputs: StepInputs, drafts: Drafts, commit: bool, outcome: Outcome) -> StepResult:
        """An earlier step in the queue may have failed a sequence since this step was launched."""
        failed = {row: each.error for row, each in enumerate(inputs.layout.sequences) if each.error}
        withdrawn = [row for row in failed if outcome.tokens[row] != NONE]
        for row, cause in failed.items():
            inputs.fail(row, cause)
        blank(outcome, withdrawn)
        result = self._finish(inputs, drafts, commit, outcome)
        result.withdrawn.extend(withdrawn)
        return result
