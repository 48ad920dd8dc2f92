"""A served model with a SentencePiece tokenizer, and lists that a client sends as text."""

from tests import tokenizer_kinds as kinds
from tests.server.live import LiveServer
from tests.server.replies import encode, only


def test_a_sentencepiece_model_shows_no_prefix_space_in_a_chat_and_gets_one_bos(tmp_path):
    folder, tokenizer = kinds.save_model_with("sentencepiece", tmp_path), kinds.fast_sentencepiece()
    script = {"processors": {"script": {"tokens": tokenizer.convert_tokens_to_ids(["▁tea", "▁is", "▁hot", "</s>"])}}}
    with LiveServer(folder, tmp_path / "log", "--processor", "tests.engine.tiny:Script") as server:
        assert (
            only(server.chat(stop=" tea", guided_choice=["tea is hot"], **script))["message"]["content"] == "tea is hot"
        )
        assert "".join(only(chunk)["delta"]["content"] for chunk in server.chat(stream=True, **script)) == "tea is hot"
        rendered = {"prompt": "<s>[INST] hi [/INST]", "logprobs": 0, "return_token_ids": True}
        plain, stripped = (only(server.complete(**rendered, **script, strip_prefix_space=it)) for it in (False, True))
    assert (plain["text"], plain["prompt_token_ids"].count(1)) == (" tea is hot", 1)
    assert (stripped["text"], stripped["logprobs"]["text_offset"]) == ("tea is hot", [0, 3, 6, 10])


def test_dry_breakers_as_sillytavern_sends_them(server):
    fields = {"dry_multiplier": 1000, "logit_bias": {encode(":")[0]: 100}, "temperature": 0, "max_tokens": 6}
    assert only(server.complete(dry_sequence_breakers='["\\n", ":"]', **fields))["text"] == "::::::"
    assert only(server.complete(dry_sequence_breakers='["\\n"]', **fields))["text"] != "::::::"


def test_a_tekken_model_says_an_emoji_with_the_right_bytes(tmp_path):
    with LiveServer(kinds.save_model_with("tekken", tmp_path), tmp_path / "log") as server:
        reply = only(server.chat(guided_choice=["🦜é"], logprobs=True, max_tokens=10))
        echoed = only(server.complete(prompt="a🦜", echo=True, logprobs=1, guided_choice=["é"], max_tokens=10))
    *spoken, _eos = reply["logprobs"]["content"]
    assert reply["message"]["content"] == b"".join(bytes(each["bytes"]) for each in spoken).decode() == "🦜é"
    assert echoed["text"] == "a🦜é"
