"""Requests with no seed of their own keep the one that they are given."""

from logitsmith import SamplingParams


def test_preemption_does_not_change_an_unseeded_requests_random_stream(make_llm):
    roomy, cramped = make_llm(seed=1), make_llm(seed=1, kv_cache_tokens=96)
    prompts, params = [[5] * 30, [6] * 30], SamplingParams(max_tokens=8, temperature=1e6, ignore_eos=True)
    for _ in range(2):
        assert cramped.generate(prompts, params) == roomy.generate(prompts, params)
    assert cramped._engine.counts().preemptions
