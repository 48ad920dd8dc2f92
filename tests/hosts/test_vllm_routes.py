"""What holds through `Processors` and through `Worker`, on both runners of the stand-in."""

import importlib.util
import sys

import pytest
import torch

from logitsmith import SamplingParams
from logitsmith.telemetry import read_jsonl
from tests.hosts.fake_vllm import stages
from tests.hosts.fake_vllm.api import VLLMValidationError
from tests.hosts.fake_vllm.install import running
from tests.hosts.parts import EOS, PROCESSORS, VOCAB, obeys_checksum, tokenizer_with_end
from tests.hosts.request_table import LONG, REFUSED_IN_VLLM

GREEDY = {"temperature": 0, "max_tokens": 6}
CHECKED = GREEDY | {"extra_args": {"checksum": True}}
OLD_PLUG_IN = "tests.hosts.old_plug_in:CountByMaxTokens"

each_route = pytest.mark.parametrize("route", ["Processors", "Worker"])
each_runner = pytest.mark.parametrize("runner", ["V1", "V2"])


def logged(req_id, **more):
    return {"extra_args": {"req_id": req_id, "entropy": True, **more}}


@each_route
@each_runner
def test_a_fault_ends_only_its_request(start_vllm, caplog, route, runner):
    failing = GREEDY | {"extra_args": {"fail_at": '{"position": 2}'}}
    unborn = GREEDY | {"extra_args": {"fail_at": {"position": -1}}}
    fields = [failing, failing | {"ignore_eos": True}, unborn, CHECKED]
    outputs = start_vllm(route, runner).tokens(LONG, *fields)
    assert [outputs[0][2:], outputs[1][2:], outputs[2]] == [[EOS], [EOS] * 4, [EOS]]
    assert len(outputs[3]) == 6 and obeys_checksum(LONG[3], outputs[3])
    log = [record.getMessage() for record in caplog.records if record.name == "vllm.logitsmith"]
    causes = [message for message in log if message.startswith("a request is forced to EOS")]
    assert any("'fail_at' failed: RuntimeError: as asked" in cause for cause in causes)
    assert any("cannot fail before it starts" in cause for cause in causes)


@each_route
@each_runner
def test_a_failed_request_that_ignores_eos_stays_failed_across_a_preemption(start_vllm, route, runner):
    fields = GREEDY | {"extra_args": {"fail_at": {"position": 2}}, "ignore_eos": True}
    (output,) = start_vllm(route, runner).tokens(LONG, fields, preempt_at=[4])
    assert output[2:] == [EOS] * 4


@each_route
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        *REFUSED_IN_VLLM,
        (logged("r"), "needs a server with LOGITSMITH_VALKEY_URL"),
    ],
)
def test_a_bad_request_is_refused_in_the_front_end(start_vllm, route, fields, message):
    with pytest.raises(VLLMValidationError, match=message):
        start_vllm(route, "V2").tokens(LONG, fields)


@pytest.mark.parametrize(
    ("options", "n", "message"), [({}, 2, "needs n=1"), ({"drafts": 2}, 1, "speculative decoding")]
)
def test_a_req_id_that_cannot_be_logged_is_refused(start_vllm, tmp_path, options, n, message):
    engine = start_vllm("Worker", "V2", {"telemetry_file": str(tmp_path / "log.jsonl")}, **options)
    with pytest.raises(VLLMValidationError, match=message):
        engine.tokens(LONG, logged("r") | {"n": n})


@each_route
@pytest.mark.parametrize(
    ("settings", "message"),
    [({"procesors": []}, "bad setting"), ({"processors": ["tests.hosts.parts:Absent"]}, "cannot load the processor")],
)
def test_a_bad_setting_stops_the_start(start_vllm, route, settings, message):
    with pytest.raises(ValueError, match=message):
        start_vllm(route, "V1", settings)


