"""One step from top to bottom: lay out the rows, collect the edits, run the kernel, observe, commit."""

import sys
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from logitsmith.contracts import Vocabulary
from logitsmith.kernels.backend import Backend, Outcome, is_cpu_kernel
from logitsmith.kernels.layout import NONE, Stage
from logitsmith.kernels.portable import PortableBackend
from logitsmith.kernels.state import MAX_LAG, State
from logitsmith.sampler.observers import chosen, explain
from logitsmith.sampler.observers.telemetry import TelemetryObserver
from logitsmith.sampler.pipeline.backlog import Backlog
from logitsmith.sampler.pipeline.commit import UndoOnInterrupt, commit_tokens
from logitsmith.sampler.pipeline.dense import DenseProcessors
from logitsmith.sampler.pipeline.device_queue import DeviceQueue
from logitsmith.sampler.pipeline.drafts import Drafts, run_with_drafts
from logitsmith.sampler.pipeline.host_copy import HostCopy
from logitsmith.sampler.pipeline.inputs import StepInputs
from logitsmith.sampler.pipeline.layout import RowLayout
from logitsmith.sampler.pipeline.observe import TokenObserver
from logitsmith.sampler.pipeline.sampling_masks import sampling_masks
from logitsmith.sampler.pipeline.slices import SLICE_LOGITS, copy_rows, sample_in_slices
from logitsmith.sampler.pipeline.sparse import collect_edits
from logitsmith.sampler.pipeline.trial import Trials
from logitsmith.sampler.sequence import Sequence
from logitsmith.sampler.step import PendingProcessed, Processed, Step, StepResult, Stop, blank


