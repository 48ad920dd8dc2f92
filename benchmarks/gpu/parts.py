"""What the command runs: the project's own tests, chosen by their target, and then the timings."""

from typing import NamedTuple

from benchmarks.gpu.runner import ROOT, Part

# Falling back to the portable back end would pass any test, and would be timed as the kernels.
_NO_FALLBACK = ("-W", "error:the Triton kernels failed their check")
_PYTEST = ("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-p", "benchmarks.gpu.pytest_plugin")
_GPU = "tests/kernels/gpu/test_{}.py".format
_KERNELS = "tests/kernels/test_{}.py".format
_REFERENCE, _RECORDS = _KERNELS("against_reference"), "tests/records"
_ENGINE_ON_ANY_TARGET = f"{_GPU('engine')}::test_it_writes_what_it_writes_on_the_cpu"
_ELSEWHERE = ("opting_in", "launches", "cuda", "engine", "features", "rows", "memory", "without_a_gpu")
# Whatever has no part of its own, so that a new file of tests is never left out.
_OTHERS = sorted({str(path.relative_to(ROOT)) for path in ROOT.glob(_GPU("*"))} - {_GPU(name) for name in _ELSEWHERE})
_ALSO_PORTABLE = ("numbers", "draw", "hot_rows", "invariance", "peers")
_CPU_ONLY = "(thread_count or llama_cpp)"  # they would skip, which counts as a failure

MACHINE = Part("The machine", ("-m", "benchmarks.gpu.machine"), 60)
TIMINGS = Part("Timings", (*_NO_FALLBACK, "-m", "benchmarks.gpu.timings"), 120)


class Tests(NamedTuple):
    """`chosen` and `rehearsed` are expressions for pytest's -k."""

    name: str
    paths: list[str]
    rehearsed: str = ""  # the few, if any, that a rehearsal runs
    chosen: str = "triton"
    needs_cuda: bool = False

    def part(self, *, rehearsal: bool) -> Part:
        chosen = f"({self.chosen}) and not {_CPU_ONLY}" + (f" and ({self.rehearsed})" if rehearsal else "")
        return Part(self.name, (*_PYTEST, *_NO_FALLBACK, *self.paths, "-k", chosen), 300)


# Each dtype and shape of logits is a build of its own, so random cases are slow. They come last, for a machine that
# has too few cores to finish.
TESTS = [
    Tests("The check on first use", [_GPU("opting_in")], "manual"),
    Tests("Launches, waits and graph replay", [_GPU("launches")], "captured or read_nothing_back"),
    Tests("A busy stream, and a real capture", [_GPU("cuda")], needs_cuda=True),
    Tests("Runs of steps, with churn", _OTHERS, "commit_rewind"),
    Tests("The engine, on a tiny model", [_GPU("engine")], "bfloat16"),
    Tests("Records, settings and late stages", [_GPU("features"), _RECORDS], "company and adaptive_p"),
    Tests(
        "Reference: real vocabularies, state and bad rows",
        [_REFERENCE],
        "bad_row and bfloat16",
        "triton and not (core_samplers or masks_bias or further_samplers or together)",
    ),
    Tests("Reference: worked examples", [_KERNELS("numbers"), _KERNELS("peers")], "penalties"),
    Tests("Reference: the draw's fit and tail", [_KERNELS("draw")], "never_give"),
    Tests("Reference: layouts and tile edges", [_GPU("rows")], "padded"),
    Tests("The portable back end: reference", [_REFERENCE], chosen="portable-cuda", needs_cuda=True),
    Tests(
        "The portable back end: the rest",
        [*map(_KERNELS, _ALSO_PORTABLE), _RECORDS, _GPU("verify"), _ENGINE_ON_ANY_TARGET],
        chosen="portable-cuda",
        needs_cuda=True,
    ),
    Tests("Reference: random truncations", [_REFERENCE], chosen="triton and core_samplers"),
    Tests("Reference: random edits", [_REFERENCE], chosen="triton and masks_bias"),
    Tests("Reference: random mixed batches", [_REFERENCE], chosen="triton and (further_samplers or together)"),
    Tests("Same seed, same token", [_KERNELS("invariance")]),
]
