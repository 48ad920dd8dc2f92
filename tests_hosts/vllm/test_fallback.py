"""What `Worker` cannot do, and its back ends for a GPU as far as a CPU can run them."""

from types import SimpleNamespace

import pytest
from vllm.exceptions import VLLMValidationError

from logitsmith import InvalidRequest, SamplingParams
from logitsmith.hosts.vllm import search
from tests_hosts import expected
from tests_hosts.expected import PROMPTS, logged
from tests_hosts.vllm import engines
from tests_hosts.vllm.both_routes import CHECKED, GREEDY


def test_the_stock_sampler_stays_and_processors_still_run(tiny, log):
    settings = {"processors": expected.NAMES}
    with engines.running(tiny, engines.WORKER, settings, logprobs_mode="raw_logits") as engine:
        assert log == ["logitsmith keeps vLLM's own sampler, because logprobs_mode is raw_logits"]
        assert type(engine.runner.sampler).__module__.startswith("vllm.")
        assert engine.tokens([[1]], CHECKED | {"max_tokens": 3}) == [expected.tokens([1], CHECKED)[:3]]
        with pytest.raises(VLLMValidationError, match="needs a server with LOGITSMITH_VALKEY_URL"):
            engine.tokens([[1]], {"extra_args": logged("r")})


def test_speculation_falls_back(tiny, host, log):
    if host != "v1":
        pytest.skip("on a CPU, only the V1 runner can draft without a second model")
    route = {"worker_cls": engines.WORKER["worker_cls"]}
    drafting = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
    with engines.running(tiny, route, {}, speculative_config=drafting) as engine:
        (message,) = log
        assert "because speculative decoding is on; its processors and telemetry are off" in message
        assert engine.tokens(PROMPTS, GREEDY) == [expected.tokens(PROMPTS[0], GREEDY)]


@pytest.mark.parametrize(
    ("options", "device", "reason"),
    [
        ({"runner": "pooling"}, "cpu", "this is a pooling model"),
        ({}, "cuda", "on a GPU it is opt-in: set LOGITSMITH_BACKEND"),
        ({}, "cpu", "has a layout that logitsmith does not know"),
    ],
)
def test_the_reason_is_logged_once(tiny, log, options, device, reason):
    from vllm.engine.arg_utils import EngineArgs

    from logitsmith.hosts.vllm.worker.worker import take_over

    config = EngineArgs(tiny, dtype="float32", max_model_len=64, **options).create_engine_config()
    config.device_config.device_type = device
    assert take_over(SimpleNamespace(sampler=object()), config) is None
    (message,) = log
    assert reason in message


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"runner": "pooling"}, "Pooling models do not support custom logits processors"),
        ({"return_sampling_mask": True, "logprobs_mode": "processed_logprobs"}, "not support custom logits processors"),
    ],
)
def test_where_vllm_takes_no_logits_processor_only_the_worker_starts(tiny, host, log, options, message):
    if host == "v1" and "return_sampling_mask" in options:
        pytest.skip("only the V2 runner has sampling masks")
    with pytest.raises(ValueError, match=message), engines.running(tiny, engines.WORKER, {}, **options):
        pass
    with engines.running(tiny, {"worker_cls": engines.WORKER["worker_cls"]}, {}, **options):
        assert "its processors and telemetry are off" in log[-1]


def test_a_watermark_is_kept_or_the_request_is_refused(tiny, host, log):
    if host == "v1":
        pytest.skip("only the V2 runner has a watermark")
    with engines.running(tiny, engines.WORKER, {}, watermark_config={"key": 1, "context_width": 1}) as engine:
        assert log == ["logitsmith keeps vLLM's own sampler, because vLLM's watermark is on"]
        # The key and the token before decide a watermarked token, so seeds that agree on the first agree on the rest.
        first = {"processors": {"golden_token_injector": {"expected_token_ids": [7]}}, "typical_p": 0.99}
        marked = [{"seed": seed, "max_tokens": 4, "extra_args": {"logitsmith": first}} for seed in (1, 2)]
        outputs = engine.tokens([[1]] * 4, *marked, *(each | {"watermarking": False} for each in marked))
        assert outputs[0] == outputs[1] and outputs[2] != outputs[3]

        drawn_by_us = {"max_tokens": 2, "seed": 1, "extra_args": {"logitsmith": {"mirostat": 2}}}
        with pytest.raises(VLLMValidationError, match="watermark would be lost"):
            engine.tokens([[1]], drawn_by_us)
        assert len(engine.tokens([[1]], drawn_by_us | {"watermarking": False})[0]) == 2
        with pytest.raises(InvalidRequest, match="a search cannot run with vLLM's watermark"):
            search(engine.llm, "a", SamplingParams(search={"method": "smc"}))


def test_a_gpu_back_end_serves_the_worker(tiny, host):
    backend = "triton" if host == "latest" else "portable"
    with engines.running(tiny, engines.WORKER, {"processors": expected.NAMES, "backend": backend}) as engine:
        fields = [CHECKED | {"max_tokens": 3}, GREEDY | {"repetition_penalty": 2, "max_tokens": 3, "logprobs": 2}]
        assert engine.tokens(PROMPTS, *fields) == list(map(expected.tokens, PROMPTS, fields))
        assert type(engine.runner.sampler._worker_step._sampler._backend).__name__ == f"{backend.title()}Backend"
