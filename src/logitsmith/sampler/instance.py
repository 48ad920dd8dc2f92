"""One processor of one sequence, and every call that the sampler makes into it."""

import json
from collections.abc import Callable
from typing import Any

import torch

from logitsmith.contracts import DenseRow, DrawnToken, Edits, History, Processor, Vocabulary
from logitsmith.contracts.processor import NOTE, dense_row, overrides, take_note
from logitsmith.kernels.survivors import Index
from logitsmith.registry.registry import Use
from logitsmith.sampler.failures import failure_in
from logitsmith.sampler.random_stream import ProcessorRandom

Notes = dict[str, Any]  # one token's notes, by the name of the processor that left each


class ProcessorInstance:
    """An exception in one of its methods is raised again as a `RowFailure` that names the processor."""

    __slots__ = ("_history", "_random", "_vocabulary", "cls", "config", "name", "prepared", "processor")
    processor: Processor

    def __init__(
        self, use: Use, prepared: Any, vocabulary: Vocabulary, history: History, random: ProcessorRandom
    ) -> None:
        self.cls, self.name, self.config, self.prepared = use.processor, use.processor.name, use.config, prepared
        self._vocabulary, self._history, self._random = vocabulary, history, random

    def build(self) -> None:
        """Make a new processor and replay the output into it."""
        processor = self.cls.__new__(self.cls)
        processor.config, processor.prepared = self.config, self.prepared
        processor.vocabulary, processor.prompt_ids = self._vocabulary, self._history.prompt_ids
        self.cls.__init__(processor)
        if overrides(self.cls, "accept"):
            for token in self._history.output_ids:
                processor.accept(token)
        take_note(processor)  # a note that was left during the replay belongs to no new token
        self.processor = processor

    def edit(self, edits: Edits, notes: Notes) -> None:
        self._random.drawn = 0
        try:
            self.processor.edit(self._history, edits)
        except Exception as error:
            raise failure_in(self.name, error) from error
        finally:
            if NOTE in self.processor.__dict__:
                self.collect_note(notes)

    def dense_row(self, read_raw_logits: Callable[[], torch.Tensor], find_survivors: Callable[[], Index]) -> DenseRow:
        """What the class's `apply` is given for this sequence's row. Call `collect_note` afterwards."""
        self._random.drawn = 0
        take_note(self.processor)  # from an `apply` that raised
        return dense_row(self.processor, self._history, read_raw_logits, find_survivors)

    def observe(self, token: DrawnToken, notes: Notes) -> None:
        self._random.drawn = 0
        try:
            self.processor.observe_token(self._history, token)
        except Exception as error:
            raise failure_in(self.name, error) from error
        finally:
            if NOTE in self.processor.__dict__:
                self.collect_note(notes)

    def accept(self, token: int, notes: Notes) -> None:
        try:
            self.processor.accept(token)
        except Exception as error:
            raise failure_in(self.name, error) from error
        if NOTE in self.processor.__dict__:
            self.collect_note(notes)

    def rollback(self, count: int) -> None:
        """Undo the last `count` calls of `accept`, whose tokens have already left the history."""
        try:
            if overrides(self.cls, "rollback"):
                self.processor.rollback(count)
                take_note(self.processor)
            else:
                self.build()
        except Exception as error:
            raise failure_in(self.name, error) from error

    def collect_note(self, notes: Notes) -> None:
        """Methods that run for every row of a step look for a note first, since a call would show."""
        if note := take_note(self.processor):
            notes[self.name] = json.loads(note)
