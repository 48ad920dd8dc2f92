"""Interleaved timing, so that a noisy machine slows every contender alike."""

import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

FLOOR = "floor"
Contender = Callable[[torch.Tensor], Any]


def side_by_side(
    contenders: Mapping[str, Contender], logits: torch.Tensor, *, rounds: int = 31, seconds_each: float = 2.0
) -> dict[str, float]:
    """The median seconds of each contender and of the floor, which is one read of the logits by `torch.amax`.

    Each call gets a fresh copy of the logits, made outside the timer. A slow contender drops out once it has had
    `seconds_each` and three rounds.
    """
    calls = {FLOOR: lambda values: torch.amax(values, -1), **contenders}
    times: dict[str, list[float]] = {name: [] for name in calls}
    for call in calls.values():
        _time(call, logits)
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(calls), len(calls)):
            if len(times[name]) < 3 or sum(times[name]) < seconds_each:
                times[name].append(_time(calls[name], logits))
    return {name: statistics.median(taken) for name, taken in times.items()}


@contextmanager
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _time(call: Contender, logits: torch.Tensor) -> float:
    fresh = logits.clone()
    _wait_for(logits.device)
    start = time.perf_counter()
    call(fresh)
    _wait_for(logits.device)
    return time.perf_counter() - start


def _wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
