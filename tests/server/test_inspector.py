"""The inspector's routes. The page itself is in test_inspector_page.py."""

import re
from importlib.resources import files

import httpx
import pytest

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
