"""Where a host cannot keep a processor's records or show it the raw logits, it says so."""

import pytest

from logitsmith import InvalidRequest, SamplingParams
from logitsmith.hosts.common import preemption
from logitsmith.hosts.transformers import LogitsAdapter, decode
from tests.hosts.fake_vllm.api import VLLMValidationError
from tests.hosts.parts import EOS
from tests.hosts.request_table import LONG, ours

UNSURE = {"confidence_stop": {"threshold": 99, "window": 3}}


@pytest.mark.parametrize("fields", [{"logit_bias": {1: 2}}, {"repetition_penalty": 1.1}, {"min_tokens": 2}])
def test_the_plug_in_refuses_an_observer_of_logits_that_vllm_has_changed(start_vllm, fields):
    engine = start_vllm("Processors", "V2")
    with pytest.raises(VLLMValidationError, match=f"confidence_stop: .* changed by vLLM's {next(iter(fields))}"):
        engine.tokens(LONG, ours(**UNSURE) | fields)
    assert len(engine.tokens(LONG, ours(mirostat=2) | fields | {"max_tokens": 3, "seed": 1})[0]) == 3


def test_the_worker_applies_those_itself(start_vllm):
    (output,) = start_vllm("Worker", "V2").tokens(LONG, ours(**UNSURE) | {"logit_bias": {1: 99}})
    assert output == [1, 1, 1, EOS]


def test_the_plug_in_fails_a_reader_of_raw_logits_that_vllm_has_changed(start_vllm, caplog):
    fields = ours(processors={"raw_runner_up": {}}) | {"logit_bias": {1: 2}}
    assert start_vllm("Processors", "V1").tokens(LONG, fields) == [[EOS]]
    assert "raw_logits needs the model's own logits" in caplog.text


def test_the_plug_in_refuses_an_observer_whose_tokens_vllm_may_choose(start_vllm):
    with pytest.raises(VLLMValidationError, match="thinking_token_budget"):
        start_vllm("Processors", "V2").tokens(LONG, ours(mirostat=2) | {"thinking_token_budget": 2})


def test_a_request_whose_records_were_dropped_fails(start_vllm, caplog, monkeypatch):
    monkeypatch.setattr(preemption, "MAX_RECORD_BYTES", 0)
    (output,) = start_vllm("Processors", "V1").tokens(LONG, ours(mirostat=2) | {"seed": 1}, preempt_at=[2])
    assert output[2:] == [EOS] and "records were lost" in caplog.text


@pytest.mark.parametrize("fields", [{"mirostat": 2}, {"after_thinking": {"temperature": 0}}])
@pytest.mark.parametrize(
    ("options", "cause"),
    [({"num_beams": 2}, "beams"), ({"prompt_lookup_num_tokens": 2}, "assisted"), ({"do_sample": False}, "is greedy")],
)
def test_the_adapter_refuses_a_call_that_its_own_draw_would_change(tiny, letters, fields, options, cause):
    input_ids = letters("abab", return_tensors="pt").input_ids
    adapter = LogitsAdapter(SamplingParams(**fields), input_ids, tokenizer=letters)
    with pytest.raises(InvalidRequest, match=cause):
        tiny.generate(input_ids, logits_processor=[adapter], max_new_tokens=3, **options)


def test_decode_reports_the_reason(tiny, inputs):
    params = [SamplingParams(seed=1, **UNSURE), SamplingParams(seed=1), SamplingParams(stop_token_ids=range(EOS))]
    options = {"sampling_params": params, "max_new_tokens": 5, "return_dict_in_generate": True}
    output = tiny.generate(**inputs, custom_generate=decode, **options)
    assert output.stop_reasons == ["low_confidence", None, output.details[2][0].token_id]
