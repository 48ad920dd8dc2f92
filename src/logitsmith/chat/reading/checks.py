"""Holds finished values to their whole schemas.

A grammar may enforce only a part of a schema. It may also miss a call altogether: to the grammar, a special token
inside a spelled-out tag breaks that tag, but the text that is read leaves the token out.
"""

import time
from typing import Any

from logitsmith.contracts import Vocabulary
from logitsmith.processors.grammar.validation import schema_violation

_SECONDS = 1.0  # that one request's checks may take in all, on top of `_CHECK_SECONDS` for each
_CHECK_SECONDS = 0.01


class Checks:
    """One for all of a request's choices, since the engine's step waits for each check."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._seconds_left = _SECONDS
        self._is_first = True  # that check is not counted, since it may wait for the checking process to start

    def violation(self, schema: Any, text: str) -> str | None:
        if self._seconds_left < 0:
            return "the value cannot be checked: the request's other values have used up its time"
        began = time.monotonic()
        cause = schema_violation(self._vocabulary, schema, text)
        if not self._is_first:
            self._seconds_left += _CHECK_SECONDS - (time.monotonic() - began)
        self._is_first = False
        return cause
