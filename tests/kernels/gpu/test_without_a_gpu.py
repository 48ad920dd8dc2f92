"""The kernels pass their tests in Triton's interpreter, and compile for real GPUs. The two cannot share a process."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

pytestmark = pytest.mark.builds

BUILDS = [("80", "float32", "262208"), ("90", "bfloat16", "128256")]

# The statistical tests draw thousands of rows, which is too slow here. Each token is held to the reference instead.
SUITE = [
    "tests/kernels/gpu",
    "tests/kernels/test_against_reference.py",
    "tests/kernels/test_invariance.py",
    "tests/kernels/test_numbers.py",
    "tests/kernels/test_draw.py",
    "-k",
    "not fit_the_distribution and not coin and not thread_count",
]


def run(root, *arguments, **variables):
    command = [sys.executable, "-m", *arguments]
    result = subprocess.run(command, cwd=root, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-4000:]
    return result.stdout


@pytest.fixture(scope="module")
def compiled(pytestconfig):
    """The builds run in the background, beside the interpreter."""
    with ThreadPoolExecutor(1) as pool:
        yield {
            build: pool.submit(run, pytestconfig.rootpath, "tests.kernels.gpu.compile_for", *build) for build in BUILDS
        }


@pytest.mark.usefixtures("compiled")
def test_the_kernels_pass_their_tests_in_the_interpreter(pytestconfig):
    report = run(pytestconfig.rootpath, "pytest", "-q", "-p", "no:cacheprovider", *SUITE, TRITON_INTERPRET="1")
    assert "skipped" not in report.splitlines()[-1]


def test_records_and_late_stages_pass_their_tests_in_the_interpreter(pytestconfig):
    chosen = ["tests/records", "-k", "triton", "-W", "error:the Triton kernels failed their check"]
    report = run(pytestconfig.rootpath, "pytest", "-q", "-p", "no:cacheprovider", *chosen, TRITON_INTERPRET="1")
    assert "skipped" not in report.splitlines()[-1]


@pytest.mark.parametrize("build", BUILDS, ids="-".join)
def test_every_kernel_compiles_without_spilling(compiled, build):
    kernels = json.loads(compiled[build].result())
    assert list(kernels) == ["patch", "survey", "draw", "describe", "advance"]
    for name, needs in kernels.items():
        assert needs["target"] == f"sm_{build[0]}", name
        assert needs["spilled"] == 0, name
        assert needs["shared"] <= 48 * 1024, name  # what every CUDA device gives a block
        assert needs["scratch"] == 0, name  # Triton would allocate it at each launch, which a graph cannot
    assert kernels["survey"]["wide_loads"], "the pass over the batch must read 16 bytes at a time"
