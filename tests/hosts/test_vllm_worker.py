"""What `Worker` adds to `Processors`, and what it leaves to vLLM's sampler."""

import pytest

from logitsmith import SamplingParams
from tests.hosts.fake_vllm import stages
from tests.hosts.fake_vllm.api import VLLMValidationError
from tests.hosts.parts import EOS, obeys_checksum
from tests.hosts.request_table import LONG

SEEDED = {"seed": 1, "temperature": 0.8, "top_p": 0.95, "repetition_penalty": 1.1, "max_tokens": 4}

pytestmark = pytest.mark.parametrize("runner", ["V1", "V2"])


def our_tokens(llm, prompt, fields):
    return llm.generate(prompt, SamplingParams(**fields))[0].choices[0].token_ids


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "vllm.logitsmith"]


@pytest.mark.parametrize("neighbour", [{}, {"logprob_token_ids": [3, 4]}], ids=["ours", "scored by vLLM"])
def test_logprobs_are_raw_and_ranked(start_vllm, llm, runner, neighbour):
    fields = [SEEDED | {"logprobs": 0}, SEEDED | {"logprobs": 3}, SEEDED | neighbour]
    outputs = start_vllm("Worker", runner).complete(LONG[:1] * 3, *fields, preempt_at=[2])
    tokens = our_tokens(llm, LONG[0], SEEDED)
    assert [output.token_ids for output in outputs] == [tokens] * 3
    for at, token in enumerate(tokens):
        (row,) = stages.logits_after([LONG[0] + tokens[:at]]).log_softmax(1)
        listed = [[], row.topk(3).indices.tolist(), *neighbour.values()]
        for output, ids in zip(outputs, listed, strict=False):
            assert output.logprobs[at] == pytest.approx({each: float(row[each]) for each in (token, *ids)}, abs=1e-4)
            assert output.ranks[at] == (row >= row[token]).sum()


def test_vllm_draws_for_its_own_thinking_budget_and_for_no_neighbour(start_vllm, llm, runner):
    (stock,) = start_vllm("stock", runner).tokens(LONG, SEEDED)
    engine, budget = start_vllm("Worker", runner), SEEDED | {"thinking_token_budget": 9}
    assert engine.tokens(LONG[:1] * 2, budget, SEEDED, preempt_at=[2]) == [stock, our_tokens(llm, LONG[0], SEEDED)]
    with pytest.raises(VLLMValidationError, match="thinking_token_budget"):
        engine.tokens(LONG, budget | {"extra_args": {"checksum": 1}})


def test_a_penalty_window_applies(start_vllm, llm, runner):
    fields = {"temperature": 0, "allowed_token_ids": [1, 2, 3], "repetition_penalty": 2, "presence_penalty": 2}
    fields |= {"max_tokens": 8}
    windowed = fields | {"extra_args": {"logitsmith": {"penalty_last_n": 1}}}
    outputs = start_vllm("Worker", runner).tokens([[1], [1]], windowed, fields)
    assert outputs == [our_tokens(llm, [1], windowed), our_tokens(llm, [1], fields)]
    assert outputs[0] != outputs[1]


def test_with_no_processors_beside_it_a_bad_request_ends_at_once(start_vllm, llm, caplog, runner):
    """vLLM then repairs no placeholder in the V1 runner's lists either."""
    engine, bad = start_vllm("Worker alone", runner, is_async=True), {"extra_args": {"logitsmith": {"tpo_p": 1}}}
    assert engine.tokens(LONG, bad, SEEDED, preempt_at=[2]) == [[EOS], our_tokens(llm, LONG[1], SEEDED)]
    assert "tpo_p: unknown field" in "".join(warnings(caplog))


def test_it_says_once_why_it_falls_back_and_processors_still_run(start_vllm, caplog, runner):
    options, reason = {
        "V1": ({"logprobs_mode": "processed_logprobs"}, "logprobs_mode is processed_logprobs"),
        "V2": ({"drafts": 2}, "speculative decoding is on"),
    }[runner]
    engine = start_vllm("Worker", runner, **options)
    checked, plain = engine.tokens(LONG[:1] * 2, SEEDED | {"extra_args": {"checksum": 1}}, SEEDED)
    assert warnings(caplog) == [f"logitsmith keeps vLLM's own sampler, because {reason}"]
    assert obeys_checksum(LONG[0], checked)
    with pytest.raises(VLLMValidationError, match="needs --worker-cls"):
        engine.tokens(LONG, {"extra_args": {"logitsmith": {"penalty_last_n": 1}}})
    assert [plain] == start_vllm("stock", runner).tokens(LONG, SEEDED)


def test_it_says_what_is_lost_if_it_falls_back_with_no_processors(start_vllm, caplog, runner):
    start_vllm("Worker alone", runner, logprobs_mode="processed_logprobs")
    (message,) = warnings(caplog)
    assert "its processors and telemetry are off without --logits-processors" in message
