"""Two tensor-parallel ranks, each a process with a sampler of its own."""

import pytest
import torch

from logitsmith import SamplingParams
from logitsmith.hosts.vllm import search
from logitsmith.telemetry import read_jsonl
from tests.hosts.parts import obeys_checksum
from tests_hosts import expected
from tests_hosts.expected import PROMPTS, logged
from tests_hosts.vllm import engines


@pytest.mark.parametrize("route", [engines.PROCESSORS, engines.WORKER], ids=["Processors", "Worker"])
def test_ranks_agree_on_unseeded_draws_and_one_writes(tiny, tmp_path, route):
    """Each rank feeds its half of the model the token that it drew, so any difference would show in the statistics."""
    settings = {"processors": expected.NAMES, "telemetry_file": str(tmp_path / "records.jsonl")}
    fields = [{"presence_penalty": 0.5, "extra_args": logged(str(row), checksum=1)} for row in range(len(PROMPTS))]
    with engines.running(tiny, route, settings, tensor_parallel_size=2) as engine, engine.preempting():
        outputs = engine.tokens(PROMPTS, *fields)
        traces = sorted(read_jsonl(settings["telemetry_file"]), key=lambda trace: trace.req_id)
        (found,) = search(engine.llm, [1], SamplingParams(search={"method": "mh", "moves": 1}, max_tokens=4))[0].choices
    assert found.score == pytest.approx(expected.log_p([1], found.token_ids), abs=1e-3)
    assert all(map(obeys_checksum, PROMPTS, outputs))
    for prompt, output, trace in zip(PROMPTS, outputs, traces, strict=True):
        entropy = torch.special.entr(expected.logits(prompt, output).softmax(1)).sum(1)
        assert trace.entropy == pytest.approx(entropy.numpy(), abs=1e-3)
