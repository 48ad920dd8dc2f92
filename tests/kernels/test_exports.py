"""The CPU kernel's exported rows: their memory is used again, but never while anything looks at it."""

import pytest
import torch

from logitsmith import DenseProcessor, Sampler, SamplingParams


def sampler_of(rows, size, params=None, processors=()):
    sampler = Sampler(size, seed=0, processors=processors)
    for row in range(rows):
        sampler.add(row, params or SamplingParams())
    return sampler


@pytest.mark.parametrize(
    "view", [lambda t: t, lambda t: t[1], lambda t: t.numpy()[1:], lambda t: t.detach().t(), torch.from_dlpack]
)
def test_a_result_is_the_callers_for_as_long_as_any_view_of_it_lives(view):
    sampler, logits = sampler_of(2, 300), torch.randn(2, 300)
    kept = view(sampler.process(logits, range(2)).logits)
    for _ in range(4):
        sampler.process(logits + 1, range(2))
    assert (kept == view(logits)).all()


def test_memory_that_is_let_go_is_used_again():
    sampler, logits = sampler_of(2, 300), torch.randn(2, 300)
    address = sampler.process(logits, range(2)).logits.data_ptr()
    hoard = [torch.empty(2, 300).numpy().copy() for _ in range(50)]  # it would take the memory, had that been freed
    assert sampler.process(logits[:1], [0]).logits.data_ptr() == address
    assert address not in [array.ctypes.data for array in hoard]


class RaiseAll(DenseProcessor):
    name = "raise_all"

    @classmethod
    def apply(cls, logits, rows):
        logits.nan_to_num_(neginf=torch.nan).mul_(2)


@pytest.mark.parametrize("size", [2**17, 2**17 + 16, 2**17 + 1, 2**17 + 127])
def test_an_export_too_large_for_the_cache_is_whole(size):
    logits = torch.randn(40, size, generator=torch.Generator().manual_seed(0))
    logits[:, 128:1000], logits[::2, -1] = -torch.inf, -torch.inf
    assert torch.equal(sampler_of(40, size).process(logits, range(40)).logits, logits)
    doubling = sampler_of(40, size, SamplingParams(processors={"raise_all": {}}), [RaiseAll])
    assert torch.equal(doubling.process(logits, range(40)).logits, logits * 2)


def test_a_small_result_does_not_pin_a_large_buffer():
    sampler, logits = sampler_of(3, 300), torch.randn(3, 300)
    address = sampler.process(logits, range(3)).logits.data_ptr()
    assert sampler.process(logits[:1], [0]).logits.data_ptr() != address
