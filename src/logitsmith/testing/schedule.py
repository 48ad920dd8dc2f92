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
    PREEMPT = auto()
    SWAP = auto()
    REWIND = auto()
    STEP = auto()
    DISCARD = auto()  # a step whose samples are thrown away


class Event(NamedTuple):
    """One that does not apply when its turn comes is skipped, so any part of a schedule is a schedule."""

    action: Action
    names: str = ""  # one letter for each request; none means the whole batch
    tokens: int = 0  # to rewind


def random_schedule(rng: random.Random, steps: int) -> list[Event]:
    unused, running, preempted = list(string.ascii_uppercase), list[str](), list[str]()
    events: list[Event] = []

    def depart(action: Action, count: int) -> None:
        for name in rng.sample(running, min(count, len(running))):
            running.remove(name)
            events.append(Event(action, name))
            preempted.extend(name if action is Action.PREEMPT else "")

    def arrive(waiting: list[str], count: int) -> None:
        for _ in range(min(count, len(waiting), _MOST_AT_ONCE - len(running))):
            running.append(waiting.pop(0))
            events.append(Event(Action.JOIN, running[-1]))
            for action in (Action.DISCARD, Action.STEP):  # a chunk of its prefill, and the last chunk, run alone
                events.extend([Event(action, running[-1])] if rng.random() < 0.12 else [])

    for step in range(steps):
        depart(Action.LEAVE, rng.choices([0, 1, 2, 3], [20, 4, 1, 1])[0])
        depart(Action.PREEMPT, rng.random() < 0.12)
        arrive(preempted, rng.random() < 0.5)
        arrive(unused, 3 if step == 0 or not running else rng.choices([0, 1, 2], [6, 2, 1])[0])
        while len(running) > 1 and rng.random() < 0.25:
            events.append(Event(Action.SWAP, "".join(rng.sample(running, 2))))
        if running and rng.random() < 0.2:
            events.append(Event(Action.REWIND, rng.choice(running), rng.choice([1, 1, 2, 3, 6])))
        events.append(Event(Action.DISCARD if rng.random() < 0.1 else Action.STEP))
    return events


def shrink(events: list[Event], fails: Callable[[list[Event]], bool]) -> list[Event]:
    """Drop whole requests, then ever shorter runs of events, for as long as the schedule still fails."""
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
            return events
