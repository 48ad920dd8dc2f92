"""The server with its sinks: a real Valkey, and a file."""

import pytest

from logitsmith.telemetry import read_valkey
from tests.server.replies import joined, only
from tests.valkey_server import ValkeyServer


def logged(req_id):
    return {"vllm_xargs": {"req_id": req_id, "entropy": True, "normalization_constants": True}, "ignore_eos": True}


@pytest.fixture(scope="module")
def rig(start_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("telemetry")
    with ValkeyServer(folder) as valkey:
        flags = ["--valkey-url", valkey.url, "--valkey-prefix", "p:", "--telemetry-file", folder / "records.jsonl"]
        with start_server(*flags) as server:
            yield server, valkey, folder / "records.jsonl"


@pytest.mark.parametrize("stream", [False, True])
def test_records_are_stored_before_the_reply(rig, stream):
    server, valkey, file = rig
    reply = server.chat(n=2, max_tokens=5, stats=True, stream=stream, **logged(f"r{stream}"))
    for choice in joined(reply) if stream else reply["choices"]:
        trace = read_valkey(valkey.url, f"r{stream}", choice=choice["index"], prefix="p:")
        assert trace.entropy.tolist() == pytest.approx([stats["entropy"] for stats in choice["token_stats"]])
        assert (len(trace.entropy), choice["telemetry_lost"]) == (5, 0)
    assert f"r{stream}" in file.read_text()


def test_only_a_logged_request_is_marked_and_it_gets_no_stats_unasked(rig):
    server = rig[0]
    assert "telemetry_lost" not in only(server.complete(max_tokens=1))
    assert "token_stats" not in only(server.complete(max_tokens=1, **logged("plain")))


def test_generation_goes_on_without_valkey_and_the_loss_is_marked(rig):
    server, valkey, _ = rig
    valkey.stop()
    reply = server.complete(max_tokens=5, **logged("lost"))
    valkey.start()
    assert (reply["usage"]["completion_tokens"], only(reply)["telemetry_lost"]) == (5, 5)
    assert server.metrics()["telemetry_lost_records_total"] == 5
    assert only(server.complete(max_tokens=5, **logged("back")))["telemetry_lost"] == 0
