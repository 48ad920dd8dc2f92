"""The normaliser log, in a real server that is also stopped, frozen and restarted."""

import pytest
import torch

from logitsmith import Sampler, SamplingParams
from logitsmith.telemetry import JsonLinesSink, ValkeySink, read_jsonl, read_valkey
from tests.telemetry.parts import advance, assert_stats, logged
from tests.valkey_server import ValkeyServer, find_server


def run(sampler, req_id, length, **options):
    sampler.add("run", logged(req_id), **options)
    advance(sampler, ["run"], range(length))
    return sampler.finish("run")


def warnings(caplog):
    return [record.message for record in caplog.records if record.name == "logitsmith.telemetry"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"normalization_constants": True, "entropy": 1}, [2.407606, 4.142932, 0.832396]),
        ({"normalization_constants": 1, "entropy": False}, [2.407606, 4.142932, 0.0]),
        ({"entropy": True}, [0.0, 0.0, 0.832396]),
    ],
)
def test_an_existing_reader_finds_its_format_and_can_use_the_key_again(valkey, make_telemetry, flags, expected):
    sampler = Sampler(3, telemetry=make_telemetry(ValkeySink(valkey.url, prefix="")))
    for length in (3, 2):
        sampler.add("a", SamplingParams(temperature=0.5, extra_args={"req_id": "é 1", "other": [1], **flags}))
        for _ in range(length):
            sampler.step(torch.tensor([[2.0, 1.0, 0.0]]), ["a"])
        assert sampler.finish("a") == 0
        items = [[float(number) for number in item.split(",")] for item in valkey.client.lrange("é 1", 0, -1)]
        assert items == [pytest.approx(expected, abs=1e-5)] * length
        valkey.client.delete("é 1")


def test_keys_have_a_prefix_a_suffix_and_an_expiry(valkey, make_sampler):
    sampler = make_sampler(ValkeySink(valkey.url, ttl=500))
    assert (run(sampler, 7, 2), run(sampler, 7, 3, choice=2)) == (0, 0)
    assert sorted(valkey.client.keys()) == ["logitsmith:7", "logitsmith:7:2"]
    assert all(0 < valkey.client.ttl(key) <= 500 for key in valkey.client.keys("*"))
    assert_stats(read_valkey(valkey.url, "7", choice=2, delete=True), range(3))
    assert len(read_valkey(valkey.url, "7", choice=2)) == 0


@pytest.mark.parametrize("length", [0, 2])
def test_a_list_that_nobody_deleted_is_replaced(valkey, make_sampler, length):
    sampler = make_sampler(ValkeySink(valkey.url))
    assert (run(sampler, "x", 5), run(sampler, "x", length)) == (0, 0)
    assert valkey.client.llen("logitsmith:x") == length


def test_a_preemption_before_the_first_token_is_no_new_run(valkey, make_sampler, caplog):
    sampler = make_sampler(ValkeySink(valkey.url))
    sampler.add("run", logged("x"))
    sampler.remove("run")
    assert (run(sampler, "x", 2), warnings(caplog)) == (0, [])


def test_other_data_is_never_overwritten(valkey, make_sampler, caplog):
    sampler = make_sampler(ValkeySink(valkey.url, prefix=""))
    valkey.client.set("taken", "theirs")
    assert [run(sampler, req_id, 2) for req_id in ("taken", "free", "taken")] == [2, 0, 2]
    assert (valkey.client.get("taken"), valkey.client.ttl("taken")) == ("theirs", -1)
    assert len(warnings(caplog)) == 1


def test_of_two_live_requests_with_one_key_the_older_is_marked(valkey, make_sampler, path):
    sampler = make_sampler(ValkeySink(valkey.url), JsonLinesSink(path))
    for name in ("old", "new"):
        sampler.add(name, logged("x"))
    tokens = advance(sampler, ["old"], [50])
    advance(sampler, ["new"], [0])
    sampler.remove("old")
    sampler.add("old", logged("x"), output_ids=tokens)
    advance(sampler, ["new", "old"], [1, 2])
    assert (sampler.finish("new"), sampler.finish("old")) == (0, 3)
    assert_stats(read_valkey(valkey.url, "x"), range(3))
    assert [len(trace) for trace in read_jsonl(path)] == [3, 3]


