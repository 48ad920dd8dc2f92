"""What a sequence's processors have made of its tokens: their records, and where one of them stopped it."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from logitsmith.contracts.history import common_length
from logitsmith.contracts.records import RecordStore


class Observation(NamedTuple):
    """The answers of a sequence's processors to one drawn token."""

    position: int
    token: int
    records: dict[str, float | int | str]  # packed, by the name of each processor that kept one
    stop: tuple[str, str] | None  # the name of the first processor that asked to stop, and its reason
    draft: int | None = None  # the draft that it followed, if it is not the step's first row


@dataclass(slots=True)
class Observations:
    """A token is observed when it is drawn, and the answers count once that same token is committed."""

    records: dict[str, RecordStore]  # by processor name
    stop: tuple[int, str] | None = None  # the position of the first token that ended the sequence, and the reason
    # The last step's draws: one, and one more after each draft.
    drawn: list[Observation] = field(default_factory=list)

    def commit(self, position: int, token: int) -> None:
        index = position - self.drawn[0].position if self.drawn else -1
        if not 0 <= index < len(self.drawn):
            return
        observation = self.drawn[index]
        if index + 1 < len(self.drawn) and self.drawn[index + 1].draft != token:
            del self.drawn[index + 1 :]
        if observation.token != token:
            return
        for name, record in observation.records.items():
            if name in self.records:  # a snapshot may come from a sampler with other processors
                self.records[name].put(position, record)
        if observation.stop and not self.stop:
            self.stop = position, observation.stop[1]

    def drawn_ids(self) -> list[int]:
        """The last step's tokens, up to the first that differs from its draft."""
        tokens: list[int] = []
        for observation in self.drawn:
            if tokens and observation.draft != tokens[-1]:
                break
            tokens.append(observation.token)
        return tokens

    def cut(self, length: int) -> None:
        """Keep what belongs to the first `length` tokens."""
        for store in self.records.values():
            store.cut(length)
        if self.stop and self.stop[0] >= length:
            self.stop = None

    def save(self, output: "array[int]") -> "SavedObservations":
        """A copy, without the draws that the output has already committed."""
        records = {name: store.copy() for name, store in self.records.items()}
        drawn = [each for each in self.drawn if each.position >= len(output)]
        return SavedObservations(Observations(records, self.stop, drawn), output[:])

    def resume(self, saved: "SavedObservations", output: "array[int]") -> None:
        """Go on from `saved`. A host may have changed the end of the output since, or taken the tokens drawn."""
        # The stores stay the same objects, since the processors' histories hold them.
        for name in self.records.keys() & saved.observations.records.keys():
            own, other = self.records[name], saved.observations.records[name].copy()
            own.kinds, own.numbers, own.texts = other.kinds, other.numbers, other.texts
        kept = common_length(saved.output, output)
        self.stop = saved.observations.stop
        self.drawn = saved.observations.drawn[:] if kept == len(saved.output) else []
        self.cut(kept)
        for position in range(kept, min(kept + len(self.drawn), len(output))):
            self.commit(position, output[position])


class SavedObservations(NamedTuple):
    observations: Observations
    output: "array[int]"  # the tokens that they belong to
