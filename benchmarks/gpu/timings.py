"""Times a step beside the floor, a torch sort and the portable back end, and then the kernels alone."""

import contextlib
import os
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch

from benchmarks.gpu.events import emit
from logitsmith.bench import transformers_peer
from logitsmith.bench.rows import flat_rows, real_rows
from logitsmith.bench.timing import FLOOR, side_by_side
from logitsmith.bench.workloads import stepper, workloads
from logitsmith.params import SamplingParams
from tests.kernels.gpu.watching import Graph, Launched, Watch

REHEARSAL = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE, VOCAB_SIZE, BATCH = ("cpu", 1024, 1) if REHEARSAL else ("cuda", 128_256, 64)
ROUNDS = 1 if REHEARSAL else 101
REPEATS = 1 if REHEARSAL else 50  # steps in one graph, which makes the host's share of a replay negligible
KERNELS = ("patch", "survey", "draw", "describe")  # not `advance`: replays would fill a slot's room for new tokens
_READ = "the floor, in a graph"


class Cell(NamedTuple):
    workload: str
    batch: int = BATCH
    flat: bool = False


CELLS = [Cell("top-p"), Cell("full")]
if not REHEARSAL:
    CELLS += [Cell("greedy"), Cell("top-k"), Cell("full, stats"), Cell("top-p", batch=1), Cell("top-p", flat=True)]


@cache
def peaked_rows() -> tuple[str, torch.Tensor]:
    """The bench's real rows, if they or their model are on this machine."""
    if not REHEARSAL:
        with contextlib.suppress(OSError):
            return "real", real_rows(BATCH, VOCAB_SIZE)
    # These spreads give about the real rows' nuclei under top-p: a few tokens in most rows, and a hundred in some.
    generator = torch.Generator().manual_seed(0)
    spreads = torch.empty(BATCH, 1).uniform_(1.3, 3.0, generator=generator)
    return "synthetic peaked", torch.empty(BATCH, VOCAB_SIZE).exponential_(generator=generator) * spreads


def time_steps(params: SamplingParams, logits: torch.Tensor) -> dict[str, float]:
    requests = [params] * len(logits)
    ours = {name: stepper(requests, VOCAB_SIZE, device=DEVICE, backend=name) for name in ("triton", "portable")}
    peer = {"sort": transformers_peer.stepper(params, logits)} if transformers_peer.supports(params) else {}
    seconds = side_by_side(ours | peer, logits, rounds=ROUNDS, seconds_each=0.5)
    for step in ours.values():
        if errors := step(logits).errors:  # a row that has failed costs nothing
            raise RuntimeError(f"rows failed while they were timed: {errors}")
    return seconds


def time_kernels(params: SamplingParams, logits: torch.Tensor) -> dict[str, float]:
    """`draw` rewrites what `survey` leaves, so a kernel is timed by what it adds to a replay of those before it."""
    step = stepper([params] * len(logits), VOCAB_SIZE, device=DEVICE, backend="triton")
    step(logits)
    with Watch() as watch:
        step(logits)
    launches = {name: each for name, each in zip(watch.names, watch.launches, strict=True) if name in KERNELS}
    order = list(launches.values())
    works: dict[str, Callable[[], object]]
    works = {name: partial(_launch, order[:count]) for count, name in enumerate(launches, 1)}
    works[_READ] = partial(torch.amax, logits, -1)
    replays = {name: _replay(work) for name, work in works.items()}
    times = side_by_side(replays, logits, rounds=ROUNDS, seconds_each=0.3)
    seconds = {FLOOR: times[_READ] / REPEATS, "all": 0.0}
    for name in launches:
        seconds[name] = times[name] / REPEATS - seconds["all"]
        seconds["all"] += seconds[name]
    return seconds


def _launch(launches: list[Launched]) -> None:
    for launch in launches:
        launch.run()


def _replay(work: Callable[[], object]) -> Callable[[torch.Tensor], None]:
    def repeat() -> None:
        for _ in range(REPEATS):
            work()

    replay = repeat if REHEARSAL else Graph(repeat, DEVICE).replay
    return lambda _: replay()


def main() -> None:
    emit("planned", count=2 * len(CELLS))
    for cell in CELLS:
        kind, rows = ("flat", flat_rows(BATCH, VOCAB_SIZE)) if cell.flat else peaked_rows()
        logits, params = rows[: cell.batch].to(DEVICE, torch.bfloat16), workloads(VOCAB_SIZE)[cell.workload]
        label = [cell.workload, f"{cell.batch} x {VOCAB_SIZE:,}, {kind}"]
        for table, measure in (("steps", time_steps), ("kernels", time_kernels)):
            name = f"{table}: {', '.join(label)}"
            emit("started", name=name)
            emit("passed", name=name, table=table, label=label, seconds=measure(params, logits))


if __name__ == "__main__":
    if REHEARSAL:
        from tests.kernels import interpreter

        interpreter.adapt()
    main()
