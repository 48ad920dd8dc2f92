"""`python -m benchmarks.gpu`: its rehearsal, its deadline, and what it reports of a part that goes wrong."""

import importlib.metadata
import importlib.util
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks.gpu import parts, report, runner
from benchmarks.gpu.__main__ import environment
from benchmarks.gpu.runner import ROOT, Part

pytestmark = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="it needs Triton, and so Linux")

PLAN = "from benchmarks.gpu.events import emit; emit('planned', count=2); emit('passed', name='first'); "
SECOND = "emit('started', name='second'); "
FINISH = "emit('passed', name='second')"
HANG = "import time; time.sleep(600)"


def script(name, code, budget=60):
    return Part(name, ["-c", code], budget)


def run(*chosen, seconds=120, jobs=1):
    return list(runner.run(chosen, time.monotonic() + seconds, jobs, environment()))


def rendered(results):
    return report.render({}, results, 0, rehearsal=False)


def command(*arguments, **variables):
    line = [sys.executable, "-m", "benchmarks.gpu", *map(str, arguments)]
    return subprocess.run(line, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.builds
def test_the_rehearsal_passes_with_no_model_and_says_what_it_is(tmp_path):
    path, empty = tmp_path / "report.md", str(tmp_path / "nothing")
    done = command("--report", path, TRITON_INTERPRET="1", HF_HOME=empty, HF_HUB_CACHE=empty)
    assert done.returncode == 0, done.stdout + done.stderr
    text = path.read_text(encoding="utf-8")
    assert "rehearsal" in text.splitlines()[0] and "Nothing ran on a GPU" in text
    assert f"triton {importlib.metadata.version('triton')}" in text
    for each in parts.TESTS:
        verdict = runner.PASSED if each.rehearsed else runner.NEEDS_CUDA if each.needs_cuda else runner.TOO_SLOW
        assert f"| {each.name} | {verdict} |" in text
    assert re.findall(r"^\| (top-p|full) \| .* synthetic peaked \| [\d.,]+ \|", text, re.M) == ["top-p", "full"] * 2


def test_every_file_of_tests_for_a_gpu_is_in_some_part():
    named = {ROOT / path.partition("::")[0] for each in parts.TESTS for path in each.paths}
    left_out = {path.name for path in set(ROOT.glob("tests/kernels/gpu/test_*.py")) - named}
    assert left_out == {"test_memory.py", "test_without_a_gpu.py"} and all(map(Path.exists, named))


@pytest.mark.parametrize(
    ("code", "verdict", "shown"),
    [
        ("import os; os.kill(os.getpid(), 9)", runner.CRASHED, "Ended by signal 9"),
        ("raise MemoryError('out of memory')", runner.CRASHED, "MemoryError: out of memory"),
        ("pass", runner.CRASHED, "The last to start was second"),
        (FINISH + "; exit(3)", runner.CRASHED, "Exit status 3"),
        ("emit('failed', name='second', cause='a wrong token'); exit(1)", runner.FAILED, "a wrong token"),
    ],
)
def test_a_part_that_goes_wrong_is_reported_and_the_next_still_runs(code, verdict, shown):
    results = run(script("bad", PLAN + SECOND + code), script("good", PLAN + FINISH))
    assert [result.verdict for result in results] == [verdict, runner.PASSED]
    assert not report.all_passed(results) and report.all_passed(results[1:])
    assert "**Did not pass.** 1 of 2" in rendered(results) and shown in rendered(results)


def test_a_part_that_hangs_is_killed_with_its_children_and_keeps_what_it_had_done():
    child = f"import subprocess, sys; print(subprocess.Popen([sys.executable, '-c', {HANG!r}]).pid); "
    stuck, good = run(script("stuck", PLAN + SECOND + child + HANG, budget=3), script("good", PLAN + FINISH))
    assert (stuck.verdict, good.verdict) == (runner.CUT_SHORT, runner.PASSED)
    assert "| stuck | cut short | 1 of 2 |" in rendered([stuck])
    state = Path(f"/proc/{int(stuck.output)}/stat")
    assert not state.exists() or ") Z " in state.read_text()


def test_the_deadline_ends_the_parts_that_run_and_those_that_wait():
    results = run(*(script(name, HANG, budget=600) for name in "abc"), seconds=1, jobs=2)
    assert [result.verdict for result in results] == [runner.CUT_SHORT, runner.CUT_SHORT, runner.NO_TIME]
    assert not report.all_passed(results[2:])


@pytest.mark.parametrize(
    ("body", "shown"),
    [
        ("assert 1 + 1 == 3", "== 3"),
        ("pytest.skip('no device')", "no device"),
        ("warnings.warn('the Triton kernels failed their check on cuda:0', RuntimeWarning)", "their check on cuda:0"),
    ],
    ids=["failure", "skip", "fallback"],
)
def test_only_a_test_that_ran_on_the_kernels_counts_as_passed(tmp_path, body, shown):
    path = tmp_path / "test_some.py"
    path.write_text(f"import pytest, warnings\ndef test_triton_a(): {body}\ndef test_triton_b(): assert True\n")
    results = run(parts.Tests("some", [str(path)]).part(rehearsal=False))
    assert "| some | failed | 1 of 2 |" in rendered(results) and shown in rendered(results)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "sees no CUDA device. To rehearse on the CPU, set TRITON_INTERPRET=1"),
        (["--jobs", 0], "--jobs must be at least 1"),
        (["--seconds", 5], "--seconds must be above"),
        (["--report", "no/such/folder.md"], "cannot write to"),
    ],
)
def test_a_run_that_cannot_start_says_why_and_writes_nothing(tmp_path, arguments, cause):
    done = command("--report", tmp_path / "report.md", *arguments, TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 2 and cause in done.stderr and not list(tmp_path.iterdir())
