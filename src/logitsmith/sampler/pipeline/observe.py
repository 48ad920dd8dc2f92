"""Shows each drawn token to the processors that observe tokens, before anything is committed."""

from typing import Any

import numpy as np
import torch

from logitsmith.contracts import DrawnToken, Vocabulary
from logitsmith.contracts.drawn_token import answer_of
from logitsmith.kernels.backend import Backend, Outcome, Rows
from logitsmith.kernels.layout import NONE, Value
from logitsmith.kernels.state import State
from logitsmith.params import SamplingParams
from logitsmith.sampler.admission.plan import make_plan
from logitsmith.sampler.failures import RowFailure
from logitsmith.sampler.observations import Observation
from logitsmith.sampler.pipeline.inputs import StepInputs
from logitsmith.sampler.step import blank

_SAMPLED, _LOGIT, _ENTROPY, _LOG_Z = map(int, (Value.SAMPLED_LOGPROB, Value.LOGIT, Value.ENTROPY, Value.LOG_Z))

_Top = list[tuple[int, float]]  # token ids and their raw logprobs, likeliest first


class TokenObserver:
    def __init__(self, backend: Backend, state: State, vocabulary: Vocabulary) -> None:
        self._backend, self._state, self._vocabulary = backend, state, vocabulary
        self._measuring_slots: dict[int, int] = {}  # by how many of the likeliest tokens they report

    def run(self, logits: torch.Tensor, inputs: StepInputs, outcome: Outcome) -> None:
        """Fill `inputs.observed`. A row whose processor raises is failed, and loses its token."""
        layout, tokens, values = inputs.layout, outcome.tokens.tolist(), outcome.values.tolist()
        if layout.hidden_stats_rows:  # what processors observe adds nothing to the reply
            outcome.values[layout.hidden_stats_rows, _LOGIT:] = np.nan
        tops, observed = self._measure(logits, inputs, tokens, values), {}
        for row in layout.observed_rows:
            if tokens[row] == NONE or values[row][_SAMPLED] == -np.inf:  # a chosen token that no draw could give
                continue
            try:
                observed[row] = _observe(inputs, row, tokens[row], values[row], tops.get(row))
            except RowFailure as failure:
                inputs.fail(row, failure)
                blank(outcome, [row])
        inputs.observed = observed
        for row, observation in observed.items():
            if observations := layout.owners[row].observations:
                observations.drawn = [observation]

    def _measure(
        self, logits: torch.Tensor, inputs: StepInputs, tokens: list[int], values: list[list[float]]
    ) -> dict[int, _Top]:
        """The likeliest tokens of the rows that observe them. Those rows' raw statistics are written to `values`.

        This takes a pass of its own, since a slot has one list of the likeliest tokens, and that is the reply's.
        """
        if not (rows := [row for row in inputs.layout.observed_top_rows if tokens[row] != NONE]):
            return {}
        counts = [min(inputs.layout.owners[row].observed_top, self._vocabulary.size) for row in rows]
        slots = np.full(len(logits), NONE, np.int64)
        slots[rows] = [self._measuring_slot(count) for count in counts]
        outcome = self._backend.sample(logits, self._state, Rows(slots, max(counts)))
        chosen, tops = logits[rows, [tokens[row] for row in rows]].tolist(), {}
        columns: Any = (each[rows].tolist() for each in (outcome.values, outcome.top_tokens, outcome.top_logprobs))
        for row, logit, measured, top_tokens, top_logprobs in zip(rows, chosen, *columns, strict=True):
            values[row][_LOGIT:] = logit, *measured[_LOGIT + 1 :]
            tops[row] = [pair for pair in zip(top_tokens, top_logprobs, strict=True) if pair[0] != NONE]
        return tops

    def _measuring_slot(self, top: int) -> int:
        """A slot that only describes the raw logits. No token is ever tallied in it, so any rows can share it."""
        if top not in self._measuring_slots:
            plan = make_plan(SamplingParams(temperature=0, stats=True, logprobs=top), self._vocabulary, [], None)
            self._measuring_slots[top] = self._state.open(plan.settings, plan.entries, None, key=0, position=0)
        return self._measuring_slots[top]


def _observe(inputs: StepInputs, row: int, token_id: int, values: list[float], top: _Top | None) -> Observation:
    sequence, notes = inputs.layout.owners[row], inputs.notes.setdefault(row, {})
    position, records, stop = len(sequence.output), {}, None
    for instance in sequence.observers:
        token = DrawnToken(token_id, values[_SAMPLED], notes.get(instance.name))
        if (given := inputs.dense_inputs.get((row, instance.name))) is not None:
            token.logprob_before_apply = given.logprob(token_id)
        if instance.cls.observes_raw:
            token.entropy, token.log_z = values[_ENTROPY], values[_LOG_Z]
            token.logprob = values[_LOGIT] - token.log_z
            if top is not None and (count := instance.processor.observed_top):
                token.top = dict(top[:count])
        instance.observe(token, notes)
        record, reason = answer_of(token)
        if record is not None:
            records[instance.name] = record
        if reason and not stop and position + 1 >= sequence.params.min_tokens:
            stop = instance.name, reason
    return Observation(position, token_id, records, stop)
