"""A tokenizer given as bytes serves every rule that works on text, just as a transformers one does."""

import pytest
import torch

from logitsmith import ByteTokenizer, InvalidRequest, Sampler, SamplingParams
from logitsmith.testing import check_processor

TOKENS = [b"<s>", b"a", b"b", b"\xc3", b"\xa9", b"", b""]


@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"regex": "caf[éè] (noir|au lait)"}},
        {"bad_words": ["the cat", " tea"], "dry_multiplier": 0.8},
        {"banned_phrases": ["tea", "<|im"], "banned_phrases_ignore_case": True},
        {"thinking_token_budget": 2, "thinking_start": "(", "thinking_end": [") so"]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_it_masks_what_the_real_tokenizer_masks(tokenizer, fields):
    real = Sampler(len(tokenizer) + 3, eos_token_ids=[2], tokenizer=tokenizer)
    as_bytes = ByteTokenizer(
        real.vocabulary.token_bytes,
        encode=lambda text: tokenizer.encode(text, add_special_tokens=False),
        special_token_ids=real.vocabulary.special_token_ids,
    )
    samplers = real, Sampler(real.vocabulary.size, eos_token_ids=[2], tokenizer=as_bytes)
    logits = torch.randn(1, real.vocabulary.size, generator=torch.Generator().manual_seed(0))
    for sampler in samplers:
        sampler.add(0, SamplingParams(seed=1, **fields), prompt_ids=tokenizer.encode("So ("))
    for _ in range(5):
        assert torch.equal(*(sampler.process(logits, [0]).logits for sampler in samplers))
        assert torch.equal(*(sampler.step(logits, [0]).token_ids for sampler in samplers))


def test_an_id_with_no_bytes_is_masked_unless_it_is_special_or_eos():
    for special, eos, masked in [([0], [], [5, 6, 7]), ([5], [6], [7])]:
        sampler = Sampler(8, eos_token_ids=eos, tokenizer=ByteTokenizer(TOKENS, special_token_ids=special))
        sampler.add(0)
        assert sampler.process(torch.zeros(1, 8), [0]).logits[0].isneginf().nonzero().flatten().tolist() == masked


def test_without_encode_a_grammar_works_and_what_needs_it_is_refused():
    sampler = Sampler(7, eos_token_ids=[6], tokenizer=ByteTokenizer(TOKENS, special_token_ids=[0]))
    sampler.add(0, SamplingParams(structured_outputs={"choice": ["bé"]}))
    tokens = [sampler.step(torch.zeros(1, 7), [0]).token_ids.item() for _ in range(4)]
    assert (tokens, sampler.vocabulary.decode(tokens)) == ([2, 3, 4, 6], "bé")
    with pytest.raises(InvalidRequest, match=r"bad_words: .*given no `encode`"):
        sampler.add(1, SamplingParams(bad_words=["a"]))


def test_the_conformance_kit_takes_it():
    params = SamplingParams(banned_phrases=["ab"])
    assert check_processor(params=params, tokenizer=ByteTokenizer(TOKENS), schedules=2).changed


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [
        (["a"], {}, "must hold bytes for each id, got str for 0"),
        ({b"a": 0}, {}, "must be a list in order of id"),
        ([], {}, "at least one token"),
        ([b"a"], {"special_token_ids": [1]}, r"must be in \[0, 1\), got 1"),
        ([b"a"], {"encode": "utf-8"}, "encode must be a function"),
    ],
)
def test_a_mistake_is_named(tokens, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ByteTokenizer(tokens, **options)
