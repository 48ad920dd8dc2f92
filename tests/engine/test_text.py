import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from logitsmith import Vocabulary
from logitsmith.text.detokenizer import Detokenizer
from logitsmith.text.stop_strings import StopStrings

WORDS = st.text("abc", min_size=1, max_size=4)


@pytest.fixture(scope="module")
def token_bytes(tokenizer):
    return Vocabulary(len(tokenizer), tokenizer=tokenizer).token_bytes


@given(st.lists(st.integers(0, 300) | st.integers(0, 49151), max_size=30))
def test_pieces_join_to_what_the_tokenizer_decodes(tokenizer, token_bytes, token_ids):
    token_ids = token_ids + tokenizer.encode(".")
    assert "".join(map(Detokenizer(token_bytes).push, token_ids)) == tokenizer.decode(token_ids)


@given(st.text(max_size=12))
def test_no_piece_holds_half_a_character(tokenizer, token_bytes, text):
    text += "🦜日本"
    assert "".join(map(Detokenizer(token_bytes).push, tokenizer.encode(text))) == tokenizer.decode(
        tokenizer.encode(text)
    )
    assert Detokenizer(token_bytes).push(tokenizer.encode("🦜")[0]) == ""


def test_sentencepiece_spaces_and_byte_tokens():
    pieces = ["</s>", "▁a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    detokenizer = Detokenizer(Vocabulary(len(pieces), eos_token_ids=[0], tokenizer=backend).token_bytes)
    assert [detokenizer.push(token_id) for token_id in (1, 2, 3 + 0xC3, 3 + 0xA9, 1)] == [" a", "b", "", "é", " a"]


def trimmed(pieces, stops, ignored, include):
    """The rule, on whole texts: the first piece past `ignored` to complete a match ends it, at the earliest one."""
    for count in range(ignored + 1, len(pieces) + 1):
        before, text = "".join(pieces[: count - 1]), "".join(pieces[:count])
        for start in range(len(text)):
            for stop in sorted(stops, key=len):
                if text.startswith(stop, start) and start + len(stop) > len(before):
                    return text[: start + len(stop) * include], stop
    return "".join(pieces), None


@given(st.lists(st.text("abc", max_size=3), max_size=10), st.lists(WORDS, max_size=4), st.integers(0, 4), st.booleans())
def test_streamed_pieces_join_to_the_trimmed_text(pieces, stops, ignored, include):
    finder, streamed, stop = StopStrings(stops, include=include), "", None
    for count, piece in enumerate(pieces, start=1):
        text, stop = finder.push(piece, armed=count > ignored)
        streamed += text
        if stop:
            break
    assert (streamed + finder.flush(), stop) == trimmed(pieces, stops, ignored, include)


def test_only_what_could_start_a_stop_is_held_back():
    finder = StopStrings(["END", "a long stop string"])
    assert [finder.push(piece)[0] for piece in ("x E", "N", "T", "!")] == ["x ", "", "ENT", "!"]


def test_only_the_end_of_a_long_resumed_output_is_searched(monkeypatch):
    finder, searched = StopStrings(["END"]), []
    monkeypatch.setattr(finder, "_begins_a_stop", searched.append)
    assert finder.push("x" * 1000, armed=False) == ("x" * 1000, None)
    assert max(map(len, searched)) == len("END")
