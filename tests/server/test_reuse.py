"""The prefix cache and speculation, as a client sees them."""

import uuid

import jsonschema
import pytest

from tests.server.live import events
from tests.server.replies import only, saying

PROMPT = list(range(40, 80))


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("route", ["complete", "chat"])
def test_usage_has_the_cached_tokens_whole_and_streamed(server, route):
    ask, fields = getattr(server, route), {"max_tokens": 1, "cache_salt": uuid.uuid4().hex}
    prompt = [PROMPT] if route == "complete" else []
    first, second = ask(*prompt, **fields), ask(*prompt, **fields)
    last = ask(*prompt, stream=True, stream_options={"include_usage": True}, **fields)[-1]
    assert (cached(first), cached(second), cached(last)) == (0, *[first["usage"]["prompt_tokens"] - 1] * 2)


@pytest.mark.parametrize(
    ("fields", "reused"),
    [({"prompt": [PROMPT, PROMPT[::-1]]}, 78), ({"prompt": PROMPT, "truncate_prompt_tokens": 30}, 29)],
    ids=["list", "truncated"],
)
def test_only_equal_salts_share_tokens(server, fields, reused):
    name = uuid.uuid4().hex
    salts = [name, f'"{name}"', [name], {"a": name, "b": 1}, {"a": name, "b": "1"}]
    assert [cached(server.complete(max_tokens=1, cache_salt=salt, **fields)) for salt in salts] == [0] * len(salts)
    assert cached(server.complete(max_tokens=1, cache_salt={"b": 1, "a": name}, **fields)) == reused


def test_the_inspector_keeps_to_the_salt_and_takes_no_drafts(server):
    before, salt = server.metrics()["draft_tokens_total"], uuid.uuid4().hex
    server.complete(PROMPT, max_tokens=1)
    body = {"prompt": PROMPT, "cache_salt": salt, "prediction": "abcdefgh", "stream": True, **saying("abcdefgh")}
    reply = server.http.post("/inspector/completions", json=body | {"stream_options": {"include_usage": True}})
    *chunks, last = events(reply.iter_lines())
    assert "".join(token["piece"] for chunk in chunks for token in only(chunk)["tokens"]) == "abcdefgh"
    assert (cached(last), server.metrics()["draft_tokens_total"]) == (0, before)


def test_a_prediction_gives_drafts_and_still_a_chunk_for_each_token(server):
    text, before = "abcdefgijklmnopqrstuvwxyz", server.metrics()
    chunks = server.chat(prediction={"type": "content", "content": text}, stream=True, **saying(text))
    after = server.metrics()
    offered, accepted = (after[name] - before[name] for name in ("draft_tokens_total", "accepted_draft_tokens_total"))
    assert [only(chunk)["delta"]["content"] for chunk in chunks] == ["", *text]
    assert offered >= accepted > len(text) // 2


@pytest.mark.parametrize(
    "prediction", ["a", [10**9], {}, {"content": None}, {"type": "content", "content": [{"type": "text", "text": "a"}]}]
)
def test_the_api_description_has_both_fields(server, prediction):
    document = server.http.get("/openapi.json").json()
    body = {"prompt": "hi", "prediction": prediction, "cache_salt": 7, "max_tokens": 1}
    assert body.keys() <= document["components"]["schemas"]["CompletionRequest"]["properties"].keys()
    jsonschema.validate(body, document | {"$ref": "#/components/schemas/CompletionRequest"})
    assert server.http.post("/v1/completions", json=body).status_code == 200
