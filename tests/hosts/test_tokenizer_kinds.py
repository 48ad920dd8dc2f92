"""Hosts read a tokenizer that is not a fast one, or refuse it by name."""

import pytest
import torch
import transformers

from logitsmith import SamplingParams
from logitsmith.hosts.transformers import LogitsAdapter, decode
from tests import tokenizer_kinds as kinds
from tests.hosts.fake_vllm import install

ROUTES = [(route, runner) for route in ("Processors", "Worker") for runner in ("V1", "V2")]


@pytest.mark.parametrize(("route", "runner"), ROUTES)
def test_dry_keeps_its_breakers_in_vllm_with_a_slow_tokenizer(start_vllm, monkeypatch, route, runner):
    monkeypatch.setattr(install, "_tokenizer", transformers.ByT5Tokenizer)
    colon, letter = 3 + ord(":"), 3 + ord("a")
    common = {"temperature": 0, "max_tokens": 6, "extra_args": {"logitsmith": {"dry_multiplier": 1000}}}
    fields = [common | {"logit_bias": {token: 100}} for token in (colon, letter)]
    colons, letters = start_vllm(route, runner).tokens([[50], [50]], *fields)
    assert colons == [colon] * 6 and letters != [letter] * 6


@pytest.mark.parametrize(("route", "runner"), ROUTES)
def test_vllm_refuses_only_what_needs_a_tokenizer_that_cannot_be_read(start_vllm, monkeypatch, route, runner):
    monkeypatch.setattr(install, "_tokenizer", kinds.unreadable)
    engine, common = start_vllm(route, runner), {"logit_bias": {50: 100}, "max_tokens": 3, "stop": ["never"]}
    with pytest.raises(ValueError, match="cannot read the tokenizer LossyPieces"):
        engine.tokens([[50]], {"extra_args": {"logitsmith": {"dry_multiplier": 1}}})
    assert engine.tokens([[50]], common | {"extra_args": {"logitsmith": {"top_n_sigma": 1}}}) == [[50] * 3]


@pytest.mark.parametrize("kind", ["tiktoken", "tiktoken with lossy pieces", "byt5"])
def test_a_grammar_spells_an_emoji_in_transformers(tiny, kind):
    tokenizer, prompt = kinds.tokenizer_of(kind), torch.tensor([[50]])
    params, expected = SamplingParams(structured_outputs={"choice": ["🦜"]}), list("🦜".encode())
    adapter = LogitsAdapter(params, prompt, tokenizer=tokenizer, eos_token_ids=256)
    for options in (
        {"logits_processor": [adapter]},
        {"custom_generate": decode, "sampling_params": params, "tokenizer": tokenizer},
    ):
        tokens = tiny.generate(prompt, max_new_tokens=4, **options)[0, 1:].tolist()
        assert [token - (3 if kind == "byt5" else 0) for token in tokens] == expected
