"""The door: every check that can refuse a request, before anything is stored."""

import operator
import random
import weakref
from collections.abc import Hashable
from concurrent.futures import Future
from typing import Any

from logitsmith.contracts import Edits, Vocabulary
from logitsmith.contracts.processor import overrides
from logitsmith.params import InvalidRequest, SamplingParams, limits
from logitsmith.params.errors import refusal
from logitsmith.processors.field_processor import FieldProcessor
from logitsmith.registry.registry import Registry
from logitsmith.sampler.admission.plan import Plan, make_plan, token_array
from logitsmith.sampler.admission.preparation import Preparer, has_failed, when_all
from logitsmith.sampler.failures import RowFailure
from logitsmith.sampler.pipeline import masking
from logitsmith.sampler.sequence import Sequence


class Admission:
    def __init__(self, vocabulary: Vocabulary, registry: Registry, seed: int | None) -> None:
        self._vocabulary, self._registry = vocabulary, registry
        self.preparer = Preparer(vocabulary)
        self._seeds = random.SystemRandom() if seed in (None, -1) else random.Random(str(seed))
        self.kept_seeds: dict[Hashable, int] = {}  # of preempted sequences, which come back with the same
        # By the identity of their parameters, and for as long as those live: `add` finds what `prepare` made.
        self._plans: dict[int, tuple[weakref.ref[SamplingParams], Plan]] = {}

    def prepare(self, params: SamplingParams) -> Future[None]:
        return when_all(list(self._plan(params).prepared.values()))

    def admit(
        self, request_id: Hashable, params: SamplingParams, prompt_ids: Any, output_ids: Any, choice: int
    ) -> Sequence:
        prompt = token_array(prompt_ids, self._vocabulary.size, "prompt_ids")
        output = token_array(output_ids, self._vocabulary.size, "output_ids")
        if not 0 <= operator.index(choice) <= limits.MAX_COUNT:
            raise refusal("choice", choice, f"must be from 0 to {limits.MAX_COUNT}")
        plan = self._plan(params)
        seed = self.kept_seeds.pop(request_id, None if params.seed == -1 else params.seed)
        seed = self._seeds.getrandbits(64) if seed is None else seed
        sequence = Sequence(request_id, params, plan, self._vocabulary, prompt, output, seed, int(choice))
        if not len(output):
            _check_first_token(sequence)
        return sequence

    def _plan(self, params: SamplingParams) -> Plan:
        if not isinstance(params, SamplingParams):
            raise TypeError(f"params must be SamplingParams, got {type(params).__name__}")
        plans, key = self._plans, id(params)
        known = plans.get(key)
        if known and not any(map(has_failed, known[1].prepared.values())):
            return known[1]
        plan = make_plan(params, self._vocabulary, self._registry.resolve(params))
        for index, use in enumerate(plan.uses):
            if overrides(use.processor, "prepare"):
                plan.prepared[index] = self.preparer.start(use)
        plans[key] = (weakref.ref(params, lambda _: plans.pop(key, None)), plan)
        for future in plan.prepared.values():  # a refusal's traceback will hold the parameters, so they would never die
            future.add_done_callback(lambda done: has_failed(done) and plans.pop(key, None))
        return plan


def _check_first_token(sequence: Sequence) -> None:
    """Refuse parameters whose built-in masks, such as a grammar and an allow-list, have no first token in common."""
    built_in = [attached for attached in sequence.editors if issubclass(attached.processor, FieldProcessor)]
    if not built_in:
        return
    edits = Edits(sequence.vocabulary.size)
    try:
        sequence.edit(edits, built_in)
    except RowFailure as failure:
        raise InvalidRequest(str(failure), built_in[0].name) from failure
    names = masking.sources(sequence, edits)
    if names and masking.leaves_nothing(sequence, edits):
        raise InvalidRequest(f"{' and '.join(names)}: must leave a first token, but none is left", names[0])
