"""The results in Markdown, ready for the manual."""

from collections.abc import Iterator, Sequence
from datetime import date

from benchmarks.common import markdown_table
from benchmarks.gpu.runner import CRASHED, CUT_SHORT, NEEDS_CUDA, PASSED, TOO_SLOW, Result

_REHEARSAL = """\
**This was a rehearsal, in Triton's interpreter on the CPU. Nothing ran on a GPU.** The parts that need CUDA did not
run, and the others ran a few of their tests at most. The times say nothing of any device."""
_STEPS = """\
Median microseconds from the call until the device is idle, on bfloat16 logits. The floor is `torch.amax`. The last
column is transformers' sampling, whose top-p is a torch sort; it does only part of `full`."""
_KERNELS = """\
Median microseconds of a step's launches but `advance`, replayed in a graph, as is the floor. The logits stay the same,
so they may come from the device's cache."""
_KERNEL_NAMES = ("patch", "survey", "draw", "describe")
_FAILURES_SHOWN, _CHARACTERS_SHOWN = 3, 3000


def all_passed(results: Sequence[Result]) -> bool:
    passed, wanted = _counts(results)
    return passed == wanted


def _counts(results: Sequence[Result]) -> tuple[int, int]:
    """The parts that passed, and those that were meant to run."""
    verdicts = [result.verdict for result in results if result.verdict not in (NEEDS_CUDA, TOO_SLOW)]
    return verdicts.count(PASSED), len(verdicts)


def render(facts: dict[str, str], results: Sequence[Result], seconds: float, *, rehearsal: bool) -> str:
    passed, wanted = _counts(results)
    verdict = "Passed" if all_passed(results) else "Did not pass"
    sections = [
        *(["# A rehearsal of the GPU run", _REHEARSAL] if rehearsal else ["# A run on a GPU"]),
        f"**{verdict}.** {passed} of {wanted} parts passed, in {seconds:.0f} seconds on {date.today()}.",
        "\n".join(f"- {name}: {value}" for name, value in facts.items()),
        markdown_table(["Part", "Result", "Checks passed", "Seconds"], map(_summary, results)),
        *_timings(results),
        *(section for result in results for section in _faults(result)),
    ]
    return "\n\n".join(sections) + "\n"


def _summary(result: Result) -> list[str]:
    counts = [f"{len(result.of_kind('passed'))} of {event['count']}" for event in result.of_kind("planned")]
    return [result.name, result.verdict, "".join(counts), f"{result.seconds:.0f}" if result.seconds else ""]


def _timings(results: Sequence[Result]) -> Iterator[str]:
    passed = [event for result in results for event in result.of_kind("passed")]
    if steps := [event for event in passed if event.get("table") == "steps"]:
        headings = ["Workload", "Rows", "Floor", "Triton", "x floor", "Portable", "torch sort"]
        rows = ([*each["label"], *_figures(each["seconds"], "triton", "portable", "sort")] for each in steps)
        yield from ("## `Sampler.step`", _STEPS, markdown_table(headings, rows))
    if kernels := [event for event in passed if event.get("table") == "kernels"]:
        headings = ["Workload", "Rows", "Floor", "All", "x floor", *(f"`{name}`" for name in _KERNEL_NAMES)]
        rows = ([*each["label"], *_figures(each["seconds"], "all", *_KERNEL_NAMES)] for each in kernels)
        yield from ("## The kernels alone", _KERNELS, markdown_table(headings, rows))


def _figures(seconds: dict[str, float], ours: str, *others: str) -> list[str]:
    cells = [f"{seconds[name] * 1e6:,.1f}" if name in seconds else "" for name in ("floor", ours, *others)]
    return [*cells[:2], f"{seconds[ours] / seconds['floor']:,.1f}", *cells[2:]]


def _faults(result: Result) -> Iterator[str]:
    failures, ended_early = result.of_kind("failed"), result.verdict in (CRASHED, CUT_SHORT)
    if failures or ended_early:
        yield f"## {result.name}: {result.verdict}"
    for failure in failures[:_FAILURES_SHOWN]:
        yield _block(failure["name"], failure["cause"])
    if rest := failures[_FAILURES_SHOWN:]:
        yield _block("These failed too:", "\n".join(failure["name"] for failure in rest))
    if ended_early:
        last = [event["name"] for event in result.of_kind("started")][-1:]
        yield _block(f"The last to start was {last[0]}" if last else "No check had started.", result.output)


def _block(heading: str, text: str) -> str:
    """A long text keeps both ends: a traceback's cause comes last, and that of a crash first."""
    if len(text := text.strip()) > _CHARACTERS_SHOWN:
        text = f"{text[: _CHARACTERS_SHOWN // 2]}\n[...]\n{text[-_CHARACTERS_SHOWN // 2 :]}"
    return f"````text\n{heading}\n\n{text}\n````"
