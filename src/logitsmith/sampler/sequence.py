"""One sequence: its tokens, its slot in the kernels' state, and its processors."""

from array import array
from collections.abc import Hashable

import numpy as np

from logitsmith.contracts import DenseProcessor, History
from logitsmith.contracts.processor import overrides
from logitsmith.contracts.records import RecordStore
from logitsmith.kernels.layout import NONE, RAW_STATS
from logitsmith.kernels.state import State
from logitsmith.params import SamplingParams, limits
from logitsmith.params.errors import brief
from logitsmith.sampler.admission.plan import Plan
from logitsmith.sampler.failures import RowFailure, failure_in, refusal_by
from logitsmith.sampler.instance import Notes, ProcessorInstance
from logitsmith.sampler.observations import Observations
from logitsmith.sampler.random_stream import ProcessorRandom, RandomStream

_NO_RECORDS = RecordStore()


class Sequence:
    """The slot and the processors are a function of the plan, the random stream and the tokens: see `rebuild`."""

    def __init__(
        self,
        request_id: Hashable,
        params: SamplingParams,
        plan: Plan,
        prompt: "array[int]",
        output: "array[int]",
        stream: RandomStream,
        state: State,
    ) -> None:
        self.id, self.params, self.plan, self._state = request_id, params, plan, state
        self.prompt, self.output, self.stream = prompt, output, stream
        self.slot = NONE  # until `open`, and again once the sequence has failed or been removed
        self.error: str | None = None
        self.observations = Observations({name: RecordStore() for name in plan.observers}) if plan.observers else None
        processors = [self._instantiate(index) for index in range(len(plan.uses))]
        self.sparse = [each for each in processors if overrides(each.cls, "edit")]
        self.dense = [each for each in processors if issubclass(each.cls, DenseProcessor)]
        self.stateful = [each for each in processors if overrides(each.cls, "accept")]
        self.observers = [each for each in processors if overrides(each.cls, "observe_token")]
        # How many of the likeliest tokens they are shown, or NONE if none of them needs the model's own distribution.
        self.observed_top = max(map(_observed_top, self.observers)) if self.observers else NONE
        # Whether its slot takes `stats` for the observers alone. With a `top`, they get a pass of their own instead.
        self.has_hidden_stats = self.observed_top == 0 and not plan.settings["stats"]
        # Whether a step runs no Python for its row, before the kernel or after it.
        self.is_kernel_only = not processors and not plan.is_explained and not params.return_sampling_mask
        self.needs_after_append = False  # False if the slot's tally is all that a commit has to do
        self._key_will_change = False  # after a rewind to before the position at which a new seed was given

    def _instantiate(self, index: int) -> ProcessorInstance:
        use, future = self.plan.uses[index], self.plan.prepared.get(index)
        random = ProcessorRandom(self.stream, use.processor.name)
        store = _NO_RECORDS
        if self.observations and overrides(use.processor, "observe_token"):
            store = self.observations.records[use.processor.name]
        history = History(self.params, self.prompt, self.output, store, random.draw)
        instance = ProcessorInstance(use, future.result() if future else None, self.plan.vocabulary, history, random)
        try:
            instance.build()
        except Exception as error:
            raise refusal_by(use.processor, error) from error
        return instance

    def open(self) -> None:
        """Take a slot, and fill it from the plan and the tokens."""
        plan, position = self.plan, len(self.output)
        entries = plan.entries_after(self.prompt, self.output)
        settings = plan.settings
        if self.has_hidden_stats:
            settings = settings.copy()
            settings["stats"] = RAW_STATS
        self.slot = self._state.open(settings, entries, plan.mask, self.stream.key_at(position), position)
        self._update_needs()

    def close(self) -> None:
        if self.slot != NONE:
            self._state.close(self.slot)
            self.slot = NONE

    def fail(self, cause: str | RowFailure) -> None:
        self.error = self.error or str(cause)
        self.close()

    def rebuild(self) -> None:
        """Start afresh from the tokens, whatever a failure or an interrupt has left half done."""
        # Fail first, which frees the slot. If the rebuild is itself interrupted, the sequence then stays failed.
        self.fail("an interrupt left the sequence's state unfinished")
        if self.observations:
            self.observations.cut(len(self.output))
        for instance in self.stateful:
            try:
                instance.build()
            except Exception as error:
                self.error = str(failure_in(instance.name, error))
                return
        self.open()
        self.error = None

    def after_append(self, notes: Notes) -> None:
        """Complete the commit of the last token. If an `accept` raises, the sequence fails without the token."""
        if self.plan.penalty_window:
            self._slide_penalty_window(-1)
        if self._key_will_change:
            self._update_key()
        try:
            for instance in self.stateful:
                instance.accept(self.output[-1], notes)
        except RowFailure as failure:
            self.output.pop()
            self.fail(failure)
            return
        if self.observations:
            self.observations.commit(len(self.output) - 1, self.output[-1])

    def rewind_to(self, length: int) -> None:
        """Keep the first `length` output tokens. A failed sequence is rebuilt from those, and so lives again."""
        count = len(self.output) - length
        if count and self.observations:
            self.observations.cut(length)
            self.observations.drawn = []
        if self.error:
            del self.output[length:]
            self.rebuild()
        elif count:
            dropped = np.array(self.output[length:], np.int64)
            while self.plan.penalty_window and len(self.output) > length:
                self._slide_penalty_window(1)
                self.output.pop()
            del self.output[length:]
            self._state.tally(np.full(count, self.slot), dropped, position_delta=-1, seen_delta=-1, count_delta=-1)
            if len(self.stream.keys) > 1:
                self._update_key()
            try:
                for instance in self.stateful:
                    instance.rollback(count)
            except RowFailure as failure:
                self.fail(failure)

    def reseed(self, seed: int) -> None:
        self.stream.reseed(seed, len(self.output))
        self._update_key()

    def _update_key(self) -> None:
        """The slot holds only the key of the next position."""
        self._state.set_key(self.slot, self.stream.key_at(len(self.output)))
        self._update_needs()

    def _update_needs(self) -> None:
        self._key_will_change = self.stream.changes_after(len(self.output))
        has_work = self.stateful or self.observers or self.plan.penalty_window
        self.needs_after_append = bool(has_work or self._key_will_change)

    def _slide_penalty_window(self, change: int) -> None:
        """Count out (-1) or back in (1) the token that the last output token pushes out of the penalty window."""
        index = len(self.output) - 1 - self.plan.penalty_window  # negative in the prompt
        if index >= -len(self.prompt):
            token, count = (self.prompt[index], 0) if index < 0 else (self.output[index], change)
            pair = np.array([self.slot]), np.array([token])
            self._state.tally(*pair, position_delta=0, seen_delta=change, count_delta=count)


def _observed_top(instance: ProcessorInstance) -> int:
    count = instance.processor.observed_top
    if type(count) is not int or not 0 <= count <= limits.MAX_LOGPROBS:
        problem = ValueError(f"observed_top must be from 0 to {limits.MAX_LOGPROBS}, got {brief(count)}")
        raise refusal_by(instance.cls, problem)
    if count and not instance.cls.observes_raw:
        raise refusal_by(instance.cls, ValueError("observed_top must be 0 when observes_raw is False"))
    return count if instance.cls.observes_raw else NONE
