"""With `strip_prefix_space`, rules that match text look past the space that starts a SentencePiece text."""

import pytest
import torch

from logitsmith import InvalidRequest, Sampler, SamplingParams
from logitsmith.testing import check_processor
from tests.processors.toy import Toy, sentence_piece
from tests.tokenizer_kinds import tokenizer_of

EOS = 2


@pytest.fixture(scope="module")
def sampler():
    return Sampler(32_000, eos_token_ids=EOS, tokenizer=tokenizer_of("sentencepiece"))


def allowed(sampler, pieces=(), **fields):
    """The bytes of the tokens that may follow these pieces."""
    vocabulary = sampler.vocabulary
    sampler.remove(0)
    output = vocabulary.tokenizer.piece_to_id(list(pieces)) if pieces else []
    sampler.add(0, SamplingParams(**{"strip_prefix_space": True} | fields), output_ids=output)
    tokens = sampler.probabilities(torch.zeros(1, vocabulary.size), [0])[0].nonzero().flatten().tolist()
    return {vocabulary.token_bytes[token] for token in tokens}


@pytest.mark.parametrize("choices", [["tea is hot"], [" tea"], ["tea", " the", "  a", "é"]])
@pytest.mark.parametrize("pieces", [[], ["▁"]])
def test_a_grammars_first_tokens_against_brute_force(sampler, choices, pieces):
    def fits(data):
        shown = data if pieces else data.removeprefix(b" ")
        return any(choice.encode().startswith(shown) for choice in choices)

    assert allowed(sampler, pieces, structured_outputs={"choice": choices}) == set(
        filter(fits, sampler.vocabulary.token_bytes)
    )


def test_a_grammar_goes_on_from_the_first_tokens_text(sampler):
    language = {"structured_outputs": {"choice": ["tea is"]}}
    assert allowed(sampler, ["▁tea"], **language) == {b" ", b" i", b" is"}
    assert allowed(sampler, ["▁tea", "▁is"], **language) == {b"</s>"}
    assert allowed(sampler, strip_prefix_space=False, **language) == {b"t", b"te"}
    assert not allowed(sampler, ["▁is"], **language)
    token = sampler.vocabulary.tokenizer.piece_to_id("▁is")
    assert sampler.step(torch.zeros(1, 32_000), [0]).errors[0].endswith(f"does not allow token {token}")


def test_twins_neither_hide_a_dead_end_nor_are_lost_with_a_process(sampler):
    with pytest.raises(InvalidRequest, match="no text fits it"):
        allowed(sampler, structured_outputs={"grammar": 'start: /[a-z]/ "ab" loop\nloop: loop "y"'})
    assert allowed(sampler, ["▁tea"], structured_outputs={"choice": ["tea is"]}) == {b" ", b" i", b" is"}
    sampler._sequences[0].sparse[0].processor.parser.runner.shrink()
    sampler.commit([0], [sampler.vocabulary.tokenizer.piece_to_id("▁is")])
    assert sampler.step(torch.zeros(1, 32_000), [0]).token_ids.tolist() == [EOS]


def test_a_stop_token_with_a_space_still_waits_for_the_grammars_end(sampler):
    stops = sampler.vocabulary.tokenizer.piece_to_id(["▁tea", "▁"])
    assert b" tea" not in allowed(sampler, structured_outputs={"choice": ["tea"]}, stop_token_ids=stops)


def test_thinking_may_open_after_the_space(sampler):
    fields = {"structured_outputs": {"choice": ["a"]}, "structured_outputs_after_thinking": True}
    assert allowed(sampler, **fields) == {b" ", b"<", b" <", b"a", b" a"}
    assert allowed(sampler, ["▁<"], **fields) == allowed(sampler, ["▁", "<"], **fields) == {b"think"}
    with pytest.raises(InvalidRequest, match="breaks off"):
        allowed(sampler, ["▁<", "a"], **fields)


def test_a_banned_phrase_does_not_start_with_the_space(sampler):
    everything, phrases = set(sampler.vocabulary.token_bytes), [" te", "hot", " a b"]
    banned = {data for data in everything if b" te" in data[1:] or b"hot" in data}
    assert everything - allowed(sampler, banned_phrases=phrases) == banned
    assert b" b" in allowed(sampler, ["▁a"], banned_phrases=phrases)
    assert b" b" not in allowed(sampler, ["▁a", "▁a"], banned_phrases=phrases)
    assert b" tea" not in allowed(sampler, ["▁"], banned_phrases=phrases)
    assert b" tea" in allowed(sampler, ["<s>"], banned_phrases=phrases)


@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"regex": "(bad| bad|a)+"}, "structured_outputs_after_thinking": True},
        {"structured_outputs": {"regex": "(bad| bad|a)+"}},
        {"banned_phrases": [" bad"]},
    ],
)
def test_rewinds_and_drafts_across_the_first_token(fields):
    toy, params = Toy(sentence_piece()), SamplingParams(strip_prefix_space=True, **fields)
    options = {"tokenizer": toy.tokenizer, "eos_token_ids": toy.eos, "favour": toy.ids(" ", " bad"), "schedules": 4}
    assert check_processor(params=params, **options).changed


def test_a_byte_level_tokenizer_has_no_prefix_space():
    toy = Toy()
    toy.start(structured_outputs={"choice": ["bad"]}, strip_prefix_space=True)
    assert toy.allows_only("b", "ba", "bad")
