"""Every check that can refuse a request. They all run before the sampler stores anything."""

import random
import weakref
from collections.abc import Hashable
from concurrent.futures import Future
from typing import Any

from logitsmith.contracts import Vocabulary
from logitsmith.contracts.processor import overrides
from logitsmith.kernels.state import State
from logitsmith.params import InvalidRequest, SamplingParams, limits
from logitsmith.params.errors import refusal
from logitsmith.processors.field_processor import FieldProcessor
from logitsmith.registry.registry import Registry
from logitsmith.sampler.admission.plan import Plan, make_plan
from logitsmith.sampler.admission.preparation import Preparer, has_failed, when_all
from logitsmith.sampler.arguments import token_array
from logitsmith.sampler.failures import RowFailure
from logitsmith.sampler.pipeline import masking
from logitsmith.sampler.pipeline.edits import StepEdits
from logitsmith.sampler.random_stream import RandomStream
from logitsmith.sampler.sequence import Sequence
from logitsmith.telemetry.target import target_of


class Admission:
    def __init__(
        self, vocabulary: Vocabulary, registry: Registry, state: State, seed: int | None, *, has_telemetry: bool
    ) -> None:
        self._vocabulary, self._registry, self._state, self._has_telemetry = vocabulary, registry, state, has_telemetry
        self.preparer = Preparer(vocabulary)
        self._seeds = random.SystemRandom() if seed in (None, -1) else random.Random(str(seed))
        # A plan is kept for as long as its parameters object lives, so that `add` finds what `prepare` has made.
        self._plans: dict[int, tuple[weakref.ref[SamplingParams], Plan]] = {}  # by the parameters' identity

    def prepare(self, params: SamplingParams) -> Future[None]:
        return when_all(list(self._plan(params).prepared.values()))

    def admit(
        self, request_id: Hashable, params: SamplingParams, prompt_ids: Any, output_ids: Any, stream: RandomStream
    ) -> Sequence:
        """A sequence that has no slot yet. A `stream` with no keys is seeded from the request, or else by us."""
        prompt = token_array(prompt_ids, self._vocabulary.size, "prompt_ids")
        output = token_array(output_ids, self._vocabulary.size, "output_ids")
        if not 0 <= stream.choice <= limits.MAX_COUNT:
            raise refusal("choice", stream.choice, f"must be from 0 to {limits.MAX_COUNT}")
        plan = self._plan(params)
        if not stream.keys:
            stream.reseed(self._seeds.getrandbits(64) if params.seed is None or params.seed == -1 else params.seed, 0)
        sequence = Sequence(request_id, params, plan, prompt, output, stream, self._state)
        if not output:
            _check_first_token(sequence)
        return sequence

    def _plan(self, params: SamplingParams) -> Plan:
        if not isinstance(params, SamplingParams):
            raise TypeError(f"params must be SamplingParams, got {type(params).__name__}")
        plans, key = self._plans, id(params)
        known = plans.get(key)
        if known and not any(map(has_failed, known[1].prepared.values())):
            return known[1]
        log_target = target_of(params.extra_args) if self._has_telemetry else None
        plan = make_plan(params, self._vocabulary, self._registry.resolve(params), log_target)
        for index, use in enumerate(plan.uses):
            if overrides(use.processor, "prepare"):
                plan.prepared[index] = self.preparer.start(use)
        plans[key] = (weakref.ref(params, lambda _: plans.pop(key, None)), plan)

        def forget_if_failed(future: Future[Any]) -> None:
            if has_failed(future):  # the refusal's traceback will hold the parameters, which would then never die
                plans.pop(key, None)

        for future in plan.prepared.values():
            future.add_done_callback(forget_if_failed)
        return plan


def _check_first_token(sequence: Sequence) -> None:
    """Refuse parameters whose built-in masks, such as a grammar and an allow-list, have no first token in common."""
    built_ins = [instance for instance in sequence.sparse if issubclass(instance.cls, FieldProcessor)]
    if not built_ins:
        return
    collected = StepEdits(sequence.plan.vocabulary.size)
    try:
        collected.run(0, built_ins, notes={})
    except RowFailure as failure:
        raise InvalidRequest(str(failure), built_ins[0].name) from failure
    edits = collected.of_row(0)
    names = masking.sources(sequence.plan, edits)
    if names and masking.leaves_nothing(sequence.plan, edits):
        raise InvalidRequest(f"{' and '.join(names)}: must leave a first token, but none is left", names[0])
