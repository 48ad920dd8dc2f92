"""Checks a finished value against its whole schema. Patterns and references are the user's, so a child process does."""

import json
from typing import Any

from logitsmith.contracts import Vocabulary
from logitsmith.contracts.vocabulary import spelled
from logitsmith.processors.grammar.budget import MASK_SECONDS, Budget
from logitsmith.processors.grammar.child.resources import MEMORY_BYTES
from logitsmith.processors.grammar.pool import pool_of
from logitsmith.processors.grammar.process import Ended, Process

_CHARACTER_SECONDS = 0.00005  # of CPU time for each character of a value, on top of the limit on one mask


class _Unchecked(ValueError):
    """The check came to no result: the schema is at fault, or a limit was passed."""

    def __init__(self, cause: str, seconds: float = 0) -> None:
        super().__init__(f"the value cannot be checked against its schema: {cause}")
        self.seconds = seconds


def schema_violation(vocabulary: Vocabulary, schema: Any, text: str) -> str | None:
    """None if the JSON text fits the whole schema, or else a short, printable cause. Any thread may call it."""
    try:
        return _check(vocabulary, json.dumps(schema), text)[0]
    except _Unchecked as error:
        return str(error)


class WholeSchema:
    """The check of a `lenient` request's values. All its sequences share it."""

    def __init__(self, schema: Any, vocabulary: Vocabulary) -> None:
        self._schema_text = json.dumps(schema)
        pool_of(vocabulary).preload_validator()

    def violation(self, vocabulary: Vocabulary, tokens: list[int], budget: Budget) -> str | None:
        """Raises ValueError if there is no telling. The batch waits for the check, so it counts as a mask does."""
        if budget.is_exhausted:
            raise _Unchecked("the request's other choices have used up the step's time")
        try:
            violation, seconds = _check(vocabulary, self._schema_text, spelled(vocabulary, tokens))
        except _Unchecked as error:
            budget.charge(error.seconds, len(tokens))
            raise
        budget.charge(seconds, len(tokens))
        return violation


def _check(vocabulary: Vocabulary, schema_text: str, text: str) -> tuple[str | None, float]:
    """The violation, if there is one, and the CPU seconds spent."""
    limit = MASK_SECONDS + _CHARACTER_SECONDS * len(text)
    with pool_of(vocabulary).validator() as process:
        try:
            return _ask(process, limit, schema_text, text)
        except Ended:  # something has killed the process since its last use, or the value needs too much memory
            pass
        try:
            return _ask(process, limit, schema_text, text)
        except Ended:
            raise _Unchecked(f"that takes over {MEMORY_BYTES >> 20} MiB of memory", limit) from None


def _ask(process: Process, limit: float, schema_text: str, text: str) -> tuple[str | None, float]:
    process.start()
    try:
        reply: tuple[str | None, float] = process.call(("validate", limit, schema_text, text))
    except ValueError as error:
        raise _Unchecked(str(error)) from None
    except Ended as ended:
        if ended.was_timed_out(limit):
            raise _Unchecked(f"that takes over {limit:.1f} s", limit) from None
        raise
    return reply
