"""The best of independent samples."""

import operator
import random
import statistics

from logitsmith.params.search import BestOf
from logitsmith.search.paths import Found, Method, Path, Sample, with_failures


def best_of(settings: BestOf, n: int, length: int, rng: random.Random) -> Method:
    paths = yield [Sample(Path(), length, rng.getrandbits(63)) for _ in range(settings.samples)]
    value_of = operator.attrgetter("log_p" if settings.score == "logprob" else settings.score)
    found = [Found(path, statistics.fmean(map(value_of, path.tokens))) for path in paths if not path.dead_end]
    found.sort(key=operator.attrgetter("score"), reverse=settings.score != "entropy")
    return with_failures(found, n, (path for path in paths if path.dead_end))
