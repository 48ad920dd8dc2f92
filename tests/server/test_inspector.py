"""The inspector's routes. The page itself is tested in browser/."""

import re
from importlib.resources import files

import httpx
import pytest
import torch

from logitsmith import Sampler, SamplingParams
from logitsmith.sampler.observers.explained import Explained
from tests.server.live import events

BODY = {"prompt": "hi", "max_tokens": 5, "seed": 1, "top_k": 20, "ignore_eos": True}


def test_the_page_needs_no_key_and_all_else_does(guarded_server):
    with httpx.Client(base_url=guarded_server.url, trust_env=False) as stranger:
        assert stranger.get("/").headers["content-type"].startswith("text/html")
        assert stranger.get("/inspector/static/main.js").headers["content-type"].startswith("text/javascript")
        assert stranger.get("/inspector/schema").status_code == 401
        for route in ("completions", "chat/completions"):
            assert stranger.post(f"/inspector/{route}", json=BODY).status_code == 401


def test_the_page_may_load_only_its_own_files(server):
    policy = server.http.get("/").headers["content-security-policy"]
    sources = {source for rule in policy.split("; ") for source in rule.split()[1:]}
    assert policy.startswith("default-src 'none'") and sources == {"'none'", "'self'", "'script'"}
    for file in files("logitsmith.server.inspector").joinpath("static").iterdir():
        assert re.findall(r"https?://[^\"\s]+", file.read_text("utf-8")) in ([], ["http://www.w3.org/2000/svg"])


def test_an_unknown_file_is_not_found(server):
    assert server.http.get("/inspector/static/inspector.py").status_code == 404


def test_the_routes_stay_out_of_the_api_description(server):
    assert not [path for path in server.http.get("/openapi.json").json()["paths"] if path == "/" or "inspector" in path]


def test_it_explains_the_very_tokens_that_the_public_route_gives(server):
    public = server.http.post("/v1/completions", json=BODY | {"return_token_ids": True, "stats": True}).json()
    reply = server.http.post("/inspector/completions", json=BODY | {"stream": True})
    tokens = [token for chunk in events(reply.iter_lines()) for token in chunk["choices"][0]["tokens"]]
    (choice,) = public["choices"]
    assert [token["candidates"][token["drawn"]]["id"] for token in tokens] == choice["token_ids"]
    entropies = [stats["entropy"] for stats in choice["token_stats"]]
    assert [token["stages"][0]["entropy"] for token in tokens] == pytest.approx(entropies, abs=1e-4)
    assert "notes" not in choice


@pytest.mark.parametrize("fields", [{"n": 9}, {"n": 5, "prompt": ["a", "b"]}])
def test_too_many_choices_are_refused(server, fields):
    reply = server.http.post("/inspector/completions", json=BODY | fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "n")


def explained(server, **fields):
    reply = server.http.post("/inspector/completions", json=BODY | fields)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]


def test_chosen_tokens_get_the_explanations_and_records_that_they_got_when_drawn(server):
    settings = {"mirostat": 2, "adaptive_target": 0.3, "repetition_penalty": 1.3, "max_tokens": 12}
    drawn = explained(server, **settings)
    assert explained(server, **settings, seed=2)["token_ids"] != drawn["token_ids"]
    chosen = explained(server, **settings, seed=2, chosen_ids=drawn["token_ids"])
    assert chosen["token_ids"] == drawn["token_ids"]
    for token, expected in zip(chosen["tokens"], drawn["tokens"], strict=True):
        assert len(token["records"]) == 2 and token["records"] == pytest.approx(expected["records"], abs=1e-4)
        assert token["stages"][-1]["probabilities"] == pytest.approx(expected["stages"][-1]["probabilities"], abs=1e-4)


def test_tokens_before_explain_from_are_output_that_is_not_stepped_through(server):
    settings = {"chosen_ids": [64, 64, 65], "frequency_penalty": 2, "allowed_token_ids": [64, 65, 66]}
    whole, late = explained(server, **settings), explained(server, **settings, explain_from=2)
    assert late["token_ids"] == whole["token_ids"][2:]
    first, third = late["tokens"][0]["stages"][-1], whole["tokens"][2]["stages"][-1]
    assert first["probabilities"] == pytest.approx(third["probabilities"], abs=1e-4)


def test_a_chosen_token_that_no_draw_could_give_leaves_no_record(server):
    choice = explained(server, mirostat=2, bad_words_ids=[[64]], chosen_ids=[64])
    assert choice["token_ids"][0] == 64
    assert [bool(token["records"]) for token in choice["tokens"]] == [False, True, True, True, True]


def test_a_chosen_token_that_the_grammar_forbids_fails_only_its_request(server):
    body = BODY | {"structured_outputs": {"regex": "b+"}, "chosen_ids": [64], "ignore_eos": False}
    assert server.http.post("/inspector/completions", json=body).status_code == 422


@pytest.mark.parametrize("chosen_ids", [[-1], [262], ["a"], [True], 3])
def test_chosen_ids_must_be_tokens(server, chosen_ids):
    reply = server.http.post("/inspector/completions", json=BODY | {"chosen_ids": chosen_ids})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "chosen_ids")


def test_a_beams_output_is_explained_without_the_stages_that_beams_ignore(server):
    search = {"search": {"method": "beam"}, "temperature": 0.5, "repetition_penalty": 1.3}
    found = explained(server, **search)
    assert found["tokens"] == [] and found["score"] < 0
    tokens = explained(server, **search, chosen_ids=found["token_ids"])["tokens"]
    assert [stage["name"] for stage in tokens[0]["stages"]] == ["model", "repetition_penalty"]


def test_a_check_generates_nothing_and_refuses_only_what_the_public_route_does(server):
    before = server.metrics()["generated_tokens_total"]
    for fields in [{"n": 9}, {"search": {"method": "smc"}}, {"top_p": 2}, {"structured_outputs": {"regex": "("}}]:
        reply = server.http.post("/inspector/completions", json=BODY | fields | {"check_only": True})
        assert reply.status_code == (200 if {"n", "search"} & set(fields) else 400)
    assert server.metrics()["generated_tokens_total"] == before


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_each_back_end_keeps_the_same_records_of_tokens_drawn_and_chosen(backend):
    steps = torch.randn(8, 1, 50, generator=torch.Generator().manual_seed(0))

    def run(seed, chosen_ids=()):
        params = SamplingParams(mirostat=2, adaptive_target=0.3, repetition_penalty=1.3, seed=seed)
        sampler = Sampler(50, backend=backend)
        sampler.add("a", Explained.of(params, chosen_ids))
        tokens = tuple(int(sampler.step(logits, ["a"]).token_ids[0]) for logits in steps)
        return tokens, [record for kept in sampler.snapshot("a").records.values() for record in kept]

    tokens, records = run(1)
    assert run(2)[0] != tokens and len(records) == 2 * len(steps)
    assert run(2, tokens) == (tokens, pytest.approx(records, abs=1e-4))
