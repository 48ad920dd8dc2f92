"""vLLM adds its watermark as it draws a token, so a request whose tokens we draw must go without it, or be refused."""

import sys
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from logitsmith import Processor
from tests.hosts.fake_vllm import api
from tests.hosts.fake_vllm.api import VLLMValidationError
from tests.hosts.parts import EOS, PROCESSORS
from tests.hosts.request_table import LONG, ours

DRAWN_BY_US = [
    ("a processor that observes tokens", ours(mirostat=2)),
    ("a processor that observes tokens", {"extra_args": {"doubt": 1}}),
    ("a sampler that vLLM lacks, together with top_p", {"top_p": 0.9} | ours(typical_p=0.5)),
    ("a sampler that vLLM lacks, together with top_p or min_p", {"min_p": 0.1} | ours(temperature_last=True)),
]
SHORT = {"max_tokens": 3, "seed": 1}


class Cooler(Processor):
    name = "cooler"

    def edit(self, history, edits):
        edits.set(temperature=0.5)


@dataclass
class SamplingParams(api.SamplingParams):
    watermarking: bool | None = None


@pytest.fixture
def start_marking(start_vllm, monkeypatch):
    def start(route="Processors", *, enforce=False):
        monkeypatch.setattr(api.VllmConfig, "watermark_config", SimpleNamespace(enforce=enforce), raising=False)
        engine = start_vllm(route, "V2", {"processors": [*PROCESSORS, Cooler]})
        sys.modules["vllm"].SamplingParams = SamplingParams
        return engine

    return start


@pytest.mark.parametrize("route", ["Processors", "Worker"])
@pytest.mark.parametrize(("cause", "fields"), DRAWN_BY_US)
def test_a_request_that_we_would_draw_for_is_refused_unless_it_opts_out(start_marking, route, cause, fields):
    engine = start_marking(route)
    with pytest.raises(VLLMValidationError, match=f"watermarking: .* for {cause}.*set watermarking to false"):
        engine.tokens(LONG, fields)
    assert len(engine.tokens(LONG, fields | SHORT | {"watermarking": False})[0]) == 3


def test_no_request_can_opt_out_of_an_enforced_watermark(start_marking):
    with pytest.raises(VLLMValidationError, match="the server enforces it"):
        start_marking(enforce=True).tokens(LONG, ours(mirostat=2) | {"watermarking": False})


@pytest.mark.parametrize("temperature", [0, 1])
def test_sampling_after_thinking_is_refused_even_if_the_thinking_is_greedy(start_marking, temperature):
    with pytest.raises(VLLMValidationError, match=r"watermarking: .* for after_thinking"):
        start_marking().tokens(LONG, ours(after_thinking={"temperature": 0.5}) | {"temperature": temperature})


def test_requests_that_vllm_draws_for_and_greedy_ones_are_served(start_marking):
    fields = [
        {"top_p": 0.9, "presence_penalty": 1, "extra_args": {"checksum": 1}},
        {"top_k": 9} | ours(typical_p=0.5),
        {"temperature": 0, "extra_args": {"doubt": 1}},
    ]
    outputs = start_marking(enforce=True).tokens(LONG, *(each | SHORT for each in fields))
    assert list(map(len, outputs)) == [3] * 3


def test_a_processor_that_sets_parameters_fails_its_request(start_marking, caplog):
    """No check can know of that before the step."""
    engine, fields = start_marking(), SHORT | {"extra_args": {"cooler": 1}}
    assert len(engine.tokens(LONG, fields | {"watermarking": False})[0]) == 3
    assert engine.tokens(LONG, fields) == [[EOS]]
    assert "watermark would be lost" in caplog.text
