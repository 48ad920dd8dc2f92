"""Whole requests of SillyTavern and Open WebUI get the answers that our own names get."""

import pytest

from tests.engine.tiny import END, EOS
from tests.server import front_ends
from tests.server.front_ends import SILLY_TAVERN, each
from tests.server.live import events
from tests.server.replies import encode, joined, only, saying

SEEDED = {"seed": 5, "return_token_ids": True}
# A prompt that repeats, and a lean towards its tokens, give DRY something to penalise.
LOOP = {"prompt": "abcabcabcab", "logit_bias": dict.fromkeys(encode("abc"), 6) | {EOS: -100, END: -100}}
DRY, XTC = {"dry_multiplier": 3}, {"xtc_probability": 1, "xtc_threshold": 0.02}
RANGES = each("rep_pen_range repetition_penalty_range repeat_last_n dry_penalty_last_n", 64)
SAME_IN_OUR_NAMES = {
    "generic": front_ends.OPENAI,
    "vllm": front_ends.VLLM,
    "ooba": front_ends.VLLM | {"temperature_last": True},
    "llamacpp": front_ends.VLLM | {"temperature_last": True, "repetition_penalty": 1},
    "koboldcpp": front_ends.VLLM | {"temperature_last": True, "repetition_penalty": 1},
}


def tokens(server, path, body):
    """Of the whole reply, which the stream must equal."""
    reply = server.http.post(path, json=body | SEEDED | {"stream": False})
    assert reply.status_code == 200, reply.text
    stream = server.http.post(path, json=body | SEEDED | {"stream": True})
    (streamed,) = joined(events(stream.text.splitlines()))
    assert streamed["token_ids"] == only(reply.json())["token_ids"]
    return streamed["token_ids"]


def path_of(back_end):
    return "/completion" if back_end == "llamacpp" else "/v1/completions"


@pytest.mark.parametrize("back_end", SILLY_TAVERN)
def test_sillytaverns_default_preset(server, back_end):
    expected = tokens(server, "/v1/completions", SAME_IN_OUR_NAMES[back_end] | LOOP)
    assert tokens(server, path_of(back_end), SILLY_TAVERN[back_end] | LOOP) == expected


@pytest.mark.parametrize("back_end", ["ooba", "llamacpp", "koboldcpp"])
@pytest.mark.parametrize("sliders", [DRY, XTC, DRY | XTC | {"temperature": 1.5}], ids=["dry", "xtc", "both"])
def test_sillytaverns_sliders_take_effect(server, back_end, sliders):
    ours = front_ends.VLLM | LOOP | {"temperature_last": True}
    answer = tokens(server, path_of(back_end), SILLY_TAVERN[back_end] | LOOP | RANGES | sliders)
    assert answer == tokens(server, "/v1/completions", ours | sliders) != tokens(server, "/v1/completions", ours)


def test_sillytaverns_bans_for_llama_cpp(server):
    a, b, c = encode("abc")
    bans = {"custom_token_bans": str(a), "logit_bias": [[a, 100], [b, 90], [c, 50], [a, False]]}
    assert set(tokens(server, "/completion", SILLY_TAVERN["llamacpp"] | bans | {"banned_strings": ["B"]})) == {c}


@pytest.mark.parametrize("body", [front_ends.SILLY_TAVERN_CHAT, front_ends.OPEN_WEBUI, front_ends.OPEN_WEBUI_CUSTOM])
def test_chats(server, body):
    assert tokens(server, "/v1/chat/completions", body | {"model": "tiny"})


def test_llama_cpps_route_has_content_and_no_default_length(server):
    text = "more than sixteen tokens."
    body = {"prompt": "a", "stop": ".", "processors": saying(text)["processors"]}
    assert {"content": text[:-1], "stop": True}.items() <= server.http.post("/completion", json=body).json().items()
    chunks = events(server.http.post("/completion", json=body | {"stream": True}).text.splitlines())
    assert "".join(chunk["content"] for chunk in chunks) == text[:-1]
    assert [chunk["stop"] for chunk in chunks] == [False] * (len(chunks) - 1) + [True]


def test_llama_cpps_route_needs_the_key(guarded_server):
    reply = guarded_server.http.post("/completion", json={"prompt": "a"}, headers={"Authorization": "Bearer no"})
    assert reply.status_code == 401


def test_what_needs_the_vocabulary_reaches_the_sampler(server):
    biases = {"logit_bias": [[EOS, 100], [END, 100], ["a", 50]], "ban_eos_token": True}
    assert only(server.complete(max_tokens=3, **biases))["text"] == "aaa"
