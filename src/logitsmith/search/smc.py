"""Sequential Monte Carlo for p(output)^alpha, over the outputs that q can give."""

import random

import numpy as np
from numpy.typing import NDArray

from logitsmith.params.search import Smc
from logitsmith.search.paths import Found, Method, Path, Sample, log_weight, with_failures


def smc(settings: Smc, n: int, length: int, rng: random.Random) -> Method:
    count = settings.particles
    particles, log_weights, horizon = [Path()] * count, np.zeros(count), 0
    while True:
        start, horizon = horizon, min(horizon + settings.block, length)
        growing = [at for at, path in enumerate(particles) if not path.has_ended]
        grown = yield [Sample(particles[at], horizon, rng.getrandbits(63)) for at in growing]
        for at, path in zip(growing, grown, strict=True):
            particles[at] = path
            log_weights[at] += -np.inf if path.dead_end else log_weight(path.tokens[start:], settings.alpha)
        if log_weights.max() == -np.inf:
            return with_failures([], n, particles)
        weights = np.exp(log_weights - log_weights.max())
        weights /= weights.sum()
        if horizon == length or all(path.has_ended for path in particles):
            return [Found(path, path.log_p) for path in rng.choices(particles, weights.tolist(), k=n)]
        if 1 / np.square(weights).sum() < count / 2:
            particles = [particles[at] for at in _systematic_sample(weights, rng)]
            log_weights[:] = 0


def _systematic_sample(weights: NDArray[np.float64], rng: random.Random) -> list[int]:
    """As many indices as there are weights, at evenly spaced points of their running sum."""
    sums = weights.cumsum()
    points = (np.arange(1, len(weights) + 1) - rng.random()) / len(weights)  # above 0, so no weight of 0 is picked
    indices: list[int] = sums.searchsorted(points * sums[-1]).tolist()
    return indices
