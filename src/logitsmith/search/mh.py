"""Metropolis-Hastings for p(output)^alpha: power sampling, arXiv 2510.14901."""

import math
import random
from collections.abc import Generator

from logitsmith.params.search import Mh
from logitsmith.search.paths import Found, Job, Method, Path, Sample, log_weight, with_failures

_Chain = Generator[Sample, Path, Path]


def mh(settings: Mh, n: int, length: int, rng: random.Random) -> Method:
    """Each choice has a chain of its own, and a round holds the next job of every chain that goes on."""
    chains = [_chain(settings, length, random.Random(rng.getrandbits(63))) for _ in range(n)]
    jobs: dict[_Chain, Job] = {chain: next(chain) for chain in chains}
    outputs: dict[_Chain, Path] = {}
    while jobs:
        paths = yield list(jobs.values())
        for chain, path in zip(list(jobs), paths, strict=True):
            try:
                jobs[chain] = chain.send(path)
            except StopIteration as end:
                outputs[chain] = end.value
                del jobs[chain]
    paths = [outputs[chain] for chain in chains]
    found = [Found(path, path.log_p) for path in paths if not path.dead_end]
    return with_failures(found, n, (path for path in paths if path.dead_end))


def _chain(settings: Mh, length: int, rng: random.Random) -> _Chain:
    path, horizon = Path(), 0
    while horizon < length:
        # Moves under a short horizon have weighed a finished output against unfinished ones. The target weighs it
        # against whole ones, so the last moves are always under the full length.
        horizon = length if path.has_stopped else min(horizon + settings.block, length)
        if not path.has_ended:
            path = yield Sample(path, horizon, rng.getrandbits(63))
        for _ in range(settings.moves if path.tokens else 0):
            cut = rng.randrange(len(path.tokens))
            proposed = yield Sample(Path(path.tokens[:cut], path.state), horizon, rng.getrandbits(63))
            if rng.random() < _acceptance(path, proposed, cut, settings.alpha):
                path = proposed
    return path


def _acceptance(old: Path, new: Path, cut: int, alpha: float) -> float:
    if new.dead_end or old.dead_end:  # the target gives a dead end no weight
        return 0.0 if new.dead_end else 1.0
    gain = log_weight(new.tokens[cut:], alpha) - log_weight(old.tokens[cut:], alpha)
    # The way back picks this cut among the new output's positions, and the way here among the old one's.
    return math.exp(min(gain + math.log(len(old.tokens) / len(new.tokens)), 0.0))
