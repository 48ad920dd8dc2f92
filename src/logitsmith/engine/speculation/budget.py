"""How many drafts a step takes: as many as give the most tokens for the time."""

import heapq
from collections import Counter
from typing import NamedTuple

import torch

_MAX_STEP_DRAFTS = 128  # each takes a row of logits
_LEAST_GAIN = 1.03  # a step with any drafts at all takes more products in attention, and more launches of the sampler


class PassCost(NamedTuple):
    """The time of a pass of several tokens, in passes of one.

    It is stated and not timed, so that a seeded run has the same batches, and so the same logits, every time.
    """

    fixed: float
    per_token: float

    def of(self, tokens: int) -> float:
        return 1.0 if tokens == 1 else self.fixed + self.per_token * tokens


def pass_cost(device: torch.device, dtype: torch.dtype) -> PassCost:
    if device.type != "cpu":
        return PassCost(1.0, 0.005)
    return PassCost(1.2, 0.05) if dtype == torch.float32 else PassCost(0.75, 0.3)  # most CPUs emulate 16 bits


def draft_counts(chances: list[list[float]], tokens: int, cost: PassCost) -> list[int]:
    """How many of each sequence's drafts to add to a pass of `tokens`, given each draft's chance to be accepted."""
    drafts = ((chance, owner) for owner, own in enumerate(chances) for chance in own)
    likeliest = heapq.nlargest(_MAX_STEP_DRAFTS, drafts)  # a sequence's chances fall, so its drafts come in order
    taken, best_rate, expected = 0, _LEAST_GAIN * tokens / cost.of(tokens), float(tokens)
    for count, (chance, _) in enumerate(likeliest, start=1):
        expected += chance
        if (rate := expected / cost.of(tokens + count)) > best_rate:
            taken, best_rate = count, rate
    counts = Counter(owner for _, owner in likeliest[:taken])
    return [counts[owner] for owner in range(len(chances))]
