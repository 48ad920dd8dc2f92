"""Logprobs and statistics, held to the model as transformers runs it."""

import pytest
import torch
import transformers

from logitsmith.contracts import TokenDetail
from logitsmith.server.openai.logprobs import IMPOSSIBLE, Logprobs
from tests.engine.tiny import TURN, VOCAB
from tests.server.live import strict_json
from tests.server.replies import encode, joined, only, saying


@pytest.fixture(scope="module")
def logits_of(tiny_folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)
    return lambda token_ids: model(torch.tensor([token_ids])).logits[0].detach().double()


def close(values):
    return pytest.approx(values.tolist(), abs=1e-4)


@pytest.mark.parametrize("max_tokens", [0, 3])
@pytest.mark.parametrize("prompt", ["hi, a€!", encode("hi, a€!")])
def test_echo_scores_every_prompt_token(server, logits_of, prompt, max_tokens):
    fields = saying("xyz") | {"max_tokens": max_tokens}
    choice = only(server.complete(prompt, echo=True, logprobs=2, **fields))
    ids = encode("hi, a€!" + "xyz"[:max_tokens])
    expected, got = logits_of(ids)[:-1].log_softmax(-1), choice["logprobs"]
    assert (choice["text"], choice["finish_reason"]) == ("hi, a€!" + "xyz"[:max_tokens], "length")
    assert got["tokens"][:8] == ["hi", ",", " ", "a", r"bytes:\xe2", r"bytes:\x82", r"bytes:\xac", "!"]
    assert got["text_offset"] == [0, 2, 3, 4, 5, 5, 5, 6, 7, 8, 9][: len(ids)]
    assert got["token_logprobs"][0] is got["top_logprobs"][0] is None
    assert got["token_logprobs"][1:] == close(expected[range(len(ids) - 1), ids[1:]])
    for at, top in enumerate(got["top_logprobs"][1:], start=1):
        assert list(top.values())[:2] == close(expected[at - 1].topk(2).values)
        assert top[got["tokens"][at]] == got["token_logprobs"][at]


@pytest.mark.parametrize("stream", [False, True])
def test_echo_of_one_token_and_nothing_else(server, stream):
    reply = server.complete("hi", echo=True, logprobs=1, max_tokens=0, stream=stream)
    (choice,) = joined(reply) if stream else reply["choices"]
    assert choice["logprobs"] == {
        "tokens": ["hi"],
        "token_logprobs": [None],
        "top_logprobs": [None],
        "text_offset": [0],
    }


def test_a_special_token_takes_room_in_the_echo_but_not_in_the_output(server):
    choice = only(server.complete([TURN, 64], echo=True, logprobs=0, **saying(TURN, "b")))
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("<turn>ab", [0, 6, 7, 7])


def test_every_token_of_the_vocabulary_has_a_key_of_its_own(server):
    (top,) = only(server.complete(logprobs=VOCAB, max_tokens=1))["logprobs"]["top_logprobs"]
    assert len(top) == VOCAB
    assert torch.tensor(list(top.values())).logsumexp(0) == pytest.approx(0, abs=1e-5)


def test_tokens_with_the_same_bytes_keep_distinct_keys():
    detail = TokenDetail(1, logprob=-torch.inf, top={0: -1.0, 2: -2.0, 3: -3.0, 4: -4.0})
    got = Logprobs([b"a", b"a", b"b", b"b", b""], as_ids=False).for_completion([1], [detail], [0], 4)
    (top,) = got["top_logprobs"]
    assert top == {"token_id:0": -1, "b": -2, "token_id:3": -3, "token_id:4": -4, "a": IMPOSSIBLE}


def test_chat_logprobs_have_the_tokens_own_bytes(server, logits_of):
    reply = server.chat(logprobs=True, top_logprobs=3, return_token_ids=True, **saying("a€"))
    content, ids = only(reply)["logprobs"]["content"], only(reply)["token_ids"]
    expected = logits_of(reply["prompt_token_ids"] + ids)[-5:-1].log_softmax(-1)
    assert bytes(byte for entry in content for byte in entry["bytes"]).decode() == "a€"
    assert [entry["logprob"] for entry in content] == close(expected[range(4), ids])
    assert [top["logprob"] for top in content[0]["top_logprobs"]] == close(expected[0].topk(3).values)


def test_processed_logprobs_leave_out_what_has_no_mass(server):
    body = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1, "top_k": 1, "logprobs_mode": "processed"}
    reply = server.http.post("/v1/chat/completions", json=body | {"logprobs": True, "top_logprobs": 3})
    (entry,) = only(strict_json(reply.text))["logprobs"]["content"]
    assert [entry["logprob"], *(top["logprob"] for top in entry["top_logprobs"])] == [0, 0]


def test_prompt_logprobs_are_in_vllms_shape(server, logits_of):
    choice = only(server.complete([64, 65], prompt_logprobs=1, echo=True, logprobs=3, max_tokens=0))
    (none, entries), row = choice["prompt_logprobs"], logits_of([64])[0].log_softmax(-1)
    assert none is None
    assert entries.keys() == {"65", str(row.argmax().item())}
    assert entries["65"] == {"logprob": close(row[65]), "rank": (row >= row[65]).sum(), "decoded_token": "b"}


@pytest.mark.parametrize("stream", [False, True])
def test_token_stats_match_a_float64_recomputation(server, logits_of, stream):
    fields = {"stats": True, "temperature": 0.5, "seed": 2, "ignore_eos": True, "return_token_ids": True}
    reply = server.complete([5, 6], max_tokens=4, stream=stream, **fields)
    (choice,) = joined(reply) if stream else reply["choices"]
    rows = logits_of([5, 6, *choice["token_ids"]])[1:-1]
    for stats, token, row in zip(choice["token_stats"], choice["token_ids"], rows, strict=True):
        entropy = -(row.softmax(0) * row.log_softmax(0)).sum()
        expected = {"logit": row[token], "entropy": entropy, "log_z": row.logsumexp(0)}
        assert stats == {
            name: close(v) for name, v in (expected | {"log_z_temperature": (row * 2).logsumexp(0)}).items()
        }


def test_nothing_is_reported_unasked(server):
    choice = only(server.complete(max_tokens=1))
    assert choice.keys() == {"index", "text", "logprobs", "finish_reason", "stop_reason"}
    assert choice["logprobs"] is None
