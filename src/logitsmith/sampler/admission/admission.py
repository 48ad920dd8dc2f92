"""Every check that can refuse a request. They all run before the sampler stores anything."""

import random
from collections.abc import Hashable
from concurrent.futures import Future
from typing import Any

from logitsmith.contracts import Vocabulary
from logitsmith.kernels.state import State
from logitsmith.params import InvalidRequest, SamplingParams, limits
from logitsmith.params.errors import refusal
from logitsmith.processors.field_processor import FieldProcessor
from logitsmith.registry.registry import Registry
from logitsmith.sampler.admission.planner import Planner
from logitsmith.sampler.arguments import token_array
from logitsmith.sampler.failures import RowFailure
from logitsmith.sampler.pipeline import masking
from logitsmith.sampler.pipeline.edits import StepEdits
from logitsmith.sampler.random_stream import RandomStream
from logitsmith.sampler.sequence import Sequence


class Admission:
    def __init__(
        self, vocabulary: Vocabulary, registry: Registry, state: State, seed: int | None, *, has_telemetry: bool
    ) -> None:
        self._vocabulary, self._state = vocabulary, state
        self._planner = Planner(vocabulary, registry, has_telemetry=has_telemetry)
        self.preparer = self._planner.preparer
        self._seeds = random.SystemRandom() if seed in (None, -1) else random.Random(str(seed))

    def prepare(self, params: SamplingParams) -> Future[None]:
        return self._planner.prepare(params)

    def admit(
        self, request_id: Hashable, params: SamplingParams, prompt_ids: Any, output_ids: Any, stream: RandomStream
    ) -> Sequence:
        """A sequence that has no slot yet. A `stream` with no keys is seeded from the request, or else by us."""
        prompt = token_array(prompt_ids, self._vocabulary.size, "prompt_ids")
        output = token_array(output_ids, self._vocabulary.size, "output_ids")
        if not 0 <= stream.choice <= limits.MAX_COUNT:
            raise refusal("choice", stream.choice, f"must be from 0 to {limits.MAX_COUNT}")
        plan = self._planner.plan(params)
        if not stream.keys:
            stream.reseed(self._seeds.getrandbits(64) if params.seed is None or params.seed == -1 else params.seed, 0)
        sequence = Sequence(request_id, params, plan, prompt, output, stream, self._state)
        if not output:
            _check_first_token(sequence)
        return sequence


def _check_first_token(sequence: Sequence) -> None:
    """Refuse parameters whose built-in masks, such as a grammar and an allow-list, have no first token in common."""
    built_ins = [instance for instance in sequence.sparse if issubclass(instance.cls, FieldProcessor)]
    if not built_ins:
        return
    collected = StepEdits(sequence.plan.vocabulary.size)
    try:
        collected.run(0, built_ins, notes={})
    except RowFailure as failure:
        if isinstance(failure.__cause__, InvalidRequest):
            raise failure.__cause__ from None
        raise InvalidRequest(str(failure), built_ins[0].name) from failure
    edits = collected.of_row(0)
    names = masking.sources(sequence.plan, edits)
    if names and masking.leaves_nothing(sequence.plan, edits):
        raise InvalidRequest(
            f"{' and '.join(names)}: must allow at least one token at the start of the output", names[0]
        )
