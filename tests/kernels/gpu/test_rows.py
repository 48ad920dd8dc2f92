"""Rows at the edges of the kernels' own tiling and arithmetic."""

import numpy as np
import pytest
import torch

from logitsmith import SamplingParams
from logitsmith.kernels.gpu.records import BLOCK, CHUNK
from tests.kernels.harness import Request, check_step
from tests.kernels.strategies import LAYOUTS, laid_out, make_row

CHUNK_TOKENS = CHUNK.value * BLOCK.value


def test_survivors_on_both_sides_of_chunk_boundaries(gpu):
    """The second of three chunks holds none in the first row, and the last chunk is one token."""
    size = 2 * CHUNK_TOKENS + 1
    logits = torch.full((2, size), -torch.inf)
    logits[0, [CHUNK_TOKENS - 1, size - 1]] = torch.tensor([-9.0, 1.0])
    logits[1, [CHUNK_TOKENS - 1, CHUNK_TOKENS, size - 1]] = torch.tensor([1.0, 2.0, 2.0])
    fields = [{"top_k": 2}, {"temperature": 0}]
    requests = [Request(SamplingParams(seed=0, logprobs=3, **own)) for own in fields]
    step = gpu.step(logits, requests)
    check_step(step, logits, requests)
    assert step.token_ids.tolist() == [size - 1, CHUNK_TOKENS]


@pytest.mark.parametrize("strides", [(2**30 + 16, 1), (1, 2**30 + 16)], ids=["rows", "tokens"])
def test_offsets_past_int32(gpu, strides):
    """Only the pages that hold these nine logits are touched."""
    logits = torch.empty_strided((3, 3), strides, dtype=torch.float16, device=gpu.device)
    logits.copy_(torch.tensor([[1, 2, 3], [6, 5, 4], [7, 8, 9]]))
    step = gpu.step(logits, [Request(SamplingParams(temperature=0, stats=True))] * 3)
    assert step.logits.tolist() == [3, 6, 9]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_logits_are_read_where_they_lie(gpu, layout):
    generator = np.random.default_rng(0)
    rows = torch.stack([make_row(shape, 1000, generator, torch.bfloat16) for shape in ("peaked", "tied")])
    params = SamplingParams(seed=0, top_p=0.9, repetition_penalty=1.2, logprobs=3, stats=True)
    logits, requests = laid_out(rows.to(gpu.device), layout), [Request(params, list(range(0, 1000, 7)))] * 2
    check_step(gpu.step(logits, requests), logits, requests)


def test_more_entries_than_a_program_takes_at_once(gpu):
    logits = gpu.tensor([np.zeros(3000)])
    params = SamplingParams(temperature=0, presence_penalty=2, repetition_penalty=1.1, logit_bias={2500: 1, 2900: 0.5})
    sampler = gpu.sampler(3000, [Request(params, list(range(2600)))])
    assert [sampler.step(logits, [0]).token_ids.item() for _ in range(4)] == [2500, 2900, 0, 1]
