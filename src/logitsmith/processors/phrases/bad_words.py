"""`bad_words` and `bad_words_ids` of several tokens. A word of one token is a fixed ban, and needs no processor."""

from collections import defaultdict
from collections.abc import Iterable

from logitsmith.contracts import Edits, History, Processor
from logitsmith.params.turns import give_way


class Endings:
    """Which tokens complete a bad word, found by the tokens before them."""

    def __init__(self, words: Iterable[tuple[int, ...]]) -> None:
        self.completions: dict[tuple[int, ...], list[int]] = defaultdict(list)
        self.lengths: dict[int, set[int]] = defaultdict(set)  # of the stems that end in each token
        for word in words:
            give_way()
            self.completions[word[:-1]].append(word[-1])
            self.lengths[word[-2]].add(len(word) - 1)


class BadWords(Processor):
    """Masks a word's last token when the output ends with the rest of it."""

    name = "bad_words"
    config: Endings

    def edit(self, history: History, edits: Edits) -> None:
        output = history.output_ids
        for length in self.config.lengths.get(output[-1], ()) if output else ():
            if banned := self.config.completions.get(tuple(output[-length:])):
                edits.ban(banned)
