"""Beam search, by the rules of transformers' `generate` with `early_stopping=False`."""

import heapq
import operator
from collections.abc import Callable
from typing import NamedTuple

from logitsmith.params.search import Beam
from logitsmith.search.paths import Expand, Found, Method, Path, with_failures


class _Scored(NamedTuple):
    score: float
    path: Path


def beam(settings: Beam, n: int, length: int, stops: Callable[[list[int]], bool], candidates: int) -> Method:
    """`stops` says whether an output ends with its last token. Each step looks at so many best `candidates`."""
    width, beams = settings.width, [_Scored(0.0, Path())]
    finished: list[_Scored] = []
    dead: list[Path] = []
    for size in range(1, length + 1):
        paths = yield [Expand(each.path, candidates) for each in beams]
        dead = dead or [path for path in paths if path.dead_end]
        options = [
            (each.score + token.log_p, path, token)
            for each, path in zip(beams, paths, strict=True)
            for token in path.candidates
        ]
        beams, divisor = [], size**settings.length_penalty
        for rank, (total, parent, token) in enumerate(heapq.nlargest(candidates, options, operator.itemgetter(0))):
            has_stopped = stops([*parent.token_ids, token.token_id])
            path = Path((*parent.tokens, token), parent.state, has_stopped)
            if not has_stopped and size < length:
                beams.append(_Scored(total, path))
            elif rank < width:
                finished.append(_Scored(total / divisor, path))
            if len(beams) == width:
                break
        finished = heapq.nlargest(width, finished, operator.attrgetter("score"))
        if not beams or (len(finished) == width and beams[0].score / divisor <= finished[-1].score):
            break
    return with_failures([Found(path, score) for score, path in finished], n, dead)
