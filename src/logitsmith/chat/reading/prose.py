"""The text of a reply before its calls, sorted into thinking and answer."""

import itertools
from collections.abc import Iterable
from typing import Any

from logitsmith.chat.thinking import REASONING_FIELDS
from logitsmith.contracts import Vocabulary
from logitsmith.contracts.vocabulary import once_per_vocabulary, spelled


class _Field:
    """Text that is given out as it comes. Whitespace at its end is held back, since a marker may yet follow it."""

    def __init__(self) -> None:
        self._ready = self._space = ""
        self._has_text = self._strips_start = False

    def add(self, text: str) -> None:
        if self._strips_start and not self._has_text:
            text = text.lstrip()
        if kept := text.rstrip():
            self._ready, self._space, self._has_text = self._ready + self._space + kept, "", True
        self._space += text[len(kept) :]

    def strip_start(self) -> None:
        """Drop any whitespace before the first text, unless that text has come."""
        if not self._has_text:
            self._space, self._strips_start = "", True

    def take(self, *, with_space: bool = False) -> str:
        ready, self._ready = self._ready, ""
        return ready + self._space if with_space else ready


class Prose:
    """Thinking stays in the answer, as in any other reply, and so do its markers but for the `skipped` tags."""

    def __init__(self, skipped: Iterable[str] = ()) -> None:
        self.answer, self.reasoning = _Field(), _Field()
        self.reasoning.strip_start()
        self._skipped = skipped

    def add_answer(self, text: str) -> None:
        self.answer.add(text)

    def add_thinking(self, text: str) -> None:
        self.add_answer(text)

    def add_marker(self, text: str) -> None:
        for tag in self._skipped:
            text = text.replace(tag, "")
        self.add_answer(text)

    def close(self) -> None:
        """There is no more prose."""


class SeparatedProse(Prose):
    def add_thinking(self, text: str) -> None:
        self.reasoning.add(text)
        self.answer.strip_start()

    def add_marker(self, text: str) -> None:
        pass


class ParsedProse(Prose):
    """All the text goes to transformers' parser, which sorts it. `turn` is what the prompt holds of the reply."""

    def __init__(self, vocabulary: Vocabulary, turn: str) -> None:
        super().__init__()
        self._parser = vocabulary.tokenizer.get_response_parser(prose_template(vocabulary), prefix=turn)

    def add_answer(self, text: str) -> None:
        self._sort(self._parser.feed(text) if text else ())

    def close(self) -> None:
        self._sort(self._parser.finalize()[1])

    def _sort(self, events: Iterable[dict[str, Any]]) -> None:
        for event in events:
            if event["field"] in REASONING_FIELDS:
                self.reasoning.add(event["text"] if event["type"] == "region_chunk" else "")
                self.answer.strip_start()
            elif event["type"] == "region_chunk":
                self.answer.add(event["text"])


def reply_so_far(prompt_ids: list[int], vocabulary: Vocabulary) -> str:
    """The prompt's text after its last EOS, which is enough for the parser to find where the reply starts."""
    backwards = itertools.takewhile(lambda token: token not in vocabulary.eos_token_ids, reversed(prompt_ids))
    return spelled(vocabulary, reversed(list(backwards)))


@once_per_vocabulary
def prose_template(vocabulary: Vocabulary) -> dict[str, Any] | None:
    """The tokenizer's `response_template`, if it has a usable one, with only its fields for thinking and the answer.

    Its parser for calls strips strings and guesses types, which could take arguments out of their schema. A field that
    opens by looking ahead for its end is of no use either: the parser would hold all text back, and search it again
    for each token.
    """
    try:
        shipped = vocabulary.tokenizer.response_template
        names = shipped["fields"].keys() & {"content", *REASONING_FIELDS}
        template = shipped | {"fields": {name: shipped["fields"][name] | {"optional": True} for name in names}}
        vocabulary.tokenizer.get_response_parser(template, prefix="")
    except (AttributeError, KeyError, TypeError, ValueError):  # it has none, or one for another transformers
        return None
    looks_ahead = any("(?=" in field.get("open_pattern", "") for field in template["fields"].values())
    return dict(template) if "content" in names and len(names) > 1 and not looks_ahead else None
