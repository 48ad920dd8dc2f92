"""Makes each `SamplingParams` object's plan once, and tells its callers when all that the plan needs is prepared."""

import math
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from logitsmith.contracts import Vocabulary
from logitsmith.contracts.processor import overrides
from logitsmith.params import InvalidRequest, SamplingParams
from logitsmith.params.finishing import finishes_in_budget
from logitsmith.processors.phrases.bad_words import BadWords
from logitsmith.registry.registry import Registry
from logitsmith.sampler.admission.futures import SharedResult, complete
from logitsmith.sampler.admission.lanes import SMALL_BYTES, Task
from logitsmith.sampler.admission.plan import Plan, make_plan
from logitsmith.sampler.admission.preparation import Preparer
from logitsmith.sampler.failures import refusal_by
from logitsmith.telemetry.target import target_of

_BYTES_PER_WORD = 64  # a call to a tokenizer costs about as much as this many more characters


class Planner:
    """Any thread may call it."""

    def __init__(self, vocabulary: Vocabulary, registry: Registry, *, has_telemetry: bool) -> None:
        self._vocabulary, self._registry, self._has_telemetry = vocabulary, registry, has_telemetry
        self.preparer = Preparer(vocabulary)
        # A plan is kept for as long as its parameters object lives, so that `add` finds what `prepare` has made.
        self._known: dict[int, tuple[weakref.ref[SamplingParams], Plan | _Pending]] = {}  # by the parameters' identity

    def prepare(self, params: SamplingParams) -> Future[None]:
        found = self._find(params, may_defer=True)
        return complete(Future()) if isinstance(found, Plan) else found[1]

    def plan(self, params: SamplingParams) -> Plan:
        """Waits until its processors are prepared."""
        found = self._find(params, may_defer=False)
        if isinstance(found, Plan):
            return found
        pending, ready = found
        try:
            ready.result()
        finally:
            ready.cancel()  # after an interrupt
        assert pending.plan is not None
        return pending.plan

    def _find(self, params: SamplingParams, *, may_defer: bool) -> "Plan | tuple[_Pending, Future[None]]":
        """A plan that has nothing to wait for, or else its preparation and this caller's future of that."""
        if not isinstance(params, SamplingParams):
            raise TypeError(f"params must be SamplingParams, got {type(params).__name__}")
        _, known = self._known.get(id(params), (None, None))
        if isinstance(known, Plan):
            return known
        if known and (ready := known.ready.join()):
            return known, ready
        if self._registry.batch_processors and finishes_in_budget(params):
            cause = "finish_in_budget draws some rows twice, and a BatchProcessor must see each step once"
            raise InvalidRequest(f"structured_outputs: {cause}", "structured_outputs")
        log_target = target_of(params.extra_args) if self._has_telemetry else None
        make = partial(make_plan, params, self._vocabulary, self._registry.resolve(params), log_target)
        size = _bad_words_size(params) if may_defer else 0
        plan = make() if size < SMALL_BYTES else None
        if plan and not any(overrides(use.processor, "prepare") for use in plan.uses):
            self._keep(params, plan)
            return plan

        # A refusal is forgotten, also because its traceback holds the parameters, which would then never die.
        pending = _Pending(self.preparer, forget=partial(self._known.pop, id(params), None))
        ready = pending.ready.join()
        assert ready is not None
        self._keep(params, pending)
        if plan:
            pending.prepare_processors(plan)
        else:  # with no deadline, since the limits on the words bound the work
            task = Task(BadWords.name, size, object(), make, partial(refusal_by, BadWords), math.inf)
            pending.wait_for_plan(self.preparer.lanes.submit(task))
        return pending, ready

    def _keep(self, params: SamplingParams, found: "Plan | _Pending") -> None:
        known, key = self._known, id(params)
        known[key] = (weakref.ref(params, lambda _: known.pop(key, None)), found)


class _Pending:
    """A plan on its way: being made, or waiting for its processors. If one part fails, the others are cancelled."""

    def __init__(self, preparer: Preparer, forget: Callable[[], object]) -> None:
        self.ready = SharedResult(self._give_up)
        self._preparer, self._forget = preparer, forget
        self.plan: Plan | None = None
        self._parts: dict[int, Future[Any]] = {}  # what it waits for; a processor's is under its index in the plan
        self._is_given_up = False

    def wait_for_plan(self, planned: Future[Plan]) -> None:
        self._wait_for({0: planned})

    def prepare_processors(self, plan: Plan) -> None:
        self.plan = plan
        uses = {index: use for index, use in enumerate(plan.uses) if overrides(use.processor, "prepare")}
        self._wait_for({index: self._preparer.start(use) for index, use in uses.items()})

    def _wait_for(self, parts: dict[int, Future[Any]]) -> None:
        self._parts = parts
        if self._is_given_up:
            self._cancel_parts()
        elif not parts:
            self.ready.complete(None, None)
        for part in parts.values():
            part.add_done_callback(self._check)

    def _check(self, part: Future[Any]) -> None:
        parts = self._parts
        if not part.cancelled() and (error := part.exception()):
            self._give_up()  # first, so that a caller who tries again starts afresh
            self.ready.complete(None, error)
        elif self.plan is None and _has_succeeded(part):
            self.prepare_processors(part.result())
        elif self.plan and parts and all(map(_has_succeeded, parts.values())):
            # The parts' callbacks refer to this object. Kept here, that cycle would delay the freeing of the results.
            self.plan.prepared = {index: complete(Future(), part.result()) for index, part in parts.items()}
            self._parts = {}
            self.ready.complete(None, None)

    def _give_up(self) -> None:
        self._is_given_up = True
        self._forget()
        self._cancel_parts()

    def _cancel_parts(self) -> None:
        for part in self._parts.values():
            part.cancel()


def _has_succeeded(future: Future[Any]) -> bool:
    return future.done() and not future.cancelled() and future.exception() is None


def _bad_words_size(params: SamplingParams) -> int:
    """In bytes, as a measure of the time that the plan will take."""
    return sum(len(word) + _BYTES_PER_WORD for word in params.bad_words) + sum(map(len, params.bad_words_ids))
