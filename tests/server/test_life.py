"""Queueing, cancelling, draining and dying."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from logitsmith.cli import main
from tests.server.live import KEY, events, sent, slow, until
from tests.server.replies import only, saying


def streamed(server, **fields):
    return server.http.stream("POST", "/v1/completions", json={"prompt": "hi", "stream": True, **fields})


@pytest.fixture(scope="module")
def mortals(start_server):
    """Servers for the tests that end them, started side by side."""
    with start_server("--drain-seconds", 4) as first, start_server("--processor", "tests.server.parts:Break") as second:
        yield first, second


def test_clients_share_one_batch_and_keep_their_own_tokens(server, tmp_path):
    def ask(token):
        return only(server.complete(logit_bias={token: 100}, return_token_ids=True, **slow(tmp_path / "go")))

    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(ask, range(4))
        server.wait_for(sequences_running=4)
        (tmp_path / "go").touch()
        assert [choice["token_ids"] for choice in replies] == [[token] * 250 for token in range(4)]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_its_slots(server, tmp_path, stream):
    before = server.metrics()
    with sent(server, n=2, stream=stream, **slow(tmp_path / "never")):
        server.wait_for(sampler_slots=2)
    server.wait_until_idle()
    after = server.metrics()
    assert after["generated_tokens_total"] - before["generated_tokens_total"] < 500
    assert after["requests_total 499"] == before.get("requests_total 499", 0) + 1


def test_a_slow_preparation_holds_up_nobody(server, tmp_path):
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(server.complete, processors={"gate": {"until": str(tmp_path / "go")}}, max_tokens=2, seed=1)
        server.wait_for(sequences_waiting=1)
        assert only(server.complete(**saying("abc")))["text"] == "abc"
        assert not held.done()
        (tmp_path / "go").touch()
        assert only(held.result())["notes"] == [{"gate": 0}, {"gate": 1}]


def test_a_full_queue_refuses_at_once_and_recovers(guarded_server, tmp_path):
    server = guarded_server
    with sent(server, n=2, **slow(tmp_path / "never")):
        server.wait_for(sequences_running=2)
        with sent(server, n=2):
            server.wait_for(sequences_waiting=2)
            with pytest.raises(openai.RateLimitError) as raised:
                server.complete()
            assert (raised.value.code, raised.value.response.headers["retry-after"]) == ("queue_full", "1")
            assert server.http.get("/health").status_code == 200
        server.wait_for(sequences_waiting=0, sequences_running=2)
    server.wait_until_idle()
    assert len(server.complete(n=4, max_tokens=1)["choices"]) == 4


@pytest.mark.parametrize("header", ["", "Bearer", f"Bearer {KEY[:-1]}", f"Basic {KEY}", f"Bearer é{KEY}".encode()])
def test_the_api_key_guards_the_api_but_not_the_probes(guarded_server, header):
    def status(method, path):
        return guarded_server.http.request(method, path, headers={"Authorization": header}).status_code

    assert [status("POST", path) for path in ("/v1/completions", "/v1/chat/completions")] == [401, 401]
    assert [status("GET", path) for path in ("/v1/models", "/health", "/metrics")] == [401, 200, 200]


def test_metrics_count_tokens_and_requests(server):
    before = server.metrics()
    server.complete("abc", n=2, **saying("de"))
    server.http.post("/v1/completions", json={})
    grown = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    expected = {"prompt_tokens_total": 3, "generated_tokens_total": 4, "requests_total 200": 1, "requests_total 400": 1}
    assert grown.items() >= (expected | {"first_token_seconds_count": 1, "request_seconds_count": 1}).items()


def test_sigterm_drains_and_then_ends_what_is_left(mortals, tmp_path):
    server = mortals[0]
    short = slow(tmp_path / "go") | {"max_tokens": 4}
    with streamed(server, **slow(tmp_path / "never")) as endless, streamed(server, **short) as finishing:
        server.process.send_signal(signal.SIGTERM)
        until(lambda: refuses_connections(server))
        (tmp_path / "go").touch()
        assert [only(chunk)["finish_reason"] for chunk in events(finishing.iter_lines())] == [None] * 3 + ["length"]
        assert events(endless.iter_lines())[-1]["error"]["code"] == "shutting_down"
    assert server.process.wait(120) == 0
    assert server.log.read_text() == f"Serving tiny at {server.url}\n"
    assert server.url.startswith("http://127.0.0.1:")


def refuses_connections(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", httpx.URL(server.url).port)) != 0


def test_the_engine_outlives_one_failed_step_but_not_a_broken_model(mortals, tmp_path):
    server = mortals[1]
    with pytest.raises(openai.InternalServerError, match="a step of the engine failed"):
        server.complete(processors={"break": {"passes": 1}}, ignore_eos=True)
    assert only(server.complete(**saying("abc")))["text"] == "abc"

    with streamed(server, **slow(tmp_path / "never")) as bystander:
        with pytest.raises(openai.InternalServerError, match="the engine has died"):
            server.complete(processors={"break": {"passes": 99}}, ignore_eos=True)
        assert events(bystander.iter_lines())[-1]["error"]["code"] == "engine_dead"
    assert server.http.get("/health").status_code == server.http.post("/v1/completions").status_code == 503
    server.process.terminate()
    assert server.process.wait(120) == 1
    assert "planted" in server.log.read_text()


def test_start_up_errors_come_before_the_model_is_loaded(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        for flags, words in [([], f"port {port}"), (["--api-key", ""], "--api-key"), (["--host", ""], "--host")]:
            with pytest.raises(SystemExit, match="1"):
                main(["serve", "no/model", "--port", port, *flags])
            assert words in capsys.readouterr().err
