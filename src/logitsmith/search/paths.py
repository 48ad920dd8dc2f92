"""What a method asks of an engine, and what it gets back. p is the model's distribution, and q the one drawn from."""

import math
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from logitsmith.contracts import TokenDetail


class Token(NamedTuple):
    token_id: int
    log_p: float  # of a beam's token, after the request's processors
    log_q: float = 0.0
    entropy: float = 0.0
    confidence: float = 0.0
    detail: TokenDetail | None = None  # what the request asked to know of it


@dataclass(frozen=True, slots=True)
class Path:
    """One output, whole or begun. Its tokens follow the request's own `output_ids`."""

    tokens: tuple[Token, ...] = ()
    # What the engine needs beside the tokens to go on. It may stem from a path that is longer or shorter than this one.
    state: Any = None
    has_stopped: bool = False  # by a stop rule or a processor
    stop_reason: str | None = None  # a processor's
    dead_end: str | None = None  # the cause, if no token may follow
    candidates: tuple[Token, ...] = ()  # in the answer to `Expand`

    @property
    def token_ids(self) -> list[int]:
        return [token.token_id for token in self.tokens]

    @property
    def details(self) -> list[TokenDetail]:
        return [token.detail or TokenDetail(token.token_id) for token in self.tokens]

    @property
    def log_p(self) -> float:
        return math.fsum(token.log_p for token in self.tokens)

    @property
    def has_ended(self) -> bool:
        return self.has_stopped or self.dead_end is not None


class Sample(NamedTuple):
    """Draw tokens from q, with a random stream of this seed, until the path ends or has `length` tokens."""

    path: Path
    length: int
    seed: int


class Expand(NamedTuple):
    """Give the path its `best` likeliest next tokens as `candidates`. A path that has none is at a dead end."""

    path: Path
    best: int


class Found(NamedTuple):
    """One choice. If its path has a `dead_end`, the search has failed to find it."""

    path: Path
    score: float | None = None


Job = Sample | Expand
# A method yields rounds of jobs, is sent one path for each job, and returns the request's choices.
Method = Generator[list[Job], list[Path], list[Found]]


def log_weight(tokens: Iterable[Token], alpha: float) -> float:
    """The log of p^alpha / q."""
    return math.fsum(alpha * token.log_p - token.log_q for token in tokens)


def with_failures(found: list[Found], n: int, dead: Iterable[Path]) -> list[Found]:
    """The first `n` choices, with a failure for each that is missing. `dead` are paths that met a dead end."""
    cause = f"the search found only {len(found)} of {n} outputs" if found else "the search found no output"
    if example := next(iter(dead), None):
        cause += f": {example.dead_end}"
    return found[:n] + [Found(Path(dead_end=cause))] * (n - len(found))
