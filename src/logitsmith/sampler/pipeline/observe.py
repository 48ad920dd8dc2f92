"""Shows each drawn token to the processors that observe tokens, before anything is committed."""

from typing import Any, NamedTuple

import numpy as np
import torch

from logitsmith.contracts import DrawnToken, Vocabulary
from logitsmith.contracts.drawn_token import answer_of
from logitsmith.kernels.backend import Backend, Outcome, Rows
from logitsmith.kernels.layout import NONE, Value
from logitsmith.kernels.state import State
from logitsmith.kernels.survivors import survivors
from logitsmith.params import SamplingParams
from logitsmith.sampler.admission.plan import make_plan
from logitsmith.sampler.failures import RowFailure
from logitsmith.sampler.instance import ProcessorInstance
from logitsmith.sampler.observations import Observation
from logitsmith.sampler.pipeline.inputs import StepInputs
from logitsmith.sampler.step import blank


class _RawValues(NamedTuple):
    logprob: float
    entropy: float
    log_z: float
    top: list[tuple[int, float]]


class TokenObserver:
    def __init__(self, backend: Backend, state: State, vocabulary: Vocabulary) -> None:
        self._backend, self._state, self._vocabulary = backend, state, vocabulary
        self._measuring_slots: dict[int, int] = {}  # by how many of the likeliest tokens they report

    def run(self, logits: torch.Tensor, inputs: StepInputs, outcome: Outcome) -> None:
        """Fill `inputs.observed`. A row whose processor raises is failed, and loses its token."""
        tokens, sampled = outcome.tokens.tolist(), outcome.values[:, Value.SAMPLED_LOGPROB].tolist()
        drawn = {row: tokens[row] for row in inputs.layout.observed_rows if tokens[row] != NONE}
        raw_values, observed = self._measure(logits, inputs, drawn), {}
        for row, token in drawn.items():
            try:
                observed[row] = _observe(inputs, row, token, sampled[row], raw_values.get(row))
            except RowFailure as failure:
                inputs.fail(row, failure)
                blank(outcome, [row])
        inputs.observed = observed
        for row in inputs.layout.observed_rows:
            observations = inputs.layout.owners[row].observations
            if observations and row in observed:
                observations.drawn = [observed[row]]

    def _measure(self, logits: torch.Tensor, inputs: StepInputs, drawn: dict[int, int]) -> dict[int, _RawValues]:
        """A pass of its own, so that what processors observe cannot change what the reply reports."""
        owners, size = inputs.layout.owners, self._vocabulary.size
        tops = {row: min(owners[row].observed_top, size) for row in drawn if owners[row].observed_top != NONE}
        if not tops:
            return {}
        rows, slots = list(tops), np.full(len(logits), NONE, np.int64)
        slots[rows] = [self._measuring_slot(top) for top in tops.values()]
        outcome = self._backend.sample(logits, self._state, Rows(slots, max(tops.values())))
        chosen = logits[rows, [drawn[row] for row in rows]].tolist()
        columns: Any = (each[rows].tolist() for each in (outcome.values, outcome.top_tokens, outcome.top_logprobs))
        return dict(zip(rows, map(_raw_values, chosen, *columns), strict=True))

    def _measuring_slot(self, top: int) -> int:
        """A slot that only describes the raw logits. No token is ever tallied in it, so any rows can share it."""
        if top not in self._measuring_slots:
            plan = make_plan(SamplingParams(temperature=0, stats=True, logprobs=top), self._vocabulary, [], None)
            self._measuring_slots[top] = self._state.open(plan.settings, plan.entries, None, key=0, position=0)
        return self._measuring_slots[top]


def _raw_values(logit: float, values: list[float], top_tokens: list[int], top_logprobs: list[float]) -> _RawValues:
    top = [pair for pair in zip(top_tokens, top_logprobs, strict=True) if pair[0] != NONE]
    return _RawValues(logit - values[Value.LOG_Z], values[Value.ENTROPY], values[Value.LOG_Z], top)


def _observe(inputs: StepInputs, row: int, token_id: int, sampled: float, raw: _RawValues | None) -> Observation:
    sequence, notes = inputs.layout.owners[row], inputs.notes.setdefault(row, {})
    position, records, stop = len(sequence.output), {}, None
    for instance in sequence.observers:
        token = DrawnToken(token_id, sampled, notes.get(instance.name))
        if (given := inputs.dense_inputs.get((row, instance.name))) is not None:
            token.logprob_before_apply = _logprob(given, token_id)
        if raw and instance.cls.observes_raw:
            _describe(token, raw, instance)
        instance.observe(token, notes)
        record, reason = answer_of(token)
        if record is not None:
            records[instance.name] = record
        if reason and not stop and position + 1 >= sequence.params.min_tokens:
            stop = instance.name, reason
    return Observation(position, token_id, records, stop)


def _logprob(row: torch.Tensor, token_id: int) -> float:
    """Relative to the largest logit, since beside a large one a float32 sum would lose the small terms."""
    values = row[survivors(row)]
    return float(row[token_id] - values.max() + values.log_softmax(0).max())


def _describe(token: DrawnToken, raw: _RawValues, instance: ProcessorInstance) -> None:
    token.logprob, token.entropy, token.log_z = raw.logprob, raw.entropy, raw.log_z
    if count := instance.processor.observed_top:
        token.top = dict(raw.top[:count])
