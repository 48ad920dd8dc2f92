"""One sequence: its tokens, its slot and its processors."""

import json
import zlib
from array import array
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, cast

import numpy as np

from logitsmith.contracts import DenseProcessor, Edits, History, Processor, Vocabulary
from logitsmith.contracts.processor import overrides
from logitsmith.kernels import rng
from logitsmith.kernels.layout import NONE
from logitsmith.kernels.state import State
from logitsmith.params import SamplingParams
from logitsmith.processors.field_processor import BatchingProcessor
from logitsmith.sampler.admission.plan import Plan, tallied
from logitsmith.sampler.failures import RowFailure, failure_in, refusal_by

_overrides = cast("Callable[[type[Processor], str], bool]", cache(overrides))


class Attached:
    """One processor of one sequence."""

    __slots__ = ("accepts", "config", "dense", "edits", "instance", "lane", "name", "prepared", "processor")
    instance: Processor

    def __init__(self, processor: type[Processor], config: Any, prepared: Any) -> None:
        self.processor, self.config, self.prepared = processor, config, prepared
        self.name = processor.name
        self.edits = _overrides(processor, "edit")
        self.accepts = _overrides(processor, "accept")
        self.dense = issubclass(processor, DenseProcessor)
        # By name, so that a processor's random numbers do not depend on which others are on.
        self.lane = rng.FIRST_FREE_LANE + (zlib.crc32(self.name.encode()) >> 1)

    def build(self, vocabulary: Vocabulary, history: History) -> None:
        """Make a new instance and replay the output into it."""
        instance = self.processor.__new__(self.processor)
        instance.config, instance.prepared = self.config, self.prepared
        instance.vocabulary, instance.prompt_ids = vocabulary, history.prompt_ids
        self.processor.__init__(instance)
        for token in history.output_ids if self.accepts else ():
            instance.accept(token)
        self.instance = instance

    def take_note(self, notes: dict[str, Any]) -> None:
        if (note := self.instance._note) is not None:
            notes[self.name] = json.loads(note)


class Sequence:
    """Everything here is a function of the parameters, the seed and the tokens."""

    def __init__(
        self,
        request_id: Hashable,
        params: SamplingParams,
        plan: Plan,
        vocabulary: Vocabulary,
        prompt: "array[int]",
        output: "array[int]",
        seed: int,
        choice: int,
    ) -> None:
        self.id, self.params, self.plan, self.vocabulary = request_id, params, plan, vocabulary
        self.prompt, self.output = prompt, output
        self.seed, self.choice = seed, choice
        self.history = History(self.prompt, self.output, rng.stream_key(seed, choice))
        self.slot = NONE  # NONE again once the sequence has failed or left
        self.error: str | None = None
        self.top = int(plan.settings["logprobs"])
        self.window = max(params.penalty_last_n, 0) if plan.settings["penalised"] else 0  # 0: the whole history
        self.attached = [self._attach(index) for index in range(len(plan.uses))]
        self.editors = [attached for attached in self.attached if attached.edits]
        self.batching = [attached for attached in self.editors if issubclass(attached.processor, BatchingProcessor)]
        self.followers = [attached for attached in self.attached if attached.accepts]
        self.dense = [attached for attached in self.attached if attached.dense]
        self.follows = bool(self.followers or self.window)  # whether a commit needs more than the kernel's tally

    def _attach(self, index: int) -> Attached:
        future = self.plan.prepared.get(index)
        attached = Attached(*self.plan.uses[index], future.result() if future else None)
        try:
            attached.build(self.vocabulary, self.history)
        except Exception as error:
            raise refusal_by(attached.processor, error) from error
        return attached

    def open(self, state: State) -> None:
        settings, entries = self.plan.settings, self.plan.entries
        if settings["penalised"]:
            tokens = np.frombuffer(self.prompt + self.output, np.int32)[-self.window :]
            entries = tallied(entries, tokens, min(len(self.output), len(tokens)))
        self.slot = state.open(settings, entries, self.plan.mask, self.history._key, len(self.output))

    def close(self, state: State) -> None:
        if self.slot != NONE:
            state.close(self.slot)
            self.slot = NONE

    def edit(self, edits: Edits, editors: list[Attached]) -> dict[str, Any]:
        """Add the sparse edits for the next token to `edits`, and return the notes."""
        history = self.history
        notes: dict[str, Any] = {}
        for attached in editors:
            instance = attached.instance
            history._lane, instance._note = attached.lane, None
            edits._runs.append((attached.name, len(edits._tokens)))
            try:
                instance.edit(history, edits)
            except Exception as error:
                raise failure_in(attached.name, error) from error
            if instance._note is not None:
                attached.take_note(notes)
        return notes

    def append(self, state: State, token: int, notes: dict[str, Any]) -> None:
        """Commit one token. After a RowFailure the token stands, and `truncate` can take it back."""
        state.advance(np.array([self.slot]), np.array([token]))
        self.output.append(token)
        self.follow(state, notes)

    def extend(self, state: State, tokens: list[int]) -> None:
        """Commit tokens, or fail at the first that a processor refuses."""
        try:
            for token in tokens:
                self.append(state, token, {})
        except RowFailure as failure:
            self.output.pop()
            self.fail(state, failure)

    def follow(self, state: State, notes: dict[str, Any]) -> None:
        """Finish committing the last output token, which the slot has tallied."""
        self._slide_window(state, -1)
        for attached in self.followers:
            attached.instance._note = None
            try:
                attached.instance.accept(self.output[-1])
            except Exception as error:
                raise failure_in(attached.name, error) from error
            attached.take_note(notes)

    def truncate(self, state: State, count: int, *, rebuild: bool = False) -> None:
        """Drop the last `count` output tokens. `rebuild` distrusts the processors' state, as after an exception."""
        for _ in range(count):
            self._slide_window(state, 1)
            state.tally(np.array([self.slot]), np.array([self.output.pop()]), positions=-1, seen=-1, count=-1)
        for attached in self.followers if count else ():
            try:
                if _overrides(attached.processor, "rollback") and not rebuild:
                    attached.instance.rollback(count)
                else:
                    attached.build(self.vocabulary, self.history)
            except Exception as error:
                raise failure_in(attached.name, error) from error

    def rewind(self, state: State, count: int) -> None:
        """As `truncate`, but a processor's exception fails the sequence, and an interrupt changes nothing."""
        kept = len(self.output) - count
        dropped = self.output[kept:]
        try:
            self.truncate(state, count)
        except RowFailure as failure:
            self.fail(state, failure)
        except BaseException:
            self.output[kept:] = dropped
            self.restore(state, kept + count)
            raise

    def restore(self, state: State, length: int) -> None:
        """Start again from the first `length` output tokens, whatever an interrupted call has left half done."""
        if self.error:
            return
        del self.output[length:]
        self.close(state)
        self.open(state)
        for attached in self.followers:
            try:
                attached.build(self.vocabulary, self.history)
            except Exception as error:
                self.fail(state, failure_in(attached.name, error))

    def _slide_window(self, state: State, change: int) -> None:
        """Count out (-1) or back in (1) the token that the last output token pushes out of the penalty window."""
        index = len(self.output) - 1 - self.window  # negative in the prompt
        if self.window and index >= -len(self.prompt):
            token = (self.prompt if index < 0 else self.output)[index]
            state.tally(np.array([self.slot]), np.array([token]), positions=0, seen=change, count=change * (index >= 0))

    def fail(self, state: State, cause: str | RowFailure) -> None:
        self.error = self.error or str(cause)
        self.close(state)
