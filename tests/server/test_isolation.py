"""What one request costs is counted against it: its places, its memory, and the work that is done for it."""

import contextlib
import json
import select
import socket
import sys
import time

import openai
import pytest

from logitsmith.cli import serve
from logitsmith.server.runtime.threads import SLOW_AT_ONCE
from tests.engine.tiny import VOCAB
from tests.server.live import sent, until
from tests.server.replies import only, saying

MIB = 2**20
# Some 13 MB of JSON, which is more than a socket's buffers take. A whole reply holds 7 MiB, and a stream 9.
LONG = {"n": 8, "max_tokens": 250, "ignore_eos": True, "logprobs": VOCAB}


@pytest.fixture
def server(small_server):
    yield small_server
    small_server.wait_until_idle()
    assert "Traceback" not in small_server.log.read_text()


def post(server, **fields):
    return server.http.post("/v1/completions", json={"prompt": "hi", **fields})


def assert_overloaded(reply, status=429):
    error = reply.json()["error"]
    assert (reply.status_code, error["code"], error["param"]) == (status, "overloaded", None)
    assert reply.headers["retry-after"] == "1"


@pytest.mark.parametrize("stream", [False, True])
def test_an_unread_reply_holds_its_places_and_is_counted(shared_server, stream):
    with sent(shared_server, stream=stream, **LONG):
        held = until(lambda: (metrics := shared_server.metrics())["sequences_unwritten"] == 8 and metrics)
        assert (held["queue_usage_ratio"], held["sequences_running"]) == (8 / (64 + 1024), 0)
        assert 8 * 250 * VOCAB * 12 < held["request_memory_bytes"] < 12 * MIB
    shared_server.wait_until_idle()


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_stops_reading_is_dropped(server, stream):
    dropped = server.metrics().get("requests_total 499", 0)
    with sent(server, stream=stream, **LONG):
        server.wait_for(**{"requests_total 499": dropped + 1})
        server.wait_until_idle()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows its queue of unsent bytes")
def test_a_client_that_reads_slowly_is_kept(server):
    with sent(server, **LONG) as connection:
        for _ in range(50):  # for over twice the server's patience, and too little to make its socket writable
            assert connection.recv(20_000, socket.MSG_WAITALL)
            time.sleep(0.1)
        assert server.metrics()["sequences_unwritten"] == LONG["n"]


def test_a_large_reply_is_refused_before_it_is_begun_while_another_has_the_memory(server, tmp_path):
    with sent(server, processors={"gate": {"until": str(tmp_path / "go")}}, **LONG):
        server.wait_for(sequences_waiting=8)
        assert_overloaded(post(server, **LONG))
        assert only(server.complete(**saying("abc")))["text"] == "abc"
    (tmp_path / "go").touch()


def test_a_preparation_that_fails_is_not_tried_for_every_prompt(server, tmp_path):
    tries = tmp_path / "tries"
    reply = post(server, prompt=["a" * 200] * 32, processors={"refusing": {"log": str(tries)}})
    assert (reply.status_code, tries.read_text()) == (400, "x")


def test_a_reply_that_outgrows_the_bound_is_ended(server):
    assert_overloaded(post(server, n=16, max_tokens=None, ignore_eos=True, logprobs=1024), 503)


def test_bodies_are_counted_and_a_stalled_one_is_dropped(server):
    with sent(server, unsent=1, user="x" * 4 * MIB) as connection:
        until(lambda: server.metrics()["request_memory_bytes"] > 7 * MIB)
        assert_overloaded(post(server, stop_token_ids=[1] * 50_000))
        assert post(server).status_code == 200
        assert connection.recv(12) == b"HTTP/1.1 408"
    assert post(server, stop_token_ids=[1] * 50_000).status_code == 200


