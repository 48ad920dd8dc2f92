"""What a step feeds to the model of one sequence, and which of its logits are wanted."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from logitsmith.engine.generation import Generation


@dataclass(slots=True, eq=False)
class Chunk:
    """The sequence's positions from `start` up to `end`, and then its drafts."""

    generation: Generation
    start: int
    end: int
    twins: Sequence[Generation] = ()  # sequences with the same tokens, which take their logits from this chunk too
    drafts: list[int] = field(default_factory=list)

    @property
    def token_ids(self) -> list[int]:
        return self.generation.token_ids[self.start : self.end] + self.drafts

    def __len__(self) -> int:
        return self.end - self.start + len(self.drafts)

    @property
    def is_prefill(self) -> bool:
        return self.end - self.start > 1

    @property
    def is_sampled(self) -> bool:
        return self.end == len(self.generation.token_ids) and not self.generation.finish_reason

    @property
    def sampled(self) -> range:
        """Which of `token_ids` have logits to sample from: the sequence's newest, and the drafts."""
        newest = self.end - self.start - 1
        return range(newest, newest + 1 + len(self.drafts)) if self.is_sampled else range(0)

    @property
    def scored(self) -> range:
        """Which of `token_ids` have logits that `prompt_logprobs` needs."""
        unscored = self.generation.unscored  # after a preemption, the start of the prompt is scored already
        return range(max(unscored.start - self.start, 0), min(unscored.stop, self.end) - self.start)
