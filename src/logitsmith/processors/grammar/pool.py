"""The child processes of one vocabulary."""

import itertools
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from logitsmith.contracts import Vocabulary
from logitsmith.contracts.vocabulary import once_per_vocabulary, reader_of, required_tokenizer, spaced_tokens
from logitsmith.params.errors import Overloaded
from logitsmith.processors.grammar.process import Process
from logitsmith.processors.grammar.runner import Runner
from logitsmith.processors.per_vocabulary import PerVocabulary, per_vocabulary

MAX_SHARED_RUNNERS = 4
MAX_SPARE_PROCESSES = 2
MAX_LARGE_BYTES = 2**30  # of all the grammars that have a process of their own, cached or in use

_interpreter = Process()  # has imported llguidance, for every vocabulary
_validating = Process(_interpreter, ("load_validator", 0))  # has imported jsonschema too


class Pool(PerVocabulary):
    """Every process for a grammar is a copy of one that has read the vocabulary, and does nothing else."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        import torch

        required_tokenizer(vocabulary)
        _interpreter.launch_for_copies()  # it starts up while the tokens are read
        self._origin = Process(_interpreter, ("read_vocabulary", 0, *_guidance_tokens(vocabulary)))
        self._spares: deque[Process] = deque(maxlen=MAX_SPARE_PROCESSES)
        self._validators: deque[Process] = deque(maxlen=MAX_SPARE_PROCESSES)
        count = min(torch.get_num_threads(), MAX_SHARED_RUNNERS)
        self._runners: dict[int, Runner] = {}
        weakref.finalize(self, self._runners.clear)  # they refer to this table, and must not wait for a collection
        self._turns = itertools.cycle(range(count))
        self._large: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()

    def preload(self) -> None:
        """Start the processes that the first grammar would wait for."""
        spare = self.take_spare()
        spare.start()
        self.put_back(spare)

    def take_spare(self) -> Process:
        """A process that serves no sequence, in which to try a grammar."""
        try:
            return self._spares.pop()
        except IndexError:
            return self.new_process()

    def new_process(self) -> Process:
        return Process(self._origin)

    def put_back(self, process: Process) -> None:
        self._spares.append(process)

    def preload_validator(self) -> None:
        """Start the processes that the first check of a value would wait for."""
        with self.validator() as process:
            process.start()

    @contextmanager
    def validator(self) -> Iterator[Process]:
        """A process that checks values against schemas, for the caller alone."""
        try:
            process = self._validators.pop()
        except IndexError:
            process = Process(_validating)
        try:
            yield process
        finally:
            self._validators.append(process)

    def shared_runner(self) -> Runner:
        index = next(self._turns)
        new = Runner(self.new_process(), on_full=partial(self._runners.pop, index, None))
        return self._runners.setdefault(index, new)

    def count_large(self, grammar: object, size: int) -> None:
        """Count `size` bytes for as long as the grammar lives. The cache cannot free those that requests hold."""
        if size + sum(self._large.copy().values()) > MAX_LARGE_BYTES:
            raise Overloaded("other requests' grammars fill the memory for them; try again later")
        self._large[grammar] = size


pool_of = per_vocabulary(Pool)


def _guidance_tokens(vocabulary: Vocabulary) -> tuple[list[bytes], list[int], int]:
    """llguidance's tokens, its special ids, and its EOS, which is an extra id that is allowed where a grammar may end.

    It gets `token_bytes`, so a grammar sees the very text that is returned.
    """
    # After the EOS comes a twin of each spaced token, without the space, for the start of a chat reply.
    twins = (vocabulary.token_bytes[token][1:] for token in spaced_tokens(vocabulary).tolist())
    tokens, eos = [*vocabulary.token_bytes, b"<|grammar_end|>", *twins], vocabulary.size
    return tokens, sorted({*non_text_tokens(vocabulary), eos}), eos


@once_per_vocabulary
def non_text_tokens(vocabulary: Vocabulary) -> frozenset[int]:
    """As in llguidance's own reading, added tags such as <think> are not text, and a Lark grammar can name them."""
    tokens = vocabulary.token_bytes
    added = (token for token in reader_of(vocabulary).added_tokens() if token < vocabulary.size)
    tags = {token for token in added if tokens[token].startswith(b"<") and tokens[token].endswith(b">")}
    return vocabulary.special_token_ids | tags
