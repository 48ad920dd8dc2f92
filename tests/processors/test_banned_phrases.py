import codecs
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from logitsmith import InvalidRequest, Sampler, SamplingParams
from tests.processors.toy import Toy, byte_level, sentence_piece

TOYS = {"byte-level": Toy(byte_level()), "sentence-piece": Toy(sentence_piece())}
PHRASES = st.lists(st.text("abdsS ßéÉ日本😀\ufffd<>", min_size=1, max_size=4), min_size=1, max_size=4)


@pytest.fixture
def toy():
    return TOYS["byte-level"]


def holds_a_phrase(data, phrases, ignore_case):
    fold = str.casefold if ignore_case else str
    text = fold(codecs.getincrementaldecoder("utf-8")("replace").decode(data))
    return any(fold(phrase) in text for phrase in phrases)


@pytest.mark.parametrize("kind", TOYS)
@settings(max_examples=60)
@given(phrases=PHRASES, ignore_case=st.booleans(), skip=st.booleans(), seed=st.integers(0, 999))
def test_exactly_the_tokens_that_would_complete_a_phrase_are_masked(kind, phrases, ignore_case, skip, seed):
    toy, chance, written = TOYS[kind], random.Random(seed), b""
    hidden = toy.sampler.vocabulary.special_token_ids if skip else toy.eos
    shown = {token: b"" if token in hidden else toy.bytes[token] for token in toy.known}
    toy.start(banned_phrases=phrases, banned_phrases_ignore_case=ignore_case, skip_special_tokens=skip)
    wanted = b""
    for _ in range(12):
        expected = {token for token in shown if not holds_a_phrase(written + shown[token], phrases, ignore_case)}
        assert toy.allowed() == expected
        wanted = wanted or chance.choice([str, str.upper])(chance.choice(phrases)).encode()
        tempting = [token for token in sorted(expected) if wanted.startswith(shown[token][: len(wanted)])]
        token = chance.choice(tempting if tempting and chance.random() < 0.9 else sorted(expected))
        written, wanted = written + shown[token], wanted[len(shown[token]) :]
        toy.sampler.commit(["a"], [token])


@pytest.mark.parametrize(
    ("phrase", "output", "token"),
    [
        ("bad", [], " bad"),
        ("bad", ["b", "a"], "d"),
        ("bad", ["b"], "adb"),
        ("bad", ["b", "<pad>", "a", "<pad>"], "d"),
        ("aab", ["a", "a", "a"], "b"),
        ("badabadab", [], "abadabadabad"),
        ("é", [b"a\xc3"], b"\xa9a"),
        ("日本", [b"\xe6", "<pad>", b"\x97", b"\xa5\xe6\x9c"], b"\xac"),
        ("😀b", [b"\xf0\x9f"], b"\x98\x80b"),
        ("\ufffd", [b"\xc3"], "a"),
    ],
)
def test_a_bias_of_100_cannot_complete_a_phrase(toy, phrase, output, token):
    (token,) = toy.ids(token)
    toy.start(output, logit_bias={token: 100})
    assert toy.step().token_ids.item() == token
    toy.start(output, logit_bias={token: 100}, banned_phrases=[phrase])
    assert toy.step().token_ids.item() not in (token, -1)


@pytest.mark.parametrize(
    ("phrase", "output", "token"),
    [("bad", [], "BAD"), ("é", [b"\xc3"], b"\x89"), ("ASS", ["a"], "ß"), ("ß", ["S"], "s"), ("Σ", [b"\xcf"], b"\x82")],
)
def test_case_is_ignored_only_on_request(toy, phrase, output, token):
    toy.start(output, banned_phrases=[phrase])
    assert toy.allows(token)
    toy.start(output, banned_phrases=[phrase], banned_phrases_ignore_case=True)
    assert not toy.allows(token)


def test_the_prompt_is_not_part_of_the_text(toy):
    toy.start(prompt=["b", "a"], banned_phrases=["bad"])
    assert toy.allows("d")


def test_special_tokens_count_only_where_the_text_shows_them(toy):
    toy.start(banned_phrases=["pad", "eos"])
    assert toy.allows("<pad>", "<eos>")
    toy.start(banned_phrases=["pad", "eos"], skip_special_tokens=False)
    assert toy.allows("<eos>") and not toy.allows("<pad>")
    toy.start(banned_phrases=["eos"], skip_special_tokens=False, ignore_eos=True)
    assert not toy.allows("<eos>")


def test_rewinding_and_drafts_restore_a_half_written_character(toy):
    toy.start([b"\xe6"], banned_phrases=["日"])
    probabilities = toy.sampler.probabilities(torch.zeros(3, toy.size), ["a"], drafts={"a": [0x97, 0xA6]})
    assert (probabilities[:, 0xA5] > 0).tolist() == [True, False, True]
    toy.sampler.commit(["a"], [[0x97, 0xA6, ord("a")]])
    toy.sampler.rewind("a", 2)
    assert not toy.allows(0xA5)


def test_the_state_does_not_grow_with_the_output(toy):
    toy.start(["a"] * 3000, banned_phrases=["aaab"])
    (attached,) = toy.sampler._sequences["a"].sparse
    assert attached.processor._endings[-1].begun == "aaa"


def test_long_phrases_that_overlap_themselves_are_each_looked_up_once(toy):
    toy.start(["ss"] * 1000, banned_phrases=["ß" * 1000 + end for end in "ab"], banned_phrases_ignore_case=True)
    assert toy.allows("s", "d") and not toy.allows("a") and not toy.allows("bad")
    (attached,) = toy.sampler._sequences["a"].sparse
    assert attached.prepared._finishers.cache_info().misses == 2000


def test_a_thousand_phrases_on_a_real_vocabulary(tokenizer):
    words = [word for word in tokenizer.batch_decode([[t] for t in range(2000, 6000)]) if word.strip().isalpha()]
    phrases = [word.strip() for word in words if len(word) > 4][:990] + [f"{a}{b}" for a in "te" for b in "aeiou"]
    sampler = Sampler(len(tokenizer), tokenizer=tokenizer)
    letters = tokenizer.convert_tokens_to_ids(list("teaiosnrTEA"))
    biases = dict.fromkeys([*letters, *range(2000, 2040), *range(256, 300)], 100)
    params = SamplingParams(banned_phrases=phrases, banned_phrases_ignore_case=True, logit_bias=biases, seed=0)
    for row in range(4):
        sampler.add(row, params, choice=row)
    tokens = torch.stack([sampler.step(torch.zeros(4, len(tokenizer)), range(4)).token_ids for _ in range(100)], 1)
    for text in tokenizer.batch_decode(tokens):
        assert len(text) >= 100 and not [phrase for phrase in phrases if phrase.casefold() in text.casefold()]


def test_refusals(toy):
    with pytest.raises(InvalidRequest, match="banned_phrases: needs a tokenizer"):
        Sampler(8).add("a", SamplingParams(banned_phrases=["x"]))
    with pytest.raises(InvalidRequest, match="must allow at least one token"):
        toy.start(banned_phrases=["a"], allowed_token_ids=toy.ids("a", "bad"))
