"""What is particular to the portable back end."""

import numpy as np
import pytest
import torch

from logitsmith import SamplingParams
from logitsmith.hosts.common.rows import to_device
from logitsmith.kernels.backend import Rows
from logitsmith.kernels.layout import Stage
from logitsmith.kernels.portable import PortableBackend, Trace
from logitsmith.kernels.portable.tensors import send
from tests.kernels.harness import Request, Target

EVERYTHING = SamplingParams(
    allowed_token_ids=range(40),
    logit_bias={1: 2},
    repetition_penalty=2,
    frequency_penalty=0.5,
    presence_penalty=0.25,
    min_tokens=5,
    temperature=2,
    top_n_sigma=4,
    min_p=0.01,
    top_k=30,
    top_p=0.95,
    typical_p=0.9,
    epsilon_cutoff=0.01,
    eta_cutoff=0.02,
    xtc_probability=1,
    xtc_threshold=0.05,
    logprobs=3,
    stats=True,
)
LOGITS = torch.randn(2, 50, generator=torch.Generator().manual_seed(0))


def state_of(*params):
    return Target("portable").sampler(50, [Request(own, [1], [2, 2]) for own in params])._state


def test_the_trace_names_each_stage_asked_for_and_ends_at_the_distribution_drawn_from():
    trace = Trace(LOGITS[1], state_of(SamplingParams(), EVERYTHING), 1)
    stages = {}
    for name in trace.advance(Stage.FINAL):
        stages[name] = trace.logits / trace.temperature
    assert " ".join(stages) == (
        "masks logit_bias repetition_penalty frequency_penalty presence_penalty min_tokens temperature "
        "top_n_sigma min_p top_k top_p typical_p epsilon_cutoff eta_cutoff xtc"
    )
    assert stages["frequency_penalty"][2] == pytest.approx(stages["repetition_penalty"][2] - 1)
    assert stages["temperature"][5] == LOGITS[1, 5] / 2
    final = Request(EVERYTHING, [1], [2, 2]).expect(LOGITS[1]).final
    np.testing.assert_allclose(trace.probabilities(), final.probabilities, rtol=1e-5)


def test_a_row_that_asks_for_nothing_goes_through_no_stage():
    assert not list(Trace(LOGITS[0], state_of(SamplingParams(), EVERYTHING), 0).advance(Stage.FINAL))


def test_sampling_never_reads_from_the_device():
    """A tensor on the meta device has no values, so any read of one raises."""
    state = state_of(EVERYTHING, SamplingParams(dynatemp_range=1))
    outcome = PortableBackend().sample(LOGITS.to("meta"), state, Rows(np.arange(2), top=3))
    assert outcome.tokens.is_meta and outcome.top_tokens.shape == (2, 3)


def test_only_cuda_is_sent_a_temporary_without_waiting(monkeypatch):
    """Elsewhere, as on MPS, the source could be freed while the copy still reads it."""
    asked, to = [], torch.Tensor.to
    monkeypatch.setattr(torch.Tensor, "to", lambda *args, **options: asked.append(options) or to(*args, **options))
    assert send(np.arange(3), torch.device("meta")).is_meta and to_device([1], torch.empty(0, device="meta")).is_meta
    assert [options.get("non_blocking", False) for options in asked] == [False, False]
