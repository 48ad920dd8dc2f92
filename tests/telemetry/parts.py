"""Logged requests, logits that differ at every position, and what their records must be."""

import threading

import numpy as np
import torch

from logitsmith import SamplingParams

VOCAB = 50


def logged(req_id, **fields):
    return SamplingParams(extra_args={"req_id": req_id, "normalization_constants": True, "entropy": True}, **fields)


def row(position):
    return 3 * torch.randn(1, VOCAB, generator=torch.Generator().manual_seed(position))


def advance(sampler, request_ids, positions):
    """Returns the first request's tokens."""
    return [sampler.step(row(at).expand(len(request_ids), -1), request_ids).token_ids[0].item() for at in positions]


def assert_stats(trace, logits, temperature=1.0, atol=1e-4):
    """Against float64, where `logits` is [tokens, vocab] or the positions of `row`."""
    logits = (logits if torch.is_tensor(logits) else torch.cat([row(at) for at in logits])).double()
    entropy = torch.distributions.Categorical(logits=logits).entropy()
    expected = torch.stack([entropy, logits.logsumexp(1), (logits / (temperature or 1)).logsumexp(1)])
    np.testing.assert_allclose([trace.entropy, trace.log_z, trace.log_z_temperature], expected, atol=atol, rtol=0)


class Gate:
    """A sink that blocks until it is opened."""

    def __init__(self):
        self.opened, self.entered, self.batches, self.closed = threading.Event(), threading.Event(), [], False

    def write(self, updates):
        self.entered.set()
        assert self.opened.wait(60)
        self.batches.append(updates)

    def close(self):
        self.closed = True