@pytest.mark.parametrize(
    "parts",
    [
        [],
        [b"POST /v1/completions HTTP/1.1\r\nHost: te"],
        [b"GET /health HTTP/1.1\r\nHost: test\r\n\r\n", b"GET /hea"],
        [b"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: 99999999\r\n\r\n", b"{"],
    ],
    ids=["nothing", "headers", "second request", "refused body"],
)
def test_a_client_that_stalls_outside_a_handler_is_dropped(server, parts):
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=60) as connection:
        for at, part in enumerate(parts):
            assert not at or connection.recv(4096).startswith(b"HTTP/1.1")
            connection.sendall(part)
        while connection.recv(4096):  # raises if the server keeps the connection
            pass


def test_prompts_that_can_never_fit_are_not_called_overload(server):
    reply = post(server, prompt=["a" * 200] * 32, prompt_logprobs=200, max_tokens=0)
    assert (reply.status_code, reply.json()["error"]["code"]) == (413, "body_too_large")


def test_more_biases_than_tokens_are_refused_by_their_count(server):
    assert post(server, logit_bias=dict.fromkeys(range(VOCAB), 1), max_tokens=1).status_code == 200
    reply = post(server, logit_bias=dict.fromkeys(range(VOCAB + 1), 1))
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, "logit_bias")
    assert error["message"] == f"logit_bias: must have at most {VOCAB:,} entries, one for each token, got {VOCAB + 1:,}"


def test_too_many_slow_checks_are_overload(server, tmp_path):
    folders = [tmp_path / str(number) for number in range(SLOW_AT_ONCE + 4)]
    with contextlib.ExitStack() as clients:
        connections = []
        for folder in folders:
            folder.mkdir()
            fields = {"processors": {"endless": {"folder": str(folder), "in_check": True}}}
            connections.append(clients.enter_context(sent(server, **fields)))
        answered = until(lambda: select.select(connections, [], [], 0)[0])
        assert answered[0].recv(12) == b"HTTP/1.1 429"


def test_a_small_request_is_served_while_a_large_one_has_every_place(server, tmp_path):
    with sent(server, n=32, processors={"gate": {"until": str(tmp_path / "go")}}):
        server.wait_for(queue_usage_ratio=1)
        assert only(server.complete(**saying("abc")))["text"] == "abc"
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            server.complete(n=5)
    (tmp_path / "go").touch()


@pytest.mark.parametrize("stream", [False, True])
def test_overload_in_preparation_blames_no_field(server, stream):
    assert_overloaded(post(server, processors={"busy": {}}, stream=stream))


@pytest.mark.parametrize("in_check", [False, True])
def test_slow_work_holds_up_nobody_and_ends_when_its_client_hangs_up(server, tmp_path, in_check):
    folders = [tmp_path / str(number) for number in range(20 if in_check else 2)]
    with contextlib.ExitStack() as clients:
        for folder in folders:
            folder.mkdir()
            clients.enter_context(sent(server, processors={"endless": {"folder": str(folder), "in_check": in_check}}))
        until(lambda: all((folder / "began").exists() for folder in folders))
        assert only(server.complete(no_repeat_ngram_size=4, **saying("abc")))["text"] == "abc"
        assert post(server, user="x" * 2**17).status_code == 200  # a large body takes turns with the slow work
        assert not any((folder / "ended").exists() for folder in folders)
    until(lambda: all((folder / "ended").exists() for folder in folders))


def test_a_large_body_means_what_a_small_one_does(server):
    fields = {"prompt": "hi", "seed": 1, "logit_bias": {"7": 3}, "stop_token_ids": [5]}
    large = json.dumps(fields | {"stop_token_ids": [5] * 2**15}, indent=1)
    assert (
        server.http.post("/v1/completions", content=large).json()["choices"] == post(server, **fields).json()["choices"]
    )
    refused = server.http.post("/v1/completions", content=large.replace('"7": 3', '"7": NaN')).json()["error"]
    assert refused["param"] == "logit_bias"


def test_windows_gets_a_port_of_its_own(monkeypatch):
    """There, SO_REUSEADDR would let a second server share the port. An option that every system has stands in."""
    monkeypatch.setattr(socket, "SO_EXCLUSIVEADDRUSE", socket.SO_KEEPALIVE, raising=False)
    with serve._bind("127.0.0.1", 0) as listener:
        assert listener.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert not listener.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR)
