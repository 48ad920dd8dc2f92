"""Telemetry through `LLM`, and through the command line."""

import json
import runpy
from pathlib import Path

import pytest
import torch

from logitsmith import LLM, InvalidRequest, SamplingParams
from logitsmith.cli import main
from logitsmith.telemetry import JsonLinesSink, ValkeySink, read_jsonl, read_valkey
from tests.engine.tiny import drain, random_prompts, save_model
from tests.leaks import assert_idle
from tests.telemetry.parts import Gate, assert_stats, logged

STATS = ("logit", "entropy", "log_z", "log_z_temperature")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return str(folder), save_model(folder)


def logits_of(model, prompt_ids, token_ids):
    with torch.no_grad():
        return model(torch.tensor([prompt_ids + token_ids[:-1]])).logits[0, len(prompt_ids) - 1 :]


def test_records_match_the_models_logits_under_chunked_prefill_and_preemption(tiny, valkey, path, make_telemetry):
    telemetry = make_telemetry(ValkeySink(valkey.url), JsonLinesSink(path))
    llm = LLM(tiny[0], prefill_tokens=7, kv_cache_tokens=96, telemetry=telemetry)
    each = [logged(name, n=2, max_tokens=24, temperature=0.7, top_p=0.9, seed=1) for name in "abc"]
    results = llm.generate(random_prompts(20, 3, 30), each)
    assert llm._engine.counts().preemptions
    traces = {(trace.req_id, trace.choice): trace for trace in read_jsonl(path)}
    for name, result in zip("abc", results, strict=True):
        for choice in result.choices:
            assert (choice.telemetry_lost, traces[name, choice.index].token_ids.tolist()) == (0, choice.token_ids)
            logits = logits_of(tiny[1], result.prompt_token_ids, choice.token_ids)
            assert_stats(traces[name, choice.index], logits, 0.7)
            assert_stats(read_valkey(valkey.url, name, choice=choice.index), logits, 0.7)
    assert len(path.read_text().splitlines()) == sum(map(len, traces.values()))
    assert_idle(llm._engine)


def test_a_reply_waits_for_its_records_and_no_other_request_does(tiny, valkey, make_telemetry):
    engine = LLM(tiny[0], telemetry=make_telemetry(ValkeySink(valkey.url)))._engine
    valkey.freeze()
    engine.submit(engine.request("a", logged("x", max_tokens=2, ignore_eos=True), "logged"))
    engine.submit(engine.request("a", SamplingParams(max_tokens=10, ignore_eos=True), "plain"))
    deltas = [delta for _ in range(12) for delta in engine.step()]
    assert [(delta.request_id, delta.telemetry_lost) for delta in deltas if delta.finish_reason] == [("plain", None)]
    valkey.thaw()
    (last,) = drain(engine)
    assert (last.finish_reason, last.telemetry_lost, len(read_valkey(valkey.url, "x"))) == ("length", 0, 2)


def test_generation_goes_on_when_valkey_stops_and_the_reply_is_marked(tiny, valkey, make_telemetry):
    llm = LLM(tiny[0], telemetry=make_telemetry(ValkeySink(valkey.url), deadline=0.2))
    stream = llm.stream("a", logged("x", max_tokens=6, ignore_eos=True))
    next(stream)
    valkey.stop()
    assert [delta.telemetry_lost for delta in stream] == [None] * 4 + [6]
    assert llm._engine.sampler.telemetry.lost == 6


@pytest.mark.parametrize("end", [lambda engine: engine.abort("a"), lambda engine: engine.reset("fault")])
@pytest.mark.parametrize("max_tokens", [2, 9])
def test_abort_and_reset_do_not_wait_and_mark_what_is_not_yet_stored(tiny, make_telemetry, end, max_tokens):
    engine = LLM(tiny[0], telemetry=make_telemetry(gate := Gate()))._engine
    engine.submit(engine.request("a", logged("x", max_tokens=max_tokens, ignore_eos=True), "a"))
    assert not any(delta.finish_reason for _ in range(2) for delta in engine.step())
    (last,) = end(engine)
    gate.opened.set()
    assert last.telemetry_lost == 2
    assert_idle(engine)


def test_a_bad_req_id_is_refused_before_anything_runs(tiny, path, make_telemetry):
    with pytest.raises(InvalidRequest, match=r"extra_args\.req_id"):
        LLM(tiny[0], telemetry=make_telemetry(JsonLinesSink(path))).generate("a", logged(""))


@pytest.fixture
def generate(tiny, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main(["generate", tiny[0], "--max-tokens", "4", "--seed", "1", "--telemetry-deadline", "30", *args])
        out, err = capsys.readouterr()
        return ended.value.code, [json.loads(line) for line in out.splitlines()], err

    return run


def test_the_command_logs_every_prompt_with_the_numbers_of_its_reply(generate, tiny, valkey, path):
    sinks = "--valkey-url", valkey.url, "--valkey-prefix", "", "--telemetry-file", str(path)
    status, results, _ = generate("-p", "one", "-p", "two", "--stats", *sinks)
    assert (status, [result["req_id"] for result in results]) == (0, ["prompt-1", "prompt-2"])
    for result, trace in zip(results, read_jsonl(path), strict=True):
        (choice,) = result["choices"]
        assert choice["telemetry_lost"] == 0
        assert choice["token_stats"] == [{name: getattr(trace, name)[at] for name in STATS} for at in range(4)]
        logits = logits_of(tiny[1], result["prompt_token_ids"], choice["token_ids"])
        assert_stats(read_valkey(valkey.url, result["req_id"], prefix=""), logits)


def test_a_line_is_logged_under_its_own_req_id_or_else_its_key(generate, path):
    lines = [{"prompt": "a", "extra_args": {"req_id": "mine"}}, {"prompt": "b"}]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    status, results, _ = generate("--input", "in.jsonl", "--telemetry-file", str(path))
    results.sort(key=lambda result: result["line"])
    assert (status, "token_stats" in results[0]["choices"][0]) == (0, False)
    names = [trace.req_id for trace in read_jsonl(path)]
    assert names == [result["req_id"] for result in results] == ["mine", results[1]["key"]]


def test_the_command_reports_a_loss_and_keeps_its_results(generate, valkey):
    valkey.stop()
    status, (result,), err = generate("-p", "a", "--json", "--valkey-url", valkey.url, "--telemetry-deadline", "0.1")
    assert (status, result["choices"][0]["telemetry_lost"]) == (0, 4)
    assert "4 telemetry records were lost" in err


def test_one_file_cannot_take_both_results_and_telemetry(generate):
    status, _, err = generate("--input", "in.jsonl", "--output", "x.jsonl", "--telemetry-file", "./x.jsonl")
    assert (status, err) == (1, "error: --output and --telemetry-file must be different files\n")


def test_telemetry_does_not_go_to_a_file_named_dash(generate):
    status, _, err = generate("-p", "a", "--telemetry-file", "-")
    assert (status, "must name a file" in err, Path("-").exists()) == (1, True, False)


def test_best_of_n_ranks_by_the_entropy_of_the_models_logits(tiny):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "best_of_n.py"))
    result = example["best_of_n"](LLM(tiny[0]), "hi", n=4, max_tokens=6, seed=1)
    logits = [logits_of(tiny[1], result.prompt_token_ids, choice.token_ids) for choice in result.choices]
    entropies = [torch.distributions.Categorical(logits=rows.double()).entropy().mean().item() for rows in logits]
    assert [choice.score for choice in result.choices] == pytest.approx(entropies, abs=1e-4)
    assert entropies == sorted(set(entropies))
