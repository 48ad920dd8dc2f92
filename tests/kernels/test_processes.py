"""The CPU kernel among threads, after fork, on older CPUs, and with or without a cache."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llvmlite.binding
import pytest
import torch

import logitsmith
from logitsmith import Sampler, SamplingParams

ROOT = Path(__file__).parents[2]
STEP = """
import torch
from logitsmith import Sampler, SamplingParams

def tokens():
    sampler = Sampler(50_000)
    for row in range(8):
        sampler.add(row, SamplingParams(seed=row, top_p=0.9, presence_penalty=1))
    return sampler.step(LOGITS, range(8)).token_ids.tolist()

torch.set_num_threads(2)
LOGITS = torch.randn(8, 50_000, generator=torch.Generator().manual_seed(0))
first = tokens()
"""


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def test_two_samplers_on_two_threads_equal_their_solo_runs():
    logits = torch.randn(8, 50_000, generator=torch.Generator().manual_seed(0))

    def run(seed):
        sampler = Sampler(50_000, seed=seed)
        for row in range(8):
            sampler.add(row, SamplingParams(top_p=0.5, repetition_penalty=1.2))
        return [sampler.step(logits, range(8)).token_ids.tolist() for _ in range(30)]

    alone = [run(0), run(1)]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, [0, 1])) == alone


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_a_forked_child_draws_the_same_tokens():
    child = "import os\nif not os.fork():\n    os._exit(tokens() != first)\nassert os.wait()[1] == 0"
    python("-c", STEP + child)


def test_a_later_process_compiles_nothing():
    sampler = Sampler(2)
    sampler.add(0)
    sampler.step(torch.zeros(1, 2), [0])
    assert "compiling" not in python("-c", STEP).stderr


@pytest.mark.builds
def test_an_install_with_nowhere_to_write_works_and_says_so(tmp_path):
    """Files stand where the cache folders would go, which stops even the superuser."""
    package = tmp_path / "logitsmith"
    shutil.copytree(Path(logitsmith.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    blocked = package / "kernels/cpu/__pycache__"
    blocked.touch()
    places = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked))
    done = python("-c", STEP + "print(min(first))", PYTHONPATH=str(tmp_path), **places)
    assert int(done.stdout) >= 0
    assert "NUMBA_CACHE_DIR" in done.stderr and done.stderr.count("compiling the CPU kernel") == 1


@pytest.mark.builds
@pytest.mark.parametrize(("name", "features"), [("generic", ""), ("haswell", "+avx2,+fma,+f16c,+bmi,+bmi2,+popcnt")])
def test_the_kernel_is_exact_on_older_cpus(name, features):
    if features and not llvmlite.binding.get_host_cpu_features().get("avx2"):
        pytest.skip("this CPU cannot run AVX2")
    files = [f"tests/kernels/test_{topic}.py" for topic in ("against_reference", "numbers", "wide_rows")]
    chosen = "not portable and not core_samplers and not masks_bias and not further_samplers"
    python("-m", "pytest", "-qx", *files, "-k", chosen, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features)
