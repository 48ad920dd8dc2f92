"""Searches over HTTP: their replies, and what they count for while they give none."""

import time
import tracemalloc

import pytest

from logitsmith import SamplingParams
from logitsmith.engine.assembly import load_engine
from logitsmith.server.runtime import costs
from tests.engine.tiny import VOCAB
from tests.server.live import sent, slow, until
from tests.server.replies import joined, rounded

METHODS = [{"method": name} for name in ("best_of", "beam", "smc", "mh")]


def particles(count):
    return {"method": "smc", "particles": count}


def post(server, **fields):
    return server.http.post("/v1/completions", json={"prompt": "hi", **fields})


@pytest.mark.parametrize("search", METHODS, ids=str)
@pytest.mark.parametrize("route", ["complete", "chat"])
def test_each_choice_has_a_score_whole_and_streamed(server, route, search):
    fields = {"search": search, "n": 2, "max_tokens": 5, "seed": 1}
    whole = getattr(server, route)(**fields)["choices"]
    chunks = getattr(server, route)(stream=True, **fields)
    assert [choice["score"] < 0 for choice in whole] == [True, True]
    assert joined(chunks) == rounded(whole)
    assert all(("score" in each) == bool(each["finish_reason"]) for chunk in chunks for each in chunk["choices"])


def test_other_choices_have_no_score(server):
    assert "score" not in server.complete(max_tokens=2)["choices"][0]


@pytest.mark.parametrize(
    ("fields", "param", "name"),
    [
        ({"search": particles(33)}, "search", "search.particles"),
        ({"search": {"method": "best_of", "samples": 17}, "prompt": ["a", "b"]}, "search", "search.samples"),
        ({"search": {"method": "beam", "width": 33}}, "search", "search.width"),
        ({"search": particles(2), "n": 33}, "n", "n"),
        ({"search": {"method": "mh"}, "n": 33}, "n", "n"),
    ],
)
def test_a_search_that_could_never_fit_the_queue_names_its_field(small_server, fields, param, name):
    reply = post(small_server, **fields)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, param)
    assert error["message"].startswith(f"{name}: must give at most 32 sequences over all prompts,")


def test_a_search_takes_a_place_for_each_sequence(small_server, tmp_path):
    with sent(small_server, search=particles(32), processors={"gate": {"until": str(tmp_path / "go")}}):
        small_server.wait_for(queue_usage_ratio=1, sequences_waiting=32, sequences_unwritten=0)
        assert post(small_server, search=particles(5), max_tokens=1).json()["error"]["code"] == "queue_full"
        assert post(small_server, search=particles(2), max_tokens=1).status_code == 200  # a small request
    (tmp_path / "go").touch()
    small_server.wait_until_idle()


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_ends_its_search(server, tmp_path, stream):
    before = server.metrics()
    with sent(server, search=particles(2), stream=stream, **slow(tmp_path / "never")):
        server.wait_for(sequences_running=2)
    server.wait_until_idle()
    after = server.metrics()
    assert after["requests_total 499"] == before.get("requests_total 499", 0) + 1
    assert after["generated_tokens_total"] < before["generated_tokens_total"] + 250


def test_a_silent_search_is_no_stalled_client(small_server, tmp_path):
    with sent(small_server, search=particles(2), stream=True, **slow(tmp_path / "go") | {"max_tokens": 20}) as client:
        small_server.wait_for(sequences_running=2)
        time.sleep(2.5)  # past the server's patience
        (tmp_path / "go").touch()
        assert client.recv(12) == b"HTTP/1.1 200"


def test_the_logprobs_of_every_sequence_count_toward_the_limit(server):
    reply = post(server, search=particles(1024), max_tokens=250, logprobs=200)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "logprobs")


def test_a_search_that_is_sure_to_be_large_reserves_its_memory(small_server, tmp_path):
    gate = {"gate": {"until": str(tmp_path / "go")}}
    with sent(small_server, search=particles(8), max_tokens=250, logprobs=200, processors=gate):
        until(lambda: small_server.metrics()["request_memory_bytes"] > 8 * 250 * 200 * 12)
    (tmp_path / "go").touch()
    small_server.wait_until_idle()


def test_a_search_that_outgrows_the_memory_is_ended(small_server):
    reply = post(small_server, search=particles(16), max_tokens=None, ignore_eos=True, logprobs=1024)
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "overloaded")
    small_server.wait_until_idle()


@pytest.mark.parametrize(
    "fields",
    [
        {"search": {"method": "best_of"}},
        {"search": particles(8), "logprobs": 20, "stats": True, "return_sampling_mask": True},
        {"search": {"method": "beam"}, "logprobs": 100},
    ],
    ids=["plain", "details", "beam"],
)
def test_a_search_holds_no_more_than_it_is_charged(tiny_folder, fields):
    engine = load_engine(tiny_folder)
    engine.submit(request := engine.request("hi", SamplingParams(max_tokens=80, ignore_eos=True, **fields)))

    def at_length(length):
        while request.progress.search_length < length:
            engine.step()
        return costs.search(request, VOCAB)

    before = at_length(20)
    tracemalloc.start()
    try:
        charged = at_length(70) - before
        size, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert size < charged


@pytest.mark.parametrize(
    "fields", [{"use_beam_search": True}, {"length_penalty": 2}, {"early_stopping": True}, {"best_of": 2}], ids=str
)
def test_other_servers_fields_point_to_search(server, fields):
    error = post(server, **fields).json()["error"]
    assert error["param"] in fields and "search" in error["message"].partition(":")[2]