class Pipeline:
    """Its arguments have been checked by `Sampler`."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        backend: Backend,
        state: State,
        dense: DenseProcessors,
        telemetry: TelemetryObserver,
        device: torch.device,
    ) -> None:
        self._backend, self._state, self._dense, self._telemetry = backend, state, dense, telemetry
        self._tokens = TokenObserver(backend, state, vocabulary)
        self._trials = Trials(backend, state, partial(_run_processors, state, dense))
        self.queue = DeviceQueue()  # always empty with the CPU kernel
        self._backlog = Backlog(state)  # always empty with any other
        self._may_be_plain = is_cpu_kernel(backend) and not dense.has_batch_processors
        is_sliced = device.type != "cpu" and not dense.has_batch_processors
        self.max_rows_at_once = max(SLICE_LOGITS // vocabulary.size, 1) if is_sliced else sys.maxsize
        self.layout: RowLayout | None = None  # the layout of the last step
        self._layout_version = 0  # `state.version` when that layout was made

    def step(self, logits: torch.Tensor, sequences: list[Sequence], drafts: Drafts, *, commit: bool) -> Step:
        if self._may_be_plain and commit and not drafts and not self._telemetry.logs:
            layout = self._lay_out(sequences)
            if layout is self._backlog.layout or self._backlog.open(layout):
                return self._plain_step(logits, layout)
        self._backlog.flush()
        if self.queue.steps:
            self.queue.make_room(sequences, MAX_LAG - 1 if self._can_run_ahead(sequences, drafts, logits.dtype) else 0)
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

    def catch_up(self) -> None:
        """Bring every sequence up to date with the steps taken so far, waiting for a device if need be."""
        self._backlog.flush()
        self.queue.drain()

    def catch_up_with(self, sequences: list[Sequence]) -> None:
        """As `catch_up`, with no wait for the steps after the last that has a row of these sequences."""
        self._backlog.flush()
        if self.queue.steps:
            self.queue.drain_for(sequences)

    def close(self, sequence: Sequence) -> None:
        """Free a sequence's slot. Only a logged one waits for a device, since its log must be whole when it leaves."""
        self._backlog.flush()
        if not self.queue.steps:
            sequence.close()
            return
        if sequence.plan.log_target:
            self.queue.drain_for([sequence])
        self.queue.close_later(sequence)

    def _plain_step(self, logits: torch.Tensor, layout: RowLayout) -> Step:
        outcome: Any = self._backend.sample(logits, self._state, layout.rows)
        if self._backlog.commit(layout, outcome.tokens):
            return Step(outcome, StepResult(outcome, {}, {}, {}, [], [], {}))
        self._backlog.flush()
        return Step(outcome, self._finish(StepInputs(layout), {}, True, outcome))

    def _lay_out(self, sequences: list[Sequence]) -> RowLayout:
        layout = self.layout
        # The cause of a failure can change with no change of slot, so a layout that holds one is not used again.
        if not layout or layout.owners != sequences or self._layout_version != self._state.version or layout.failures:
            layout = self.layout = RowLayout(sequences)
            self._layout_version = self._state.version
        return layout

    def _sample(self, logits: torch.Tensor, inputs: StepInputs) -> Outcome:
        if len(inputs.layout.dense_rows) > self.max_rows_at_once:
            return sample_in_slices(self._sample_at_once, logits, inputs, self.max_rows_at_once)
        return self._sample_at_once(logits, inputs)

    def _sample_at_once(self, logits: torch.Tensor, inputs: StepInputs) -> Outcome:
        self.run_processors(logits, inputs)
        outcome = self._backend.sample(logits, self._state, inputs.rows)
        self.observe(logits, inputs, outcome)
        return outcome

    def run_processors(self, logits: torch.Tensor, inputs: StepInputs) -> None:
        """All that comes before the draw, for the rows whose slots are not NONE."""
        if inputs.layout.finishing_rows:
            self._trials.run(logits, inputs)
        _run_processors(self._state, self._dense, logits, inputs)

    def observe(self, logits: torch.Tensor, inputs: StepInputs, outcome: Outcome) -> None:
        """All that comes between the draw and the commit."""
        if inputs.layout.has_work_after_draw:
            chosen.replace_draws(logits, self._state, inputs, outcome)
            if inputs.layout.observed_rows:
                self._tokens.run(logits, inputs, outcome)
            inputs.sampling_masks = sampling_masks(self._backend, logits, self._state, inputs)
            explain.add_notes(logits, self._state, inputs, outcome)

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
        stops: list[Stop] = []
        if inputs.observed:
            stops = [Stop(row, owners[row].id, why) for row, why in inputs.stops().items() if row not in row_errors]
        return StepResult(outcome, inputs.notes, row_errors, errors, list(not_accepted), stops, inputs.sampling_masks)

    def export(self, logits: torch.Tensor, sequences: list[Sequence], drafts: Drafts, stage: Stage) -> Processed:
        """Every row as it stands after `stage` and that stage's processors. Nothing is committed."""
        # A row after a draft depends on that draft's records, which only a draw can make.
        return self._export(logits, sequences, drafts, stage, draws=bool(drafts))[0]

    def process(self, logits: torch.Tensor, sequences: list[Sequence], drafts: Drafts, stage: Stage) -> Processed:
        """As `export`, but as logits, and with only our own token left in each row that a host cannot finish."""
        processed, tokens = self._export(logits, sequences, drafts, stage, draws=True)
        if stage == Stage.FINAL:
            processed.logits.log_()
        if rows := processed.drawn_rows:
            processed.logits[rows] = -np.inf
            processed.logits[rows, tokens[rows].tolist()] = 0.0
        return processed

    def _export(
        self, logits: torch.Tensor, sequences: list[Sequence], drafts: Drafts, stage: Stage, *, draws: bool
    ) -> tuple[Processed, Any]:
        self.catch_up_with(sequences)
        run = partial(self._export_rows, stage, draws)
        if drafts:
            inputs, (exported, status, tokens) = run_with_drafts(run, logits, sequences, drafts, self._state)
        else:
            inputs = StepInputs(self._lay_out(sequences))
            exported, status, tokens = run(logits, inputs)
        drawn_rows = np.flatnonzero(tokens != NONE).tolist()
        if isinstance(status, np.ndarray):
            return Processed(exported, inputs.row_errors(status), drawn_rows, inputs.stops()), tokens
        inputs.drop_logits()
        known, copy = Processed(exported, {}, drawn_rows, inputs.stops()), HostCopy([status])
        return PendingProcessed.of(known, lambda: inputs.row_errors(*copy.read())), tokens

    def _export_rows(
        self, stage: Stage, draws: bool, logits: torch.Tensor, inputs: StepInputs
    ) -> tuple[torch.Tensor, Any, Any]:
        """The rows, their status, and the token of each that was also drawn from. A device keeps the status."""
        if inputs.layout.finishing_rows:
            self._trials.run(logits, inputs)
        if inputs.layout.sparse_rows:
            collect_edits(logits, self._state, inputs)
        drawing = inputs.rows_only_we_can_draw() if draws else []
        self._dense.run(logits, inputs, stage, to_the_end=drawing)
        export: Any = self._backend.export
        if not logits.is_cpu and isinstance(self._backend, PortableBackend):
            export = self._backend.export_on_device
        exported, status = export(logits, self._state, inputs.rows, np.arange(len(logits)), stage)
        tokens = np.full(len(logits), NONE, np.int64)
        if drawing:
            slots = tokens.copy()
            slots[drawing] = inputs.rows.slots[drawing]
            outcome = self._backend.sample(logits, self._state, replace(inputs.rows, slots=slots))
            self._tokens.run(logits, inputs, outcome)
            tokens[drawing] = np.array(outcome.tokens.tolist())[drawing]
            copy_rows(status, np.asarray(outcome.status) if logits.is_cpu else outcome.status, drawing)
            if failed := [row for row in drawing if tokens[row] == NONE]:
                exported[failed] = 0.0 if stage == Stage.FINAL else -np.inf
        return exported, status, tokens

    def measure(self, logits: torch.Tensor, sequences: list[Sequence]) -> Outcome:
        """The kernel's outcome with no processor run, for the statistics of the raw logits."""
        self.catch_up_with(sequences)
        self._state.end_overrides()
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
        inputs.drop_logits()
        result = self.queue.put(outcome, owners, committing, partial(self._finish_queued, inputs, drafts, commit))
        return Step(outcome, result, may_stop=bool(inputs.observed))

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


def _run_processors(state: State, dense: DenseProcessors, logits: torch.Tensor, inputs: StepInputs) -> None:
    if inputs.layout.sparse_rows:
        collect_edits(logits, state, inputs)
    dense.run(logits, inputs, Stage.FINAL)
