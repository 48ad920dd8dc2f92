"""Every kind of tokenizer gives the right bytes for every id, or is refused by name."""

import json
from types import SimpleNamespace

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from logitsmith import InvalidRequest, Sampler, SamplingParams, Vocabulary
from logitsmith.contracts.vocabulary import has_prefix_space
from tests import tokenizer_kinds as kinds
from tests.tokenizer_kinds import KINDS, tokenizer_of

TEXT = "naïve  🦜\n日本 ."


def masked(sampler):
    sampler.add("plain")
    logits = sampler.process(torch.zeros(1, sampler.vocabulary.size), ["plain"]).logits
    return set(logits[0].isneginf().nonzero().flatten().tolist())


@pytest.mark.parametrize("kind", KINDS)
def test_every_id_has_its_bytes_and_serves_a_grammar(kind):
    _, read_expected, starts_with_a_space = KINDS[kind]
    expected = read_expected()
    size = max(expected) + 1
    sampler = Sampler(size, tokenizer=tokenizer_of(kind))
    vocabulary = sampler.vocabulary
    assert {token: vocabulary.token_bytes[token] for token in expected} == expected
    assert masked(sampler) == set(range(size)) - expected.keys() - vocabulary.special_token_ids
    assert b"".join(vocabulary.token_bytes[token] for token in vocabulary.encode(TEXT)) == TEXT.encode()
    assert has_prefix_space(vocabulary) == starts_with_a_space
    assert vocabulary.decode(vocabulary.encode("tea is hot")) == "tea is hot"

    sampler.add(0, SamplingParams(structured_outputs={"choice": [TEXT]}, seed=0))
    text = b""
    while len(text) < len(TEXT.encode()):
        text += vocabulary.token_bytes[sampler.step(torch.zeros(1, size), [0]).token_ids.item()]
    assert text == TEXT.encode()


def test_no_id_of_mistrals_whole_tekken_file_is_masked():
    path = kinds.DATA / "tekken_240718.json"
    sampler = Sampler(131_072, tokenizer=transformers.MistralCommonBackend(path))
    assert not masked(sampler)
    assert sampler.vocabulary.token_bytes[1000:] == list(kinds.tekken_bytes(path).values())
    assert sampler.vocabulary.special_token_ids == set(range(1000))


@pytest.mark.parametrize(
    ("kind", "text", "token"),
    [
        ("tekken in transformers", "[INST]", 3),
        ("mistral's sentencepiece", "[INST]", 3),
        ("sentencepiece", "</s>", 2),
        ("slow sentencepiece", "</s>", 2),
        ("tiktoken", "<|end|>", kinds.TAGS["<|end|>"]),
        ("tiktoken with lossy pieces", "<think>", kinds.TAGS["<think>"]),
    ],
)
def test_a_special_token_and_its_text_give_each_other(kind, text, token):
    vocabulary = Vocabulary(token + 1, tokenizer=tokenizer_of(kind))
    assert token in vocabulary.special_token_ids
    assert (vocabulary.encode(text), vocabulary.decode([token])) == ([token], text)


def test_slow_tokenizers_that_mark_words(tmp_path):
    (tmp_path / "words").write_text("[UNK]\na\n##b\n.\n")
    (tmp_path / "vocab").write_text(json.dumps({"<unk>": 0, "a": 1, "b@@": 2, ".": 3}))
    (tmp_path / "merges").write_text("#version\n")
    word_piece = transformers.BertTokenizerLegacy(tmp_path / "words", clean_up_tokenization_spaces=True)
    assert Vocabulary(4, tokenizer=word_piece).token_bytes[1:] == [b" a", b"b", b" ."]
    bpe = transformers.CTRLTokenizer(tmp_path / "vocab", tmp_path / "merges")
    assert Vocabulary(4, tokenizer=bpe).token_bytes[1:] == [b"a ", b"b", b". "]


@pytest.mark.parametrize("kind", ["byte level", "sentencepiece"])
def test_a_tokenizer_that_can_only_decode_gives_the_same_bytes(tokenizer, kind):
    backend = (tokenizer if kind == "byte level" else kinds.fast_sentencepiece()).backend_tokenizer
    opaque = SimpleNamespace(get_vocab=backend.get_vocab, encode=backend.encode, decode=backend.decode)
    size = backend.get_vocab_size()
    assert Vocabulary(size, tokenizer=opaque).token_bytes == Vocabulary(size, tokenizer=backend).token_bytes


@pytest.mark.parametrize("characters", ["ab é", "01+ "])
def test_a_small_vocabulary_that_cannot_encode_every_text(characters):
    tokenizer = SimpleNamespace(
        get_vocab=lambda: {character: token for token, character in enumerate(characters)},
        encode=lambda text, **_: [characters.index(character) for character in text],
        decode=lambda tokens, **_: "".join(characters[token] for token in tokens),
    )
    assert Vocabulary(4, tokenizer=tokenizer).token_bytes == [character.encode() for character in characters]


def test_a_tokenizer_that_lists_no_tokens_is_refused_by_name():
    with pytest.raises(ValueError, match="cannot read the tokenizer PreTrainedTokenizerBase: it does not list"):
        Sampler(4, tokenizer=transformers.PreTrainedTokenizerBase())


