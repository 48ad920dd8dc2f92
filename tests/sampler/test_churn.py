"""Whatever happens to the batch, each request gets what the reference gives it from its own tokens."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from logitsmith import SamplingParams
from logitsmith.kernels.state import State
from tests.kernels.harness import Request, Target, check_step
from tests.leaks import live_slots

SIZE = 300
KINDS = [
    {},
    {"temperature": 0, "presence_penalty": 2},
    {"top_p": 0.8, "repetition_penalty": 1.5, "frequency_penalty": 0.5, "logprobs": 2},
    {"top_k": 4, "frequency_penalty": 1, "penalty_last_n": 3, "stats": True},
    {"min_p": 0.1, "allowed_token_ids": [0, 5, 6, 200], "min_tokens": 3, "bad_words_ids": [[5, 6], [200, 200]]},
    {"logit_bias": {0: 100, 9: 20}, "min_tokens": 2},
    {"presence_penalty": 1, "processors": {"editor": {"biases": [(3, 4.0)], "banned": [7]}}},
]
ACTIONS = ["add", "add", "finish", "preempt", "rewind", "commit", "look", "draft", "step", "step", "step"]


class Batch:
    def __init__(self, backend, seed):
        self.sampler, self.random = Target(backend).sampler(SIZE), np.random.default_rng(seed)
        self.requests = {}

    def play(self, action):
        free = [name for name in range(8) if name not in self.requests]
        if action == "add" and free:
            params = SamplingParams(seed=self.random.integers(99), **KINDS[self.random.integers(len(KINDS))])
            self.join(free[0], Request(params, self.tokens(60)))
        elif action != "add" and self.requests:
            names = self.random.permutation(list(self.requests)).tolist()
            getattr(self, action)(names[: self.random.integers(len(names)) + 1])

    def tokens(self, most):
        return self.random.integers(12, size=self.random.integers(most)).tolist()

    def join(self, name, request):
        self.requests[name] = request
        self.sampler.add(name, request.params, prompt_ids=request.prompt_ids, output_ids=request.output_ids)

    def extended(self, name, tokens):
        return replace(self.requests[name], output_ids=self.requests[name].output_ids + tokens)

    def check(self, names, requests, **options):
        logits = torch.from_numpy(self.random.standard_normal((len(requests), SIZE))).float()
        logits[:, :12] += 4
        step = self.sampler.step(logits, names, **options)
        check_step(step, logits, requests)
        return step.token_ids.tolist()

    def finish(self, names):
        for name in names[:2]:
            self.sampler.remove(name)
            del self.requests[name]

    def preempt(self, names):
        for name in names:
            self.sampler.remove(name)
        for name in names:
            self.join(name, self.requests[name])

    def rewind(self, names):
        output = self.requests[names[0]].output_ids
        kept = self.random.integers(len(output) + 1)
        self.sampler.rewind(names[0], len(output) - kept)
        del output[kept:]

    def commit(self, names):
        runs = [self.tokens(5) for _ in names]
        self.sampler.commit(names, runs)
        self.requests |= {name: self.extended(name, run) for name, run in zip(names, runs, strict=True)}

    def look(self, names):
        self.check(names, [self.requests[name] for name in names], commit=False)

    def draft(self, names):
        drafts = {name: self.tokens(4) for name in names}
        rows = [self.extended(name, run[:depth]) for name, run in drafts.items() for depth in range(len(run) + 1)]
        self.check(names, rows, drafts=drafts)

    def step(self, names):
        for name, token in zip(names, self.check(names, [self.requests[name] for name in names]), strict=True):
            self.requests[name] = self.extended(name, [token])


@pytest.mark.parametrize("backend", ["cpu", "portable"])
@settings(max_examples=25)
@given(seed=st.integers(0, 2**32), actions=st.lists(st.sampled_from(ACTIONS), min_size=30, max_size=60))
def test_every_row_equals_the_reference(backend, seed, actions):
    batch = Batch(backend, seed)
    for action in actions:
        batch.play(action)
    assert live_slots(batch.sampler) == len(batch.requests)


def test_the_simulation_notices_a_rewind_that_leaves_the_penalties(monkeypatch):
    tally = State.tally

    def forgetful(self, slots, tokens, *, seen_delta=1, count_delta=1, **rest):
        tally(self, slots, tokens, seen_delta=max(seen_delta, 0), count_delta=max(count_delta, 0), **rest)

    monkeypatch.setattr(State, "tally", forgetful)
    batch = Batch("cpu", 0)
    with pytest.raises(AssertionError):
        for action in ["add"] * 8 + ["step", "rewind"] * 30:
            batch.play(action)


def test_a_request_biased_to_its_own_token_emits_nothing_else():
    sampler, random, live = Target("cpu").sampler(SIZE), np.random.default_rng(0), []
    for token in range(1, SIZE):
        sampler.add(token, SamplingParams(logit_bias={token: 100}, min_tokens=3))
        live = random.permutation([*live, token]).tolist()
        assert sampler.step(torch.zeros(len(live), SIZE), live).token_ids.tolist() == live
        while live and random.random() < 0.45:
            sampler.remove(live.pop())
