"""Tags: the tokens that are not text, such as `<tool_call>`. A grammar can only ask for one by its id."""

import re

from logitsmith.contracts import Vocabulary
from logitsmith.contracts.vocabulary import once_per_vocabulary
from logitsmith.processors.grammar.pool import non_text_tokens


class Tags:
    def __init__(self, vocabulary: Vocabulary) -> None:
        spelled = ((vocabulary.token_bytes[token], token) for token in sorted(non_text_tokens(vocabulary)))
        self.ids = {data.decode(errors="replace"): token for data, token in spelled if data.strip()}
        self.eos = {tag for tag, token in self.ids.items() if token in vocabulary.eos_token_ids}
        longest_first = sorted(self.ids, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def split(self, text: str) -> list[str]:
        """The text's tags, and the runs of plain text between them."""
        return [part for part in self._pattern.split(text) if part]

    def units(self, text: str) -> list[str]:
        """The text's tags and its other characters, so that no cut between two of them falls inside a tag."""
        return [unit for part in self.split(text) for unit in ([part] if part in self.ids else part)]

    def through_first(self, text: str) -> str:
        """Up to the end of the first tag, or of the first text in angle brackets. All of a text that has neither."""
        units = self.units(text)
        end = next((at for at, unit in enumerate(units) if unit == ">" or unit in self.ids), len(units))
        return "".join(units[: end + 1])

    def within(self, text: str) -> set[str]:
        return set(self._pattern.findall(text))


tags_of = once_per_vocabulary(Tags)
