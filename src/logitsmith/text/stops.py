"""The stop rules: the one statement of where an output ends, for the engine and every host."""

import copy
import weakref
from collections.abc import Container, Sequence
from typing import NamedTuple, Protocol, Self

from logitsmith.contracts import Vocabulary
from logitsmith.params import SamplingParams
from logitsmith.params.turns import slices
from logitsmith.text.detokenizer import Detokenizer, strips_space
from logitsmith.text.spellings import spellings
from logitsmith.text.stop_strings import StopStrings


class StopParams(Protocol):
    """The fields that the rules read. vLLM's parameters have them under the same names as ours."""

    @property
    def stop(self) -> Sequence[str]: ...
    @property
    def stop_token_ids(self) -> Sequence[int]: ...
    @property
    def min_tokens(self) -> int: ...
    @property
    def ignore_eos(self) -> bool: ...
    @property
    def skip_special_tokens(self) -> bool: ...
    @property
    def include_stop_str_in_output(self) -> bool: ...


class _Tables(NamedTuple):
    """What can be large in a checker. All outputs with the same parameters share it."""

    vocabulary: "weakref.ref[Vocabulary]"
    stop_ids: set[int]
    special_stops: dict[int, str]


_tables: dict[int, _Tables] = {}  # by the identity of the parameters, for as long as those live


class StopChecker:
    """Reads one output token by token, gives out its text, and says where it stops. Length limits are the caller's.

    - An EOS (unless `ignore_eos`) or one of `stop_token_ids` stops it.
    - Of the given `output_ids`, only an EOS at their end does, so a caller can go on past any other stop.
    - A token after the first `min_tokens` stops it by completing a stop string.
    - A special token that is skipped is not text, but it stops the output if a stop string is its whole text.
    """

    def __init__(
        self,
        params: StopParams,
        vocabulary: Vocabulary,
        output_ids: Sequence[int] = (),
        *,
        eos_token_ids: Container[int] | None = None,
        wants_text: bool = False,
        kept_ids: frozenset[int] = frozenset(),
    ) -> None:
        """Tokens are decoded only for stop strings, or if the caller `wants_text`: either needs a tokenizer.

        The special tokens among `kept_ids` are text all the same, for a caller that reads tool calls from it.
        """
        self._params = params
        eos_token_ids = vocabulary.eos_token_ids if eos_token_ids is None else eos_token_ids
        self._eos_ids = () if params.ignore_eos else eos_token_ids
        _, self._stop_ids, self._special_stops = _tables_of(params, vocabulary)
        self._strings = StopStrings(params.stop or (), include=params.include_stop_str_in_output)
        self._detokenizer: Detokenizer | None = None
        if vocabulary.tokenizer is not None and (wants_text or params.stop):
            skipped = vocabulary.special_token_ids if params.skip_special_tokens else frozenset()
            skipped = skipped - kept_ids if kept_ids else skipped
            self._detokenizer = Detokenizer(spellings(vocabulary), skipped, strips_space(params, vocabulary))
            self._strings.push("".join(map(self._detokenizer.push, output_ids)), armed=False)
            self._strings.flush()
        self.length = len(output_ids)
        self.has_stopped = bool(output_ids) and output_ids[-1] in self._eos_ids
        self.stop_reason: str | int | None = None  # the stop string or stop token; None for EOS

    def __copy__(self) -> Self:
        """One that can read on without changing this one."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), _strings=copy.copy(self._strings), _detokenizer=copy.copy(self._detokenizer))
        return other

    def push(self, token_id: int) -> str:
        """Take the next token, and return the text that is now final."""
        self.length += 1
        piece = self._detokenizer.push(token_id) if self._detokenizer else ""
        armed = self.length > self._params.min_tokens
        if token_id in self._eos_ids or token_id in self._stop_ids:
            self.has_stopped, self.stop_reason = True, None if token_id in self._eos_ids else token_id
            return self.flush() + (piece if self._params.include_stop_str_in_output else "")
        if armed and (stop := self._special_stops.get(token_id)):
            self.has_stopped, self.stop_reason = True, stop
            return self.flush() + (stop if self._params.include_stop_str_in_output else "")
        if not self._params.stop:
            return piece
        text, stop = self._strings.push(piece, armed=armed)
        if stop:
            self.has_stopped, self.stop_reason = True, stop
        return text

    def flush(self) -> str:
        """The text that was held back as the possible start of a stop string, for an output that ends otherwise."""
        return self._strings.flush()


def _tables_of(params: StopParams, vocabulary: Vocabulary) -> _Tables:
    known = _tables.get(id(params))
    if known and known.vocabulary() is vocabulary:
        return known
    stop_ids: set[int] = set()
    for part in slices(params.stop_token_ids or ()):
        stop_ids.update(part)
    tables = _Tables(weakref.ref(vocabulary), stop_ids, special_stops(params, vocabulary))
    if isinstance(params, SamplingParams) and (params.stop or stop_ids):  # a host's own parameters can change
        if not known:
            weakref.finalize(params, _tables.pop, id(params), None)
        _tables[id(params)] = tables
    return tables


def special_stops(params: StopParams, vocabulary: Vocabulary) -> dict[int, str]:
    """The skipped special tokens whose whole text is a stop string, each with that string."""
    if not params.stop or not params.skip_special_tokens or vocabulary.tokenizer is None:
        return {}
    stops = {stop.encode(errors="surrogatepass"): stop for stop in params.stop}
    spelled = spellings(vocabulary)
    return {token: stops[spelled[token]] for token in vocabulary.special_token_ids if spelled[token] in stops}
