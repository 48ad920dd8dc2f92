"""Schedules of churn: what an engine may do to its requests, drawn at random and shrunk."""

import random
import string
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

_MOST_AT_ONCE = 5


class Action(Enum):
    JOIN = auto()  # for the first time, or after a preemption
    LEAVE = auto()
    PREEMPT = auto()  # the request will resume from its tokens, if those are all that it needs
    SAVE = auto()  # a preemption, after which it will resume from a pickled snapshot
    FORK = auto()  # the second request is restored from a snapshot of the first
    MOVE = auto()  # every request goes to another sampler
    SWAP = auto()
    REWIND = auto()
    STEP = auto()
    DRAFT = auto()  # a step with drafts, of which those that match the draws are committed
    DISCARD = auto()  # a step whose samples are thrown away
    EXPORT = auto()  # a step that ends before the draw
    IDLE = auto()  # a step with no rows


STEPS = (Action.STEP, Action.DRAFT, Action.DISCARD, Action.EXPORT)


class Event(NamedTuple):
    """One that does not apply when its turn comes is skipped, so any part of a schedule is a schedule."""

    action: Action
    names: str = ""  # one letter for each request; none means the whole batch
    tokens: int = 0  # to rewind
    seed: int | None = None  # a new one, for a rewind or a fork


def random_schedule(rng: random.Random, steps: int) -> list[Event]:
    unused, running, preempted = list(string.ascii_uppercase), list[str](), list[str]()
    events: list[Event] = []

    def depart(action: Action, count: int) -> None:
        for name in rng.sample(running, min(count, len(running))):
            running.remove(name)
            events.append(Event(action, name))
            preempted.extend("" if action is Action.LEAVE else name)

    def arrive(waiting: list[str], count: int) -> None:
        for _ in range(min(count, len(waiting), _MOST_AT_ONCE - len(running))):
            running.append(waiting.pop(0))
            events.append(Event(Action.JOIN, running[-1]))
            for action in (Action.DISCARD, Action.STEP):  # a chunk of its prefill, and the last chunk, run alone
                events.extend([Event(action, running[-1])] if rng.random() < 0.12 else [])

    def maybe_seed() -> int | None:
        return rng.randrange(1000) if rng.random() < 0.5 else None

    for step in range(steps):
        depart(Action.LEAVE, rng.choices([0, 1, 2, 3], [20, 4, 1, 1])[0])
        depart(rng.choice([Action.PREEMPT, Action.SAVE]), rng.random() < 0.16)
        if unused and 0 < len(running) < _MOST_AT_ONCE and rng.random() < 0.12:
            events.append(Event(Action.FORK, rng.choice(running) + unused[0], seed=maybe_seed()))
            running.append(unused.pop(0))
        arrive(preempted, rng.random() < 0.5)
        arrive(unused, 3 if step == 0 or not running else rng.choices([0, 1, 2], [10, 2, 1])[0])
        while len(running) > 1 and rng.random() < 0.25:
            events.append(Event(Action.SWAP, "".join(rng.sample(running, 2))))
        if running and rng.random() < 0.25:
            events.append(Event(Action.REWIND, rng.choice(running), rng.choice([0, 1, 1, 2, 3, 6]), maybe_seed()))
        if rng.random() < 0.04:
            events.append(Event(Action.MOVE))
        events.append(Event(rng.choices(STEPS, [15, 2, 1, 1])[0]))
    return events


def without_neighbours(played: list[Event], lineage: str) -> list[Event]:
    """What happened to the last request of `lineage`, and to each of the others until the next was forked from it.

    A step of other requests becomes an idle one, since it takes this request out of a batch processor's rows.
    """
    events = []
    for event in played:
        own = lineage[0]
        if event.action in STEPS:
            events.append(Event(event.action, own) if own in event.names else Event(Action.IDLE))
        elif event.names in ("", own):
            events.append(event)
        elif event.action is Action.FORK and event.names == lineage[:2]:
            events += [event, Event(Action.LEAVE, own)]
            lineage = lineage[1:]
    return events


def shrink(events: list[Event], fails: Callable[[list[Event]], bool]) -> list[Event]:
    """Drop the end, whole requests, and then ever shorter runs of events, for as long as the schedule still fails."""
    events = next(filter(fails, (events[:length] for length in (8, 16, 32) if length < len(events))), events)
    while True:
        before = len(events)
        for name in sorted({name for event in events for name in event.names}, reverse=True):
            without = [event for event in events if name not in event.names]
            events = without if fails(without) else events
        for size in (8, 4, 2, 1):
            for start in reversed(range(0, len(events), size)):
                without = events[:start] + events[start + size :]
                events = without if fails(without) else events
        if len(events) == before:
            return _simplified(events, fails)


def _simplified(events: list[Event], fails: Callable[[list[Event]], bool]) -> list[Event]:
    """Keep drafts, snapshots and new seeds only where the fault needs them."""
    for index in reversed(range(len(events))):
        tries = ([*events[:index], *plainer, *events[index + 1 :]] for plainer in _plainer(events[index]))
        events = next(filter(fails, tries), events)
    return events


def _plainer(event: Event) -> list[list[Event]]:
    if event.action is Action.DRAFT:
        step, discard, export = (Event(each, event.names) for each in (Action.STEP, Action.DISCARD, Action.EXPORT))
        return [[step], [discard, step], [export, step]]
    if event.action is Action.SAVE:
        return [[Event(Action.PREEMPT, event.names)]]
    return [] if event.seed is None else [[event._replace(seed=None)]]
