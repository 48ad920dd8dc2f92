"""Runs on a CUDA device all that cannot run without one, within 8 minutes and with no network, and writes a report.

With TRITON_INTERPRET=1 it rehearses on the CPU. The exit status is 0 if every part passed, 1 if any did not, and 2 if
the run could not start.
"""

import os
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import parser_with
from benchmarks.gpu import report
from benchmarks.gpu.parts import MACHINE, TESTS, TIMINGS
from benchmarks.gpu.runner import NEEDS_CUDA, PASSED, ROOT, TOO_SLOW, Result, run

REHEARSAL = os.environ.get("TRITON_INTERPRET") == "1"
_SPARE_SECONDS = 10  # to kill what is left, and write the report


def environment() -> dict[str, str]:
    """The checkout need not be installed."""
    paths = [str(ROOT / "src"), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    own = {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": str(int(REHEARSAL))}
    # Other people's plug-ins and options could change what pytest runs, or when it stops.
    own |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    return {**os.environ, **own, **({"CUDA_VISIBLE_DEVICES": ""} if REHEARSAL else {})}


def run_parts(deadline: float, jobs: int) -> Iterator[Result]:
    """The tests share the device. The timings then have it to themselves, and time that is kept for them."""
    tests = [each for each in TESTS if each.rehearsed or not REHEARSAL]
    yield from (Result(each.name, NEEDS_CUDA if each.needs_cuda else TOO_SLOW) for each in TESTS if each not in tests)
    kept = min(TIMINGS.budget, (deadline - time.monotonic()) / 3)
    parts = [each.part(rehearsal=REHEARSAL) for each in tests]
    yield from run(parts, deadline - kept, jobs, environment() | {"OMP_NUM_THREADS": "1"})
    yield from run([TIMINGS], deadline, 1, environment())


def main() -> int:
    start = time.monotonic()
    parser = parser_with(__doc__, report="gpu-report.md", seconds=480, jobs=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    path, deadline = Path(options.report), start + options.seconds - _SPARE_SECONDS
    if options.jobs < 1:
        parser.error(f"--jobs must be at least 1, got {options.jobs}")
    if options.seconds <= _SPARE_SECONDS:
        parser.error(f"--seconds must be above {_SPARE_SECONDS}, got {options.seconds}")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        parser.error(f"--report: cannot write to {path}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # the parts are killed on the way out, as on Ctrl-C

    [machine] = run([MACHINE], deadline, 1, environment())
    if machine.verdict != PASSED:
        parser.exit(2, f"The run could not start ({machine.verdict}).\n{machine.output.strip()}\n")
    [described] = machine.of_kind("passed")
    results = {name: Result(name, "not finished") for name in [*(each.name for each in TESTS), TIMINGS.name]}
    try:
        for result in run_parts(deadline, options.jobs):
            results[result.name] = result
            print(f"{time.monotonic() - start:4.0f} s  {result.name}: {result.verdict}", file=sys.stderr)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
    text = report.render(described["facts"], list(results.values()), time.monotonic() - start, rehearsal=REHEARSAL)
    print(text)
    path.write_text(text, encoding="utf-8")
    return 0 if report.all_passed(list(results.values())) else 1


if __name__ == "__main__":
    sys.exit(main())
