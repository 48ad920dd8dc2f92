"""Beam search, by the rules of transformers' `generate` with `early_stopping=False`."""

import copy
import heapq
import operator
from typing import NamedTuple

from logitsmith.params.search import Beam
from logitsmith.search.paths import Expand, Found, Method, Path, with_failures
from logitsmith.text.stops import StopChecker


class _Scored(NamedTuple):
    score: float
    path: Path
    stops: StopChecker  # which has read the path


def beam(settings: Beam, n: int, length: int, stops: StopChecker, endings: int) -> Method:
    """`endings` is how many of a beam's next tokens may be expected to end it."""
    width, beams = settings.width, [_Scored(0.0, Path(), stops)]
    finished: list[_Scored] = []
    dead: list[Path] = []
    for size in range(1, length + 1):
        # One beam may have to supply all the next ones. As many again are for tokens that complete a stop string.
        paths = yield [Expand(each.path, 2 * width + endings) for each in beams]
        dead = dead or [path for path in paths if path.dead_end]
        options = [
            (each.score + token.log_p, path, token, each.stops)
            for each, path in zip(beams, paths, strict=True)
            for token in path.candidates
        ]
        options.sort(key=operator.itemgetter(0), reverse=True)
        beams, divisor = [], size**settings.length_penalty
        for rank, (total, parent, token, stops) in enumerate(options if size < length else options[:width]):
            stops = copy.copy(stops)
            stops.push(token.token_id)
            if not stops.has_stopped and size < length:
                beams.append(_Scored(total, Path((*parent.tokens, token), parent.state), stops))
            elif rank < width:
                path = Path((*parent.tokens, token), has_stopped=stops.has_stopped)
                finished.append(_Scored(total / divisor, path, stops))
            if len(beams) == width:
                break
        finished = heapq.nlargest(width, finished, operator.attrgetter("score"))
        if not beams or (len(finished) == width and beams[0].score / divisor <= finished[-1].score):
            break
    return with_failures([Found(each.path, each.score) for each in finished], n, dead)
