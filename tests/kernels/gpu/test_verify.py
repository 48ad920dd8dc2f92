"""`verify` on every back end. The Triton one must keep its own copy of the slots right from depth to depth."""

import numpy as np
import pytest
import torch

from logitsmith import SamplingParams
from tests.kernels.harness import Request

SIZE = 60
PENALISED = {"repetition_penalty": 1.4, "frequency_penalty": 0.5, "ignore_eos": True}
KINDS = [
    {"temperature": 0},
    {"top_p": 0.9, "logprobs": 2, "logprobs_mode": "processed"},
    {"penalty_last_n": 2, "stats": True},
    {"typical_p": 0.8, "logprobs": 1},
    {"processors": {"editor": {"banned": [1, 2]}}},
    {"mirostat": 2},
]
REQUESTS = [Request(SamplingParams(seed=seed, **PENALISED, **kind), [1, 3]) for seed, kind in enumerate(KINDS)]
IDS = list(range(len(KINDS)))
FORMS = {
    "bfloat16 rows with gaps": lambda rows: torch.cat([rows, rows], 1).bfloat16()[:, :SIZE],
    "transposed": lambda rows: rows.T.contiguous().T,
}


def rows_by_position(target, positions):
    """The same few tokens are likely at every position, so that counts matter."""
    return target.tensor(np.random.default_rng(0).standard_normal((positions, SIZE)) + 4 * (np.arange(SIZE) < 6))


@pytest.mark.parametrize("form", FORMS)
def test_between_ordinary_steps_it_gives_their_tokens(target, form):
    rows, ordinary, sampler = rows_by_position(target, 5), *(target.sampler(SIZE, REQUESTS) for _ in range(2))
    steps = [ordinary.step(FORMS[form](rows[[at] * len(IDS)]), IDS) for at in range(5)]
    expected = [[step.detail(each) for step in steps] for each in IDS]
    drafts = {each: [detail.token_id for detail in expected[each][1:3]] for each in IDS}
    drafts[1][1] = drafts[4][0] = SIZE - 1
    ends = [4, 3, 4, 4, 2, 4]

    sampler.step(FORMS[form](rows[[0] * len(IDS)]), IDS)
    done = sampler.verify(FORMS[form](rows[[1, 2, 3] * len(IDS)]), IDS, drafts)
    assert done.details == [own[1:end] for own, end in zip(expected, ends, strict=True)]
    last = sampler.verify(FORMS[form](rows[ends]), IDS, {})
    assert last.details == [[own[end]] for own, end in zip(expected, ends, strict=True)]


@pytest.mark.parametrize("form", FORMS)
def test_with_draft_probs_it_agrees_with_the_cpu_kernel(target, form):
    logits, generator = FORMS[form](rows_by_position(target, 3 * len(IDS))), torch.Generator().manual_seed(0)
    probs = (torch.randn(2 * len(IDS), SIZE, generator=generator) + 5 * (torch.arange(SIZE) < 6)).softmax(1).bfloat16()
    drafts = dict(enumerate(probs.float().multinomial(1, generator=generator).view(-1, 2).tolist()))
    expected = type(target)("cpu").sampler(SIZE, REQUESTS).verify(logits.cpu().float(), IDS, drafts, probs.float())
    done = target.sampler(SIZE, REQUESTS).verify(logits, IDS, drafts, probs.to(target.device))
    assert done.token_ids == expected.token_ids and len(set(map(len, done.token_ids))) > 1
    for own, others in zip(done.details, expected.details, strict=True):
        for detail, other in zip(own, others, strict=True):
            values = [(each.logprob, each.rank, each.logit, each.entropy) for each in (detail, other)]
            assert values[0] == pytest.approx(values[1], abs=1e-4)
