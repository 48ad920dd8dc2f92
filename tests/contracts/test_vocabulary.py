import pytest
from tokenizers import Tokenizer, decoders, models

from logitsmith import Vocabulary
from tests.processors.toy import SPECIAL, byte_level, sentence_piece

TEXT = "a bad  naïve 日本語 😀\n\x00<tool><eos>"


def vocabulary_of(tokenizer):
    return Vocabulary(len(tokenizer.get_vocab()) + 2, tokenizer=tokenizer)


def spelled(vocabulary, text):
    return b"".join(vocabulary.token_bytes[token] for token in vocabulary.encode(text)).decode()


def test_byte_level_tokens_join_to_the_text(tokenizer):
    assert spelled(vocabulary_of(byte_level()), TEXT) == TEXT
    assert spelled(vocabulary_of(tokenizer), TEXT + "<|im_end|>") == TEXT + "<|im_end|>"


def test_sentence_piece_tokens_keep_their_space_and_their_lone_bytes():
    assert spelled(vocabulary_of(sentence_piece()), TEXT) == TEXT


@pytest.mark.parametrize("text", ["bad", " bad", "  bad", "\nbad", "日", " ", ""])
def test_sentence_piece_puts_no_space_before_a_continuation(text):
    assert spelled(vocabulary_of(sentence_piece()), text) == text


def test_every_real_token_agrees_with_the_tokenizer(tokenizer):
    decoded = tokenizer.backend_tokenizer.decode_batch([[t] for t in range(len(tokenizer))], skip_special_tokens=False)
    assert [data.decode(errors="replace") for data in vocabulary_of(tokenizer).token_bytes] == [*decoded, "", ""]


@pytest.mark.parametrize(
    ("decoder", "pieces", "expected"),
    [
        (decoders.Metaspace(), ["▁a", "b", "▁", "<0x41>"], [b" a", b"b", b" ", b"<0x41>"]),
        (decoders.WordPiece(), ["a", "##b", "."], [b" a", b"b", b"."]),
        (decoders.BPEDecoder(), ["a</w>", "b"], [b"a ", b"b"]),
        (None, ["hi", " E"], [b"hi", b" E"]),
    ],
)
def test_other_decoders(decoder, pieces, expected):
    tokenizer = Tokenizer(models.WordLevel({piece: token for token, piece in enumerate(pieces)}, pieces[0]))
    tokenizer.decoder = decoder
    assert vocabulary_of(tokenizer).token_bytes[:-2] == expected


@pytest.mark.parametrize("make", [byte_level, sentence_piece])
def test_a_tokenizer_that_only_encodes_and_decodes(make):
    inner = make()

    class Opaque:
        get_vocab, encode, decode = inner.get_vocab, inner.encode, inner.decode

    assert spelled(vocabulary_of(Opaque()), "a bad 日本語 😀").strip() == "a bad 日本語 😀"


def test_special_tokens_are_those_that_decoding_skips(tokenizer):
    toy = byte_level()
    assert vocabulary_of(toy).special_token_ids == set(map(toy.token_to_id, SPECIAL))
    skipped = {token for token in range(100) if not tokenizer.decode([token], skip_special_tokens=True)}
    assert vocabulary_of(tokenizer).special_token_ids == skipped
    assert Vocabulary(4).special_token_ids == set()


def test_logits_narrower_than_the_tokenizer():
    vocabulary = Vocabulary(256, tokenizer=byte_level())
    vocabulary.preload()
    assert vocabulary.token_bytes == [bytes([byte]) for byte in range(256)]
    assert vocabulary.special_token_ids == set()


def test_preload_reads_the_tokens_if_there_is_a_tokenizer():
    vocabulary = vocabulary_of(byte_level())
    vocabulary.preload()
    assert "token_bytes" in vars(vocabulary)
    Vocabulary(4).preload()
