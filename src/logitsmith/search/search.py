"""One request's search, as an engine drives it: run `jobs`, `answer` them, and go on until there are none."""

import random
from collections.abc import Sequence

from logitsmith.contracts import Vocabulary
from logitsmith.params import SamplingParams, limits
from logitsmith.params.sampling import sequence_count, with_valid
from logitsmith.params.search import Beam, BestOf, Mh, Smc
from logitsmith.search.beam import beam
from logitsmith.search.best_of import best_of
from logitsmith.search.mh import mh
from logitsmith.search.paths import Found, Job, Method, Path
from logitsmith.search.smc import smc
from logitsmith.text.stops import StopChecker

MOST_ENDINGS = 128  # that a beam's step makes room for; a request may list any number of stop tokens


def proposal(params: SamplingParams) -> SamplingParams:
    """The parameters that the request's tokens are drawn with: a temperature of 1 / alpha, unless it sets one."""
    if not isinstance(params.search, Smc | Mh) or "temperature" in params.model_fields_set:
        return params
    return with_valid(params, temperature=1 / params.search.alpha)


def longest_output(params: SamplingParams, room: int) -> int:
    """The request's `max_tokens`, within the `room` that the context leaves and the limit on a search's tokens."""
    if params.search:
        room = min(room, limits.MAX_SEARCH_TOKENS // sequence_count(params))
    return room if params.max_tokens is None else min(params.max_tokens, room)


class Search:
    """`max_tokens` counts the `output_ids` too, and must leave room. `seed` is for a request that has none."""

    def __init__(
        self, params: SamplingParams, vocabulary: Vocabulary, output_ids: Sequence[int], max_tokens: int, seed: int
    ) -> None:
        self._params, self._vocabulary, self._output_ids = params, vocabulary, output_ids
        self.found: list[Found] = []  # the request's choices, once no job is left
        own_seed = seed if params.seed in (None, -1) else params.seed
        # As text, since `Random` would drop an integer's sign.
        self._method = self._start(max_tokens - len(output_ids), random.Random(str(own_seed)))
        self.jobs: list[Job] = next(self._method)

    def answer(self, paths: list[Path]) -> None:
        """Take one path for each of `jobs`, in order."""
        try:
            self.jobs = self._method.send(paths)
            while not self.jobs:  # resampling has kept only particles that have ended
                self.jobs = self._method.send([])
        except StopIteration as end:
            self.jobs, self.found = [], end.value

    def _start(self, length: int, rng: random.Random) -> Method:
        params = self._params
        match params.search:
            case BestOf() as settings:
                return best_of(settings, params.n, length, rng)
            case Smc() as settings:
                return smc(settings, params.n, length, rng)
            case Mh() as settings:
                return mh(settings, params.n, length, rng)
            case Beam() as settings:
                endings = min(len(self._vocabulary.eos_token_ids) + len(params.stop_token_ids), MOST_ENDINGS)
                stops = StopChecker(params, self._vocabulary, self._output_ids)
                return beam(settings, params.n, length, stops, endings)
        raise ValueError("the request has no search")
