"""What a sequence's processors have made of its tokens: their records, and where one of them stopped it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from logitsmith.contracts.records import RecordStore


class Observation(NamedTuple):
    """The answers of a sequence's processors to one drawn token."""

    position: int
    token: int
    records: dict[str, float | int | str]  # packed, by the name of each processor that kept one
    stop: tuple[str, str] | None  # the name of the first processor that asked to stop, and its reason


@dataclass(slots=True)
class Observations:
    """A token is observed when it is drawn, and the answers count once that same token is committed."""

    records: dict[str, RecordStore]  # by processor name
    stop: tuple[int, str] | None = None  # the position of the first token that ended the sequence, and the reason
    # The last step's draw, and after it those that followed a draft which it matched.
    drawn: list[Observation] = field(default_factory=list)

    def commit(self, position: int, token: int) -> None:
        index = position - self.drawn[0].position if self.drawn else -1
        if not 0 <= index < len(self.drawn):
            return
        observation = self.drawn[index]
        if observation.token != token:
            del self.drawn[index:]  # the later ones assumed this token too
            return
        for name, record in observation.records.items():
            if name in self.records:  # a snapshot may come from a sampler with other processors
                self.records[name].put(position, record)
        if observation.stop and not self.stop:
            self.stop = position, observation.stop[1]

    def cut(self, length: int) -> None:
        """Keep what belongs to the first `length` tokens."""
        for store in self.records.values():
            store.cut(length)
        if self.stop and self.stop[0] >= length:
            self.stop = None

    def copy(self, length: int) -> Self:
        """A copy for an output of this length, without the draws that it has already committed."""
        records = {name: store.copy() for name, store in self.records.items()}
        return type(self)(records, self.stop, [each for each in self.drawn if each.position >= length])

    def resume(self, saved: "Observations", output: Sequence[int]) -> None:
        """Go on from `saved`. A host may have dropped some tokens since, or taken those that were drawn."""
        self.load(saved)
        self.cut(len(output))
        for position in [each.position for each in self.drawn if each.position < len(output)]:
            self.commit(position, output[position])

    def load(self, saved: "Observations") -> None:
        """Become a copy of `saved`. The stores stay the same objects, since the processors' histories hold them."""
        for name in self.records.keys() & saved.records.keys():
            own, other = self.records[name], saved.records[name].copy()
            own.kinds, own.numbers, own.texts = other.kinds, other.numbers, other.texts
        self.stop, self.drawn = saved.stop, saved.drawn[:]
