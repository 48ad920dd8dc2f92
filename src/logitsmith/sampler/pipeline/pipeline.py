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
        self.layout: RowLayout | None = None  # the layout of the last step
        self._layout_version = 0  # `state.version` when that layout was made

    def step(self, logits: torch.Tensor, sequences: list[Sequence], drafts: Drafts, *, commit: bool) -> Step:
        if self.queue.steps:
            self.queue.drain(keep=MAX_LAG - 1 if self._can_run_ahead(sequences, drafts, logits.dtype) else 0)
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
        # The cause of a failure can change with no change of slot, so a layout that holds one is not used again.
        if not layout or layout.owners != sequences or self._layout_version != self._state.version or layout.failures:
            layout = self.layout = RowLayout(sequences)
            self._layout_version = self._state.version
        return layout

    def _run_processors(self, logits: torch.Tensor, inputs: StepInputs, last: Stage) -> None:
        if inputs.layout.sparse_rows:
            collect_edits(logits, inputs)
        self._dense.run(logits, inputs, last)

    def _sample(self, logits: torch.Tensor, inputs: StepInputs) -> Outcome:
        self._run_processors(logits, inputs, Stage.FINAL)
        outcome = self._backend.sample(logits, self._state, inputs.rows)
        if inputs.explained:
            explain.add_notes(logits, self._state, inputs, outcome)
        return outcome

    def _finish(self, inputs: StepInputs, drafts: Drafts, commit: bool, outcome: Outcome) -> StepResult:
        """Given the outcome as NumPy arrays: find why rows failed, commit the tokens, and tell telemetry."""
        owners = inputs.layout.owners
        row_errors, not_accepted = inputs.row_errors(outcome.status), {}
        if commit:
            tokens: Any = outcome.tokens
            if drafts:  # a request with drafts commits nothing
                tokens = np.where([each in drafts for each in owners], NONE, tokens)
            with UndoOnInterrupt(owners):  # a mirror, if there is one, got these tokens in `_finish_later`
                not_accepted = commit_tokens(
                    self._state, owners, inputs.rows.slots, tokens, inputs.notes, keep_mirror=True
                )
            for row, cause in row_errors.items():
                if owners[row] not in drafts:
                    owners[row].fail(cause)
        if not_accepted:
            blank(outcome, list(not_accepted))
            row_errors = dict(sorted((row_errors | not_accepted).items()))
        if self._telemetry.logs:
            self._telemetry.observe_step(owners, drafts, commit, outcome)
        errors: dict[Hashable, str] = {}
        for row, cause in row_errors.items():
            errors.setdefault(owners[row].id, cause)
        return StepResult(outcome, inputs.notes, row_errors, errors, list(not_accepted))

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
        self._run_processors(logits, inputs, stage)
        return self._backend.export(logits, self._state, inputs.rows, np.arange(len(logits)), stage)

    def measure(self, logits: torch.Tensor, sequences: list[Sequence]) -> Outcome:
        """The kernel's outcome with no processor run, for the statistics of the raw logits."""
        self.queue.drain()
        return self._backend.sample(logits, self._state, StepInputs(RowLayout(sequences)).rows)

    def _can_run_ahead(self, sequences: list[Sequence], drafts: Drafts, dtype: torch.dtype) -> bool:
        """Whether a step can run on the device's copy of the slots, while the host lacks the latest tokens."""
        mirror = self._state.mirror
        if not mirror or drafts or self._dense.has_batch_processors:
            return False
        if not all(each.is_kernel_only and not each.needs_after_append for each in sequences):
            return False
        return mirror.suffices(np.array([each.slot for each in sequences], np.int64), dtype)

    def _finish_later(self, inputs: StepInputs, drafts: Drafts, commit: bool, outcome: Outcome) -> Step:
        owners = inputs.layout.owners
        committing = [each for each in owners if commit and each not in drafts]
        if self._state.mirror and committing:
            slots = np.where([each in drafts for each in owners], NONE, inputs.rows.slots)
            self._state.mirror.advance(slots, torch.as_tensor(outcome.tokens))
        return Step(outcome, self.queue.put(outcome, committing, partial(self._finish_queued, inputs, drafts, commit)))

    def _finish_queued(self, inputs: StepInputs, drafts: Drafts, commit: bool, outcome: Outcome) -> StepResult:
        """As `_finish`, but first withdraw the tokens of sequences that an earlier queued step has since failed."""
        owners = enumerate(inputs.layout.owners)  # one with drafts had no earlier step in the queue
        failed = {row: each.error for row, each in owners if each.error and each not in drafts}
        withdrawn = [row for row in failed if outcome.tokens[row] != NONE]
        for row, cause in failed.items():
            inputs.fail(row, cause)
        blank(outcome, withdrawn)
        result = self._finish(inputs, drafts, commit, outcome)
        result.withdrawn.extend(withdrawn)
        return result
