"""`Sampler.verify`: ordinary steps, one for each depth, over the sequences whose drafts have all been drawn so far.

Each token is committed before the next row is looked at. So nothing is rolled back, and a row that follows a rejected
draft is never read or shown to a processor.
"""

from bisect import bisect_right
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from logitsmith.kernels.backend import Backend, Outcome
from logitsmith.kernels.layout import NONE, Status, Value
from logitsmith.kernels.portable.tensors import send
from logitsmith.kernels.state import State
from logitsmith.sampler.instance import Notes
from logitsmith.sampler.observers.telemetry import TelemetryObserver
from logitsmith.sampler.pipeline.commit import UndoOnInterrupt, commit_tokens
from logitsmith.sampler.pipeline.draft_probs import DraftProbs
from logitsmith.sampler.pipeline.draft_rows import DraftRows
from logitsmith.sampler.pipeline.inputs import StepInputs, inputs_for
from logitsmith.sampler.pipeline.layout import RowLayout
from logitsmith.sampler.pipeline.pipeline import Pipeline
from logitsmith.sampler.pipeline.rejection import on_host, sample_with_rejection
from logitsmith.sampler.sequence import Sequence
from logitsmith.sampler.step import Step, StepResult
from logitsmith.sampler.verified import Details, Verified


class _Depth(NamedTuple):
    rows: list[int]  # those whose tokens were committed
    outcome: Outcome  # as NumPy arrays, with an item for every row of the call
    notes: dict[int, Notes]
    sampling_masks: Mapping[int, Any]


class Verifier:
    """Its arguments have been checked by `Sampler`."""

    def __init__(self, pipeline: Pipeline, backend: Backend, state: State, telemetry: TelemetryObserver) -> None:
        self._pipeline, self._backend, self._state, self._telemetry = pipeline, backend, state, telemetry

    def step(self, logits: torch.Tensor, sequences: list[Sequence]) -> Verified:
        """For a call with no drafts, as many of an engine's are. A plain step keeps its layout from the last one."""
        step = self._pipeline.step(logits, sequences, {}, commit=True)
        errors = step.errors  # read first: off the CPU, a token that was not accepted reads -1 only after this wait
        token_ids = [[] if token == NONE else [token] for token in step.token_ids.tolist()]
        return Verified(token_ids, errors, step.stopped, partial(_step_details, step))

    def verify(self, logits: torch.Tensor, rows: DraftRows, draft_probs: DraftProbs | None) -> Verified:
        self._pipeline.catch_up()
        sequences = rows.sequences
        lengths = [len(each.output) for each in sequences]
        with UndoOnInterrupt(sequences):
            try:
                depths, stopped = self._run_depths(logits, rows, draft_probs)
            except BaseException:
                _forget_draws(sequences)
                raise
        if self._telemetry.logs:  # only now, since an interrupt takes back every depth
            self._log(rows.owners, depths)
        token_ids = [each.output[length:].tolist() for each, length in zip(sequences, lengths, strict=True)]
        errors = {each.id: each.error for each in sequences if each.error}
        return Verified(token_ids, errors, stopped, partial(_details, rows.first_rows, depths))

    def _run_depths(
        self, logits: torch.Tensor, rows: DraftRows, draft_probs: DraftProbs | None
    ) -> tuple[list[_Depth], dict[Hashable, str]]:
        owners, drafts, live = rows.owners, rows.drafts, rows.first_rows
        layout, depths = RowLayout(owners), []
        stopped: dict[Hashable, str] = {}
        # The CPU kernel copies all of a tensor whose rows' items are not adjacent, and would do so at every depth.
        adjacent = logits.new_empty(logits.shape) if logits.stride(1) != 1 and logits.is_cpu else logits
        while live:
            if adjacent is not logits:
                adjacent[live] = logits[live]
            inputs = inputs_for(layout, live)
            outcome = self._sample(adjacent, inputs, draft_probs)
            tokens = outcome.tokens.tolist()
            not_accepted = self._commit(logits, inputs, outcome)
            if not_accepted or len(tokens) - tokens.count(NONE) < len(live):
                _fail_rows(inputs, outcome, [row for row in live if tokens[row] == NONE])
                live = [row for row in live if not owners[row].error]
            depths.append(_Depth(live, outcome, inputs.notes, inputs.sampling_masks))
            if inputs.observed and (stops := inputs.stops()):
                stopped |= {owners[row].id: stops[row] for row in live if row in stops}
                live = [row for row in live if row not in stops]
            matched = [row for row in live if tokens[row] == drafts[row]]
            live = [row + 1 for row in matched if tokens[row] not in owners[row].plan.ends(owners[row].params)]
        return depths, stopped

    def _sample(self, logits: torch.Tensor, inputs: StepInputs, draft_probs: DraftProbs | None) -> Outcome:
        self._pipeline.run_processors(logits, inputs)
        if draft_probs is None:
            outcome = on_host(self._backend.sample(logits, self._state, inputs.rows))
        else:
            outcome = sample_with_rejection(self._backend, logits, self._state, inputs, draft_probs)
        self._pipeline.observe(logits, inputs, outcome)
        return outcome

    def _commit(self, logits: torch.Tensor, inputs: StepInputs, outcome: Outcome) -> dict[int, str]:
        """Returns the cause for each row whose token a processor did not accept."""
        tokens: Any = outcome.tokens
        if self._state.mirror:  # one launch, in place of sending every slot again for the next depth
            self._state.mirror.advance(inputs.rows.slots, send(tokens, logits.device))
        owners, slots = inputs.layout.owners, inputs.rows.slots
        return commit_tokens(self._state, owners, slots, tokens, inputs.notes, keep_mirror=True)

    def _log(self, owners: list[Sequence], depths: list[_Depth]) -> None:
        stats: dict[Sequence, list[list[float]]] = {each: [] for each in owners if each in self._telemetry.logs}
        for depth in depths:
            for row in depth.rows:
                if owners[row] in stats:
                    stats[owners[row]].append(depth.outcome.values[row, Value.LOGIT :].tolist())
        self._telemetry.log_last_tokens(stats)


def _fail_rows(inputs: StepInputs, outcome: Outcome, rows: list[int]) -> None:
    status = np.full(len(outcome.status), Status.OK)  # the rows of other depths were skipped, and have not failed
    status[rows] = outcome.status[rows]
    for row, cause in inputs.row_errors(status).items():
        inputs.layout.owners[row].fail(cause)


def _forget_draws(sequences: list[Sequence]) -> None:
    """The last token observed may follow tokens that are being taken back, so it must never give a record."""
    for sequence in sequences:
        if sequence.observations:
            sequence.observations.drawn = []


def _details(first_rows: list[int], depths: list[_Depth]) -> Details:
    details: Details = [[] for _ in first_rows]
    for rows, outcome, notes, masks in depths:
        step = Step(outcome, StepResult(outcome, notes, {}, {}, [], [], masks))
        for row in rows:
            details[bisect_right(first_rows, row) - 1].append(step.detail(row))
    return details


def _step_details(step: Step) -> Details:
    return [[] if token == NONE else [step.detail(row)] for row, token in enumerate(step.token_ids.tolist())]
