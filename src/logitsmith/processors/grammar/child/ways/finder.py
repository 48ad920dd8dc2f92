"""The ways to finish one grammar. Each is checked on a matcher before it is given out, so none is ever wrong."""

import math
import time
from collections.abc import Callable

from llguidance import LLMatcher

from logitsmith.processors.grammar.child.messages import LONGEST_WAY, Hints, Way, WayJob
from logitsmith.processors.grammar.child.ways.hints import SourceHints, escaped
from logitsmith.processors.grammar.child.ways.moves import Moves, after
from logitsmith.processors.grammar.child.ways.search import Route, Search, tokens_of
from logitsmith.processors.grammar.child.ways.speller import Speller

# Efforts, as `Search` counts them. One is about 30 microseconds.
_FIRST_EFFORT, _FIRST_SHORTENING_EFFORT = 6000, 600  # for the whole value, while the request is prepared
_EXAMPLE_EFFORT = 100
_MOST_EFFORT, _LEAST_EFFORT, _EFFORT_PER_TOKEN = 1500, 100, 16  # in a step, by the tokens that are left
_SHORTENING_EFFORT = 60
_CANDIDATE_EFFORT, _ALL_CANDIDATES_EFFORT = 24, 100
_MOST_CHARACTERS = 32
_JOINED_TOKENS = 2  # of a tail, which are spelled again with the text before them
_TAILS = 8  # one token of the model's seldom gets further along a way than this many of the way's own


class WayFinder:
    def __init__(self, hints: Hints, speller: Speller, eos_token: int) -> None:
        self._moves, self._speller, self._eos_token = Moves(hints, speller), speller, eos_token
        self._named = frozenset(hints.special_ids)
        self._deadline = math.inf  # of the job under way

    def first_way(self, start: LLMatcher) -> list[int] | None:
        """As short as it can be made, since a request whose limit is below it is refused."""
        search = self._search(_FIRST_EFFORT)
        route = search.route(start)
        search.effort = _FIRST_SHORTENING_EFFORT
        way = route and self._shortened(search, start, route, enough=0)
        return way if way is not None and len(way) <= LONGEST_WAY else None

    def example(self, start: LLMatcher) -> bytes:
        """The search writes a quote wherever one may come, but in an example a letter is of more use."""
        route = self._search(_EXAMPLE_EFFORT).route(start)
        text = self._speller.text(tokens_of(route.turns)) if route else b""
        tokens = self._speller.spell(unquoted := text.replace(b'"', b"a"), self._moves.endings)
        return unquoted if tokens and self._fitting(start, Route([], tokens), len(tokens)) else text

    def ways(self, matcher: LLMatcher, job: WayJob, seconds: float) -> dict[int, Way]:
        """The job's tokens after which a way fits, each with that way. Following the known way needs no time."""
        self._deadline = time.thread_time() + seconds
        known, left, tokens, is_drawn = job
        room = min(left - 1, LONGEST_WAY)
        if not is_drawn:
            return self._replacements(matcher, tokens, known, room)
        later = after(matcher, tokens)
        way = self._way_from(later, known, room) if later else None
        return {tokens[0]: way} if way else {}

    def _replacements(self, matcher: LLMatcher, tokens: list[int], known: list[int], room: int) -> dict[int, Way]:
        # The known way is out of date only after tokens that no step drew.
        own = self._fitting(matcher, Route([], known), room + 1) or self._way_from(matcher, known, room + 1)
        if own is None:
            return {}
        way, _ = own
        found = self._candidates(matcher, tokens, way, room)
        if way and (later := after(matcher, way[:1])) and (rest := self._fitting(later, Route([], way[1:]), room)):
            found.setdefault(way[0], rest)
        return found

    def _candidates(self, matcher: LLMatcher, tokens: list[int], known: list[int], room: int) -> dict[int, Way]:
        """Those that soon lead back to the known way. The likeliest come first, and so get the effort."""
        found, effort = {}, _ALL_CANDIDATES_EFFORT
        for token in tokens:
            if time.thread_time() > self._deadline:
                break
            search = self._search(allowed := min(effort, _CANDIDATE_EFFORT))
            later = after(matcher, [token])
            if later and (way := self._fitting(later, search.route(later, _tails(known)), room)):
                found[token] = way
            effort -= allowed - search.effort
        return found

    def _way_from(self, start: LLMatcher, known: list[int], room: int) -> Way | None:
        """Mending the known way is quick. Only if that is too long is a shorter one looked for."""
        search = self._search(min(_LEAST_EFFORT + _EFFORT_PER_TOKEN * room, _MOST_EFFORT))
        route = search.route(start, _tails(known))
        if route is None:
            return None
        if way := self._fitting(start, route, room):
            return way
        search.effort = _SHORTENING_EFFORT
        route = search.route(start) if route.tail else route
        shorter = route and self._shortened(search, start, route, enough=room)
        return None if shorter is None else self._fitting(start, Route([], shorter), room)

    def _shortened(self, search: Search, start: LLMatcher, route: Route, enough: int) -> list[int] | None:
        """The best that the search's effort finds, or the first that has no more than `enough` tokens."""
        turns, best = route.turns, self._spelled(route)
        while len(best) > enough:
            for detour in search.detours(start, turns):
                if len(way := self._spelled(Route(detour, []))) < len(best):
                    turns, best = detour, way
                    break
            else:
                break
        return best if self._fitting(start, Route([], best), len(best)) else None

    def _fitting(self, start: LLMatcher, route: Route | None, room: int) -> Way | None:
        if route is None or len(tokens := self._spelled(route)) > room:
            return None
        end = after(start, tokens)
        return (tokens, not tokens and start.is_stopped()) if end and end.is_accepting() else None

    def _spelled(self, route: Route) -> list[int]:
        if not route.turns:
            return route.tail
        start = tokens_of(route.turns) + route.tail[:_JOINED_TOKENS]
        return self._speller.respell(start, self._moves.endings, self._named) + route.tail[_JOINED_TOKENS:]

    def _search(self, effort: int) -> Search:
        return Search(self._moves, self._eos_token, effort, self._deadline)


def _tails(known: list[int]) -> list[list[int]]:
    """The shortest first."""
    return [known[start:] for start in reversed(range(min(len(known), _TAILS)))]


def hints_for(
    lark: str, endings: frozenset[int], speller: Speller, eos_token: int, start_of: Callable[[str], LLMatcher]
) -> Hints:
    """An example of a pattern is a way through a grammar of that pattern alone. `start_of` compiles one."""
    source = SourceHints(lark)
    named = {token for token in speller.special if token < eos_token and speller.tokens[token] in source.tags}
    special_ids = sorted(named | {token for token in source.token_ids if token < eos_token})
    plain = WayFinder(Hints(endings, [], [], []), speller, eos_token)
    starts = map(start_of, source.patterns)
    texts = [plain.example(start) for start in starts if not start.is_error()]
    examples = [*texts, *map(escaped, texts), *_encoded(source.literals)]
    characters = (each for text in examples for each in text.decode(errors="ignore") if not each.isascii())
    examples += _encoded(list(dict.fromkeys(characters))[:_MOST_CHARACTERS])  # the search tries only ASCII by itself
    return Hints(endings, special_ids, _encoded(source.words), list(dict.fromkeys(filter(None, examples))))


def _encoded(texts: list[str]) -> list[bytes]:
    return [text.encode(errors="replace") for text in texts]
