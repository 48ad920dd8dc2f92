"""Most tests here need kernels that run: on a GPU, or in the process that test_without_a_gpu.py starts."""

import importlib.util
from pathlib import Path

import pytest
import torch

from tests.kernels.harness import INTERPRETED

if importlib.util.find_spec("triton") is None:
    collect_ignore_glob = ["test_*.py"]
elif INTERPRETED:
    collect_ignore = ["test_cuda.py", "test_without_a_gpu.py"]
elif torch.cuda.is_available():
    collect_ignore = ["test_memory.py"]
else:
    collect_ignore = [path for path in Path(__file__).parent.glob("test_*.py") if path.stem != "test_without_a_gpu"]


@pytest.fixture
def gpu(target):
    if target.backend != "triton":
        pytest.skip("for the Triton kernels only")
    return target
