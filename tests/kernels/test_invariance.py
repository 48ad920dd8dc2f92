"""Same logits and seed, same token: exactly, with no excuse for near-ties."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings

from tests.kernels.harness import effort
from tests.kernels.strategies import cases

EVERYTHING = cases(further=True, edited=True) | cases()


def tokens(target, logits, requests):
    return target.step(logits, requests).token_ids.tolist()


def asking(requests, **fields):
    return [replace(request, params=request.params.replace(**fields)) for request in requests]


@settings(max_examples=effort(50, 4))
@given(case=EVERYTHING)
def test_logprobs_and_statistics_do_not_change_the_token(target, case):
    plain = tokens(target, case.logits, asking(case.requests, logprobs=None, stats=False))
    for mode in ("raw", "temperature", "processed"):
        observing = asking(case.requests, logprobs=7, logprobs_mode=mode, stats=mode != "processed")
        assert tokens(target, case.logits, observing) == plain


@settings(max_examples=effort(50, 4))
@given(case=EVERYTHING)
def test_row_neighbours_and_layout_do_not_change_the_token(target, case):
    together = tokens(target, case.logits, case.requests)
    assert tokens(target, case.logits.flip(0).float(), case.requests[::-1]) == together[::-1]
    alone = [tokens(target, row[None], [request])[0] for row, request in zip(case.logits, case.requests, strict=True)]
    assert alone == together


@settings(max_examples=effort(20, 1))
@given(case=EVERYTHING)
def test_thread_count_does_not_change_the_token(target, case):
    if target.backend == "triton" or target.device != "cpu":
        pytest.skip("no CPU threads take part")
    logits, requests, threads = case.logits.repeat(8, 1), case.requests * 8, torch.get_num_threads()
    results = []
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            results.append(tokens(target, logits, requests))
    finally:
        torch.set_num_threads(threads)
    assert results[0] == results[1]
