"""The kernels run only when asked for, and only once they have agreed with the portable back end."""

import functools
import warnings

import pytest
import torch

from logitsmith import Sampler, SamplingParams
from logitsmith.kernels.devices import make_backend
from logitsmith.kernels.gpu import check, launch
from logitsmith.kernels.portable import PortableBackend
from tests import manual
from tests.kernels.gpu.watching import Watch
from tests.kernels.harness import INTERPRETED, Request

REAL_CHECK = check.kernels_agree.__wrapped__  # the `target` fixture turns the check off
GREEDY = Request(SamplingParams(temperature=0, frequency_penalty=2))
LOGITS = [[0.4, 0.3, 0.2, 0.1]]


@pytest.fixture
def checked(gpu, monkeypatch):
    monkeypatch.setattr(check, "kernels_agree", functools.cache(REAL_CHECK))
    return gpu


def test_a_gpus_default_is_the_portable_back_end():
    assert type(make_backend(None, torch.device("cuda"))) is PortableBackend


def test_a_device_that_cannot_run_them_is_refused():
    with pytest.raises(ValueError, match="cannot run on meta: it needs a CUDA device"):
        Sampler(4, device="meta", backend="triton")


def test_the_manuals_example_passes_the_check_once_and_uses_the_kernels(checked):
    code = manual.blocks("docs/gpu.md")[0]
    names, size = {}, "300" if INTERPRETED else "128_256"
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        exec(code.replace('"cuda"', repr(checked.device)).replace("128_256", size), names)
    with Watch() as watch:
        step = names["sampler"].step(names["logits"], ["a", "b"])
    assert watch.names.count("draw") == 1 and not step.errors


def wrong_tokens(self, run=launch.Launch.run):
    outcome = run(self)
    outcome.tokens.add_(1)
    return outcome


def no_compiler(self):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(("fault", "cause"), [(wrong_tokens, "tokens"), (no_compiler, "C compiler")])
def test_faulty_kernels_give_one_warning_and_the_portable_back_ends_tokens(checked, monkeypatch, fault, cause):
    monkeypatch.setattr(launch.Launch, "run", fault)
    sampler = checked.sampler(4, [GREEDY])
    with pytest.warns(RuntimeWarning, match=f"(?s)the portable back end is used.*{cause}") as caught:
        steps = [sampler.step(checked.tensor(LOGITS), [0]) for _ in range(3)]
    assert [step.token_ids.item() for step in steps] == [0, 1, 2]
    assert [warning.category for warning in caught].count(RuntimeWarning) == 1


@pytest.mark.parametrize("first", [0, 1])
def test_a_dtype_that_fails_the_check_may_alternate_with_one_that_passes(gpu, monkeypatch, first):
    monkeypatch.setattr(check, "kernels_agree", lambda device, dtype, size: dtype == torch.float32)
    sampler, dtypes = gpu.sampler(4, [GREEDY] * 2), [torch.float32, torch.float16]
    sampler.step(gpu.tensor(LOGITS, dtypes[first]), [0])
    steps = [sampler.step(gpu.tensor(LOGITS, dtypes[index % 2]), [1]) for index in range(1, 5)]
    assert [step.token_ids.item() for step in steps] == [0, 1, 2, 3]
