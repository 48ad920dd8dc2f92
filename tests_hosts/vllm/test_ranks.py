"""Two tensor-parallel ranks, each a process with a sampler of its own."""

import pytest
import torch

from logitsmith import SamplingParams
from logitsmith.hosts.vllm import search
from logitsmith.telemetry import read_jsonl
from tests.hosts.parts import EOS, obeys_checksum
from tests_hosts import expected
from tests_hosts.expected import PROMPTS, logged
from tests_hosts.vllm import engines, one_rank

CHECKED = {"temperature": 0, "max_tokens": 5, "extra_args": {"checksum": 1}}


@pytest.fixture(scope="module", params=["Processors", "Worker"])
def route(request):
    return request.param


@pytest.fixture(scope="module")
def records(tmp_path_factory, route):
    return tmp_path_factory.mktemp(route) / "records.jsonl"


@pytest.fixture(scope="module")
def engine(tiny, records, route):
    settings = {"processors": [*expected.NAMES, *one_rank.NAMES], "telemetry_file": str(records)}
    classes = engines.WORKER if route == "Worker" else engines.PROCESSORS
    with engines.running(tiny, classes, settings, tensor_parallel_size=2) as engine:
        yield engine


def checked(**processors):
    return CHECKED | {"extra_args": {"checksum": 1, **processors}}


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("position", [None, 2], ids=["in prepare", "in a step"])
def test_a_fault_on_one_rank_never_corrupts_the_text(engine, route, rank, position):
    """`Worker` follows the first rank, so only a fault there ends the request. With `Processors` any does."""
    failing = checked(fail_on_rank={"rank": rank, "position": position})
    output, ignoring, neighbour = engine.tokens(PROMPTS, failing, failing | {"ignore_eos": True}, CHECKED)
    wanted = [expected.tokens(prompt, CHECKED) for prompt in PROMPTS[:3]]
    assert neighbour == wanted[2]
    if route == "Worker" and rank == 1:
        assert [output, ignoring] == wanted[:2]
    else:
        kept = position or 0
        assert [output, ignoring] == [[*wanted[0][:kept], EOS], wanted[1][:kept] + [EOS] * (5 - kept)]


def test_a_processor_that_differs_between_ranks_never_corrupts_the_text(engine, route):
    (output,) = engine.tokens(PROMPTS, {"temperature": 0, "max_tokens": 5, "extra_args": {"say_rank": 1}})
    rest = expected.tokens([*PROMPTS[0], 0], {"temperature": 0, "max_tokens": 4})
    assert output == [0, *(rest if route == "Worker" else [EOS])]


def test_ranks_agree_on_unseeded_draws_and_one_writes(engine, records):
    """Each rank feeds its half of the model the token that it drew, so any difference would show in the statistics."""
    engine.tokens(PROMPTS, checked(fail_on_rank={"rank": 1, "position": None}))  # which must not shift its seeds
    fields = [{"presence_penalty": 0.5, "extra_args": logged(str(row), checksum=1)} for row in range(len(PROMPTS))]
    with engine.preempting():
        outputs = engine.tokens(PROMPTS, *fields)
        traces = sorted(read_jsonl(records), key=lambda trace: trace.req_id)
        (found,) = search(engine.llm, [1], SamplingParams(search={"method": "mh", "moves": 1}, max_tokens=4))[0].choices
    assert found.score == pytest.approx(expected.log_p([1], found.token_ids), abs=1e-3)
    assert [len(output) for output in outputs] == [10] * len(PROMPTS)
    assert all(map(obeys_checksum, PROMPTS, outputs))
    for prompt, output, trace in zip(PROMPTS, outputs, traces, strict=True):
        entropy = torch.special.entr(expected.logits(prompt, output).softmax(1)).sum(1)
        assert trace.entropy == pytest.approx(entropy.numpy(), abs=1e-3)
