"""Most tests here need kernels that run: on a GPU, or in the process that test_without_a_gpu.py starts."""

import dataclasses
import importlib.util

import numpy as np
import pytest
import torch

from tests.kernels.harness import INTERPRETED

if importlib.util.find_spec("triton") is None:
    collect_ignore_glob = ["test_*.py"]
elif INTERPRETED:
    collect_ignore = ["test_without_a_gpu.py"]
elif torch.cuda.is_available():
    collect_ignore = ["test_memory.py"]
else:
    collect_ignore = ["test_launches.py", "test_memory.py", "test_opting_in.py", "test_rows.py", "test_steps.py"]


@pytest.fixture
def gpu(target):
    if target.backend != "triton":
        pytest.skip("for the Triton kernels only")
    return target


def _exp_as_on_a_gpu(builder, values):
    """There, float32 exp(x) is 2 to the rounded power x log2(e), which is less accurate than NumPy's."""
    narrow = values.data.dtype == np.float32
    return builder.unary_op(values, (lambda x: np.exp2(x * np.float32(np.log2(np.e)))) if narrow else np.exp)


if INTERPRETED:
    from triton.runtime.interpreter import interpreter_builder

    type(interpreter_builder).create_exp = _exp_as_on_a_gpu
    # Outside debug mode these checks are worked out and thrown away, which takes a third of the time.
    interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
