import pytest
import torch

from logitsmith import Sampler, SamplingParams


@pytest.mark.parametrize("backend", ["cpu", "portable"])
@pytest.mark.parametrize("fields", [{}, {"temperature": 1e6}, {"top_k": 50, "temperature_last": True}])
def test_top_p_0_keeps_the_likeliest_token(backend, fields):
    logits = torch.randn(4, 5003, generator=torch.Generator().manual_seed(0))
    logits[1], logits[2, [7, 4000]] = 0, 9  # a tie goes to the lower id
    sampler = Sampler(5003, backend=backend)
    for row in range(4):
        sampler.add(row, SamplingParams(top_p=0, **fields))
    assert torch.equal(
        sampler.probabilities(logits, range(4)), torch.nn.functional.one_hot(logits.argmax(1), 5003) * 1.0
    )
    assert torch.equal(sampler.step(logits, range(4)).token_ids, logits.argmax(1))
