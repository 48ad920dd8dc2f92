"""One request of a schedule, and what a step gave it."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch

from logitsmith.params import SamplingParams


class Draw(NamedTuple):
    """All that decides one position, besides the tokens before it."""

    source: Hashable  # the key of the fake model's logits
    seed: int


Path = tuple[Draw, ...]  # one for each position so far: enough to repeat a request with no rewind and no fork


@dataclass
class FakeRequest:
    lineage: str  # the names of the requests that it was forked from, and then its own
    asks: bool
    params: SamplingParams
    prompt: list[int]
    source: Hashable  # changed by a rewind or a fork, so that the request goes on to say something new
    seeds: dict[int, int]  # by the position from which each holds
    output: list[int] = field(default_factory=list)
    path: Path = ()
    saved: bytes | None = None  # the pickled snapshot from which it will resume
    label: str | None = None  # its name in the side output
    ended: bool = False

    @property
    def name(self) -> str:
        return self.lineage[-1]

    def seed_at(self, position: int) -> int:
        return self.seeds[max(start for start in self.seeds if start <= position)]

    def reseed(self, seed: int) -> None:
        position = len(self.output)
        self.seeds = {start: earlier for start, earlier in self.seeds.items() if start < position} | {position: seed}

    def rewind(self, count: int) -> None:
        if count:
            del self.output[-count:]
            self.path, self.source = self.path[:-count], (self.source, "rewound")

    def fork(self, name: str) -> Self:
        return replace(self, lineage=self.lineage + name, source=(self.source, name), output=self.output[:])

    def rows(self, drafts: list[int]) -> list["Row"]:
        """Its rows in the next step."""
        rows, path = [], self.path
        for depth in range(len(drafts) + 1):
            path = (*path, Draw(self.source, self.seed_at(len(path))))
            rows.append(Row(self, path, [*self.output, *drafts[:depth]]))
        return rows


class Row(NamedTuple):
    request: FakeRequest
    path: Path  # up to and including the token to be drawn
    output: list[int]  # before that token


@dataclass(slots=True)
class Seen:
    """What one row of one step got. A field is None if this kind of step does not give it."""

    row: Row
    line: int  # of the story
    raw: torch.Tensor
    logits: torch.Tensor | None  # after the processors and the temperature, and before most truncation
    error: str | None
    likeliest: int | None = None  # before the argmax-invariant processors, if one is under test
    probabilities: torch.Tensor | None = None
    token: int | None = None
    stop: str | None = None
    notes: Mapping[str, Any] | None = None
    records: Mapping[str, Any] | None = None

    @property
    def request(self) -> FakeRequest:
        return self.row.request

    @property
    def place(self) -> tuple[str, Path]:
        """Equal for rows that must get the same, in any run."""
        return self.request.lineage[0], self.row.path