@pytest.mark.parametrize(("while_down", "after"), [(0, 0), (0, 2), (2, 0), (2, 2), (2500, 0)])
def test_after_a_restart_the_whole_list_is_written_again(valkey, make_sampler, caplog, while_down, after):
    sampler = make_sampler(ValkeySink(valkey.url))
    sampler.add("a", logged("x"))
    advance(sampler, ["a"], range(3))
    assert sampler.flush()
    valkey.stop()
    advance(sampler, ["a"], range(3, 3 + while_down))
    assert sampler.flush() == (not while_down)
    valkey.start()
    advance(sampler, ["a"], range(3 + while_down, 3 + while_down + after))
    assert sampler.finish("a") == sampler.telemetry.lost == 0
    assert_stats(read_valkey(valkey.url, "x"), range(3 + while_down + after))
    assert len(warnings(caplog)) == bool(while_down)


@pytest.mark.parametrize(("down", "up"), [("stop", "start"), ("freeze", "thaw")])
def test_an_outage_is_counted_and_logged_once_and_then_over(valkey, make_sampler, path, caplog, down, up):
    sampler = make_sampler(ValkeySink(valkey.url), JsonLinesSink(path), deadline=0.3)
    sampler.add("a", logged("x"))
    sampler.add("b", logged("survivor"))
    advance(sampler, ["a", "b"], range(2))
    getattr(valkey, down)()
    advance(sampler, ["a", "b"], range(2, 5))
    assert (sampler.finish("a"), run(sampler, "y", 4), sampler.telemetry.lost) == (5, 4, 9)
    assert not sampler.flush()
    assert sum("cannot reach Valkey at 127.0.0.1" in message for message in warnings(caplog)) == 1
    getattr(valkey, up)()
    sampler.telemetry.logs.deadline = 30
    assert (run(sampler, "x", 3), sampler.finish("b"), sampler.telemetry.lost) == (0, 0, 9)
    assert_stats(read_valkey(valkey.url, "x"), range(3))
    assert_stats(read_valkey(valkey.url, "survivor"), range(5))


def test_replies_stop_waiting_for_the_deadline_once_an_outage_is_older_than_it(valkey, make_sampler):
    sampler = make_sampler(ValkeySink(valkey.url), deadline=0.1)
    valkey.stop()
    assert run(sampler, "x", 2) == 2
    sampler.telemetry.logs.deadline = 3000
    sampler.add("a", logged("y"))
    advance(sampler, ["a"], [0])
    assert sampler.finish_later("a").wait(30)


def test_a_password_is_used_and_never_logged(tmp_path, make_sampler, caplog):
    with ValkeyServer(tmp_path, "--requirepass", "right-word") as server:
        right, wrong = (server.url.replace("//", f"//:{word}@") for word in ("right-word", "wrong-word"))
        assert run(make_sampler(ValkeySink(right)), "x", 2) == 0
        assert run(make_sampler(ValkeySink(wrong), deadline=0.2), "x", 2) == 2
    assert "cannot reach" in caplog.text
    assert "-word" not in caplog.text


@pytest.mark.parametrize(
    "url",
    ["127.0.0.1:1", "redis://127.0.0.1:1?sokcet=1", *(f"valkey://:{key}@127.0.0.1:1" for key in ("xyz/a", "[xyz]"))],
)
def test_a_bad_url_is_refused_at_once(url):
    with pytest.raises(ValueError, match="the Valkey URL must look like") as refused:
        ValkeySink(url)
    assert "xyz" not in str(refused.value)


def test_the_reader_names_a_list_of_something_else(valkey):
    valkey.client.rpush("logitsmith:x", "1,2")
    with pytest.raises(ValueError, match="is not a normaliser log"):
        read_valkey(valkey.url, "x", delete=True)
    assert valkey.client.exists("logitsmith:x")


@pytest.mark.parametrize(("required", "outcome"), [("", pytest.skip.Exception), ("1", pytest.fail.Exception)])
def test_without_a_server_tests_skip_unless_one_is_required(monkeypatch, required, outcome):
    monkeypatch.setenv("LOGITSMITH_REQUIRE_VALKEY", required)
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    with pytest.raises(outcome, match="no valkey-server"):
        find_server()