@each_route
@each_runner
@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_each_token_has_one_record_when_the_reply_comes(start_vllm, tmp_path, route, runner, is_async):
    path, (letter,) = tmp_path / "log.jsonl", tokenizer_with_end().encode("a")
    spelling = GREEDY | {"logit_bias": {letter: 100}}
    fields = [
        {"seed": 1, "max_tokens": 6} | logged("0", checksum=True),
        GREEDY | {"ignore_eos": True} | logged("1"),
        spelling | {"stop": ["aaa"]} | logged("2"),
        spelling | {"stop_token_ids": [letter], "min_tokens": 3} | logged("3"),
        GREEDY,
    ]
    engine = start_vllm(route, runner, {"telemetry_file": str(path)}, is_async=is_async)
    outputs = engine.tokens([*LONG, [1]], *fields, preempt_at=[2])[:4]
    traces = sorted(read_jsonl(path), key=lambda trace: trace.req_id)
    assert list(map(len, outputs)) == [6, 6, 3, 4]
    assert [(trace.start, len(trace)) for trace in traces] == [(0, len(output)) for output in outputs]
    for row in range(4 if route == "Worker" else 2):  # `Processors` gets its logits after vLLM's bias
        logits = stages.logits_after(LONG[row] + outputs[row][:at] for at in range(len(outputs[row])))
        assert traces[row].entropy == pytest.approx(torch.special.entr(logits.softmax(1)).sum(1).numpy(), abs=1e-3)
        assert traces[row].token_ids.tolist() == (outputs[row] if route == "Worker" else [-1] * 6)


@each_route
@pytest.mark.parametrize(("runner", "has_v1"), [("V1", True), ("V2", True), ("V2", False)])
def test_an_old_plug_in_is_given_vllms_own_objects(start_vllm, route, runner, has_v1):
    settings = {"processors": [OLD_PLUG_IN, *PROCESSORS], "alias_v1": not has_v1}
    engine, counting = start_vllm(route, runner, settings, has_v1=has_v1), {"extra_args": {"count": True}}
    fields = [counting | {"max_tokens": 3}, CHECKED, counting | GREEDY]
    first, checked, last = engine.tokens(LONG, *fields, preempt_at=[2])
    assert first == [(LONG[0][-1] + 3 * count) % EOS for count in range(1, 4)]
    assert last == [(LONG[2][-1] + 6 * count) % EOS for count in range(1, 7)]
    assert obeys_checksum(LONG[1], checked)
    with pytest.raises(VLLMValidationError, match="CountByMaxTokens: count must be true"):
        engine.tokens(LONG, {"extra_args": {"count": "three"}})


@pytest.mark.parametrize(
    ("options", "message"),
    [({"has_v1": False}, "set LOGITSMITH_ALIAS_V1=1"), ({"drafts": 2}, "cannot run with speculative decoding")],
)
def test_an_old_plug_in_that_cannot_run_stops_the_start(start_vllm, options, message):
    with pytest.raises(ValueError, match=message):
        start_vllm("Processors", "V2", {"processors": [OLD_PLUG_IN]}, **options)


@each_route
@each_runner
def test_an_images_placeholders_are_left_out_of_the_prompt(start_vllm, llm, route, runner):
    (result,) = llm.generate([5, 6], SamplingParams(**CHECKED, repetition_penalty=2))
    prompt, fields = [5, VOCAB, VOCAB + 1000, 6], CHECKED | {"repetition_penalty": 2}
    assert start_vllm(route, runner).tokens([prompt], fields, preempt_at=[2]) == [result.choices[0].token_ids]


def test_the_stand_in_leaves_no_module_behind():
    def modules():
        return {name: module for name, module in sys.modules.items() if "vllm" in name.split(".")}

    before, spec = modules(), importlib.util.find_spec("vllm")
    with running("Worker", "V1"):
        assert importlib.util.find_spec("vllm") != spec
    assert (modules(), importlib.util.find_spec("vllm")) == (before, spec)
