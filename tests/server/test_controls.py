"""Mirostat, adaptive-p, the early stops and `after_thinking`, through the official client."""

import openai
import pytest

from logitsmith import LLM, SamplingParams
from tests.server.replies import encode, joined, only, saying

LLAMA_CPP_DEFAULTS = {"mirostat": 0, "mirostat_tau": 5.0, "mirostat_eta": 0.1}
LLAMA_CPP_DEFAULTS |= {"adaptive_target": -1.0, "adaptive_decay": 0.9}
UNSET = dict.fromkeys(["mirostat", "confidence_stop", "repetition_detection", "after_thinking", "return_sampling_mask"])
VLLM_OFF = {"repetition_detection": {"max_pattern_size": 0, "min_pattern_size": 0, "min_count": 0}}


@pytest.fixture(params=["complete", "chat", "complete streamed", "chat streamed"])
def ask(request, server):
    """Gives the one choice of a reply, with `token_ids`."""
    route, _, streamed = request.param.partition(" ")

    def ask(**fields):
        reply = getattr(server, route)(stream=bool(streamed), return_token_ids=True, **fields)
        return joined(reply)[0] if streamed else only(reply)

    ask.prompt = "hi" if route == "complete" else {"messages": [{"role": "user", "content": "hi"}]}
    return ask


@pytest.fixture(scope="module")
def llm(tiny_folder):
    return LLM(tiny_folder)


@pytest.mark.parametrize(
    "fields",
    [
        {"mirostat": 2, "mirostat_tau": 1.5, "mirostat_eta": 0.3},
        {"adaptive_target": 0.4, "adaptive_decay": 0.5, "min_p": 0.05},
    ],
)
def test_a_sampler_with_feedback_gives_the_librarys_tokens(ask, llm, fields):
    plain = {"seed": 1, "max_tokens": 8, "ignore_eos": True}
    results = llm.generate([ask.prompt] * 2, [SamplingParams(**plain, **fields), SamplingParams(**plain)])
    with_it, without = (result.choices[0].token_ids for result in results)
    assert ask(**plain, **fields)["token_ids"] == with_it != without


def test_a_processors_stop_has_its_reason(ask):
    unsure = ask(confidence_stop={"threshold": 1000, "window": 3, "top": 5}, **saying("abcdef"))
    looping = ask(repetition_detection={"max_pattern_size": 2, "min_count": 3}, **saying("xabababab"))
    endings = [(choice["token_ids"], choice["finish_reason"], choice["stop_reason"]) for choice in (unsure, looping)]
    assert endings == [(encode("abc"), "stop", "low_confidence"), (encode("xababab"), "stop", "repetition_detected")]


def test_after_thinking_takes_over_when_the_thinking_ends(ask):
    markers = {"thinking_start": "(", "thinking_end": ")"}
    fields = {"processors": {"golden_token_injector": {"expected_token_ids": encode("(a)")}}, "max_tokens": 5}
    choice = ask(after_thinking={"top_k": 2}, return_sampling_mask=True, ignore_eos=True, **markers, **fields)
    assert [len(mask) for mask in choice["sampling_mask"][3:]] == [2, 2]


def test_idle_values_change_nothing(server):
    expected = server.complete(seed=3, max_tokens=3)["choices"]
    for fields in (LLAMA_CPP_DEFAULTS, UNSET, VLLM_OFF):
        assert server.complete(seed=3, max_tokens=3, **fields)["choices"] == expected


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"mirostat": 1}, "mirostat: must be 0 or 2"),
        ({"confidence_stop": {"window": 8}}, "confidence_stop.threshold: is required"),
        (
            {"repetition_detection": {"max_pattern_size": 4}},
            "repetition_detection: must have a min_count of at least 2",
        ),
        ({"after_thinking": {"seed": 1}}, "after_thinking.seed: unknown field"),
    ],
)
def test_a_refusal_names_the_field(server, fields, message):
    with pytest.raises(openai.BadRequestError) as raised:
        server.chat(**fields)
    assert raised.value.body["message"].startswith(message) and raised.value.body["param"] in fields
