"""How a step grows: with flat rows, T = 1, bfloat16, a mixed batch, more rows and history; and its state's memory.

python -m benchmarks.scaling
"""

import statistics
import tracemalloc

from logitsmith import Sampler, SamplingParams
from logitsmith.bench.cells import machine
from logitsmith.bench.rows import flat_rows, real_rows
from logitsmith.bench.timing import FLOOR, side_by_side
from logitsmith.bench.workloads import history, stepper, workloads

SIZE = 128_256
WORKLOADS = workloads(SIZE)


def flat() -> None:
    shares = (0.01, 0.1, 0.5, 0.9, 0.95, 0.999)
    steps = {str(p): stepper([SamplingParams(temperature=0.8, top_p=p)] * 64, SIZE) for p in shares}
    times = side_by_side(steps, flat_rows(64, SIZE))
    print("Flat rows, x floor:", ", ".join(f"top-p {p} {times[p] / times[FLOOR]:.1f}" for p in steps))


def unit_temperature() -> None:
    """Rows are flatter at T = 1, and the model's own 49,152 logits have no made-up tail."""
    for size in (SIZE, 49_152):
        requests = {name: each.replace(temperature=1) for name, each in workloads(size).items() if each.temperature}
        steps = {name: stepper([params] * 64, size) for name, params in requests.items()}
        times = side_by_side(steps, real_rows(64, size))
        print(f"T = 1 at 64 x {size:,}, x floor:", "; ".join(f"{key} {times[key] / times[FLOOR]:.2f}" for key in steps))


def bfloat16() -> None:
    """The two types take turns, a few rounds at a time."""
    steps = {name: stepper([params] * 64, SIZE) for name, params in WORKLOADS.items()}
    logits = real_rows(64, SIZE)
    turns = [[side_by_side(steps, rows, rounds=3) for rows in (logits.bfloat16(), logits)] for _ in range(11)]
    ratios = {name: statistics.median(half[name] / full[name] for half, full in turns) for name in steps}
    print("bfloat16 over float32:", "; ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items()))


def mixed() -> None:
    steps = {name: stepper([params] * 64, SIZE) for name, params in WORKLOADS.items()}
    times = side_by_side({**steps, "mixed": stepper([*WORKLOADS.values()] * 8, SIZE)}, real_rows(64, SIZE))
    print(f"A mixed batch over the sum of its rows: {times['mixed'] * len(steps) / sum(map(times.get, steps)):.2f}")


def rows() -> None:
    for count in (64, 256, 2560):
        step = stepper([WORKLOADS["full"]] * count, SIZE)
        times = side_by_side({"full": step}, real_rows(count, SIZE), rounds=11)
        each, ratio = times["full"] / count * 1e6, times["full"] / times[FLOOR]
        print(f"{count:,} rows, full: {each:.0f} microseconds a row, {ratio:.2f} x floor")


def histories() -> None:
    lengths = (1_000, 10_000, 100_000)
    print(
        "Distinct tokens:", ", ".join(f"{len(set(history(0, SIZE, length)[0])):,} in {length:,}" for length in lengths)
    )
    for name in ("top-p", "full"):
        steps = {f"{length:,}": stepper([WORKLOADS[name]] * 64, SIZE, prompt_length=length) for length in lengths}
        times = side_by_side(steps, real_rows(64, SIZE))
        print(f"History, {name}, x floor:", ", ".join(f"{key} tokens {times[key] / times[FLOOR]:.2f}" for key in steps))


def memory() -> None:
    for count in (1024, 2560):
        tracemalloc.start()
        sampler = Sampler(SIZE)
        for row in range(count):
            sampler.add(row, WORKLOADS["full"].replace(seed=row), prompt_ids=range(row, row + 1000))
        held, peak = (size / 1e6 for size in tracemalloc.get_traced_memory())
        tracemalloc.stop()
        print(f"State of {count:,} full requests of 1,000 distinct tokens: {held:.0f} MB, {peak:.0f} at the peak")


if __name__ == "__main__":
    print(machine())
    for part in (flat, unit_temperature, bfloat16, mixed, rows, histories, memory):
        part()