def test_a_slow_sentencepiece_tokenizer_that_renumbers_its_model():
    tokenizer = transformers.PLBartTokenizer(str(kinds.SENTENCEPIECE))
    spelled, expected = Vocabulary(len(tokenizer), tokenizer=tokenizer).token_bytes, kinds.sentencepiece_bytes()
    assert spelled[4:32_001] == [expected[token] for token in range(3, 32_000)]


def test_a_piece_that_occurs_twice_has_both_its_ids():
    tokenizer = Tokenizer(models.Unigram([("a", -1.0), ("b", -1.0), ("a", -2.0)]))
    sampler = Sampler(3, tokenizer=tokenizer)
    assert (masked(sampler), sampler.vocabulary.token_bytes) == (set(), [b"a", b"b", b"a"])


@pytest.mark.parametrize(
    ("pre_tokenizer", "decoder", "piece", "expected"),
    [
        (pre_tokenizers.ByteLevel(), None, "ĠÃ", b" \xc3"),
        (pre_tokenizers.Metaspace(), None, "▁a", b" a"),
        (pre_tokenizers.Metaspace(), decoders.Metaspace(), "<0xC3>", b"\xc3"),
    ],
)
def test_a_decoder_that_leaves_out_a_step(pre_tokenizer, decoder, piece, expected):
    tokenizer = Tokenizer(models.BPE({piece: 0}, [], byte_fallback=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer, decoder
    assert Vocabulary(1, tokenizer=tokenizer).token_bytes == [expected]


@pytest.mark.parametrize(
    "fields",
    [{"dry_multiplier": 0.8}, {"banned_phrases": "a"}, {"bad_words": "a"}, {"structured_outputs": {"regex": "a"}}],
    ids=lambda fields: next(iter(fields)),
)
def test_a_tokenizer_that_hides_its_bytes_is_refused_by_name_wherever_they_are_needed(fields):
    sampler = Sampler(kinds.SMALL, tokenizer=kinds.unreadable())
    assert masked(sampler) == {0, 1, 2}
    with pytest.raises(InvalidRequest, match="cannot read the tokenizer LossyPieces"):
        sampler.add(0, SamplingParams(**fields))


@pytest.mark.parametrize("given", ["gpt2", object(), {"a": 0}])
def test_what_is_no_tokenizer_is_refused_at_once(given):
    with pytest.raises(ValueError, match=f"cannot read the tokenizer {type(given).__name__}: it does not come from"):
        Sampler(4, tokenizer=given)


def test_a_tokenizers_own_padding_and_truncation_do_not_change_a_bad_word():
    tokenizer = Tokenizer(models.BPE({"a": 0, "b": 1, "c": 2, "d": 3}, []))
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=2, pad_id=3)
    sampler = Sampler(4, tokenizer=tokenizer)
    sampler.add(0, SamplingParams(bad_words=["a", "bbc"]), output_ids=[1, 1])
    assert sampler.process(torch.zeros(1, 4), [0]).logits[0].isneginf().tolist() == [True, False, True, False]
    assert tokenizer.encode("a").ids == [0, 3]


def test_the_end_of_a_word_is_a_space_in_a_byte_level_vocabulary():
    tokenizer = Tokenizer(models.BPE({"Ã": 0, "©</w>": 1}, [], end_of_word_suffix="</w>"))
    tokenizer.decoder = decoders.ByteLevel()
    assert b"".join(Vocabulary(2, tokenizer=tokenizer).token_bytes).decode() == "é "


def test_a_tokenizer_that_drops_parts_of_characters_has_no_id_masked():
    class Dropping(kinds.LossyPieces):
        def _decode(self, token_ids, **_):
            return self.model.decode([token - self.shift for token in token_ids], errors="ignore")

    sampler = Sampler(kinds.SMALL, tokenizer=Dropping(shift=3))
    assert masked(sampler) == {0, 1, 2}
    with pytest.raises(InvalidRequest, match="cannot read the tokenizer Dropping: its tokens for 'naïve"):
        sampler.add(0, SamplingParams(banned_phrases="a"))


def test_a_tokenizer_that_cannot_encode_is_refused_only_where_that_is_needed():
    words = ["a", " b"]
    tokenizer = SimpleNamespace(
        get_vocab=lambda: {"a": 0, " b": 1}, decode=lambda tokens, **_: "".join(words[token] for token in tokens)
    )
    sampler = Sampler(3, tokenizer=tokenizer)
    assert (masked(sampler), sampler.vocabulary.token_bytes) == ({2}, [b"a", b" b", b""])
    with pytest.raises(InvalidRequest, match="cannot read the tokenizer SimpleNamespace: it has no `encode`"):
        sampler.add(0, SamplingParams(bad_words="a"))


def test_a_bad_word_is_banned_with_no_space_before_it_where_a_newline_is_a_space():
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in ("<unk>", "▁", ".", "▁0", "▁0.")], unk_id=0))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.decoder = decoders.Metaspace()
    sampler = Sampler(5, tokenizer=tokenizer)
    sampler.add(0, SamplingParams(bad_words="."))
    assert sampler.process(torch.zeros(1, 5), [0]).logits[0].isneginf().tolist() == [False, False, True, False, False]
