"""What `Processors` hands back to vLLM, whose own stages then act on it."""

import pytest
import torch

from logitsmith import Sampler, SamplingParams
from tests.hosts.fake_vllm import stages
from tests.hosts.fake_vllm.api import VLLMValidationError
from tests.hosts.parts import EOS, PROCESSORS, VOCAB, obeys_checksum
from tests.hosts.request_table import LONG


def ours(**fields):
    return {"extra_args": {"logitsmith": fields}}


def our_distributions(prompt, output, fields):
    sampler = Sampler(VOCAB, eos_token_ids=[EOS], processors=PROCESSORS)
    sampler.add(0, SamplingParams(**fields), prompt_ids=prompt)
    logits = stages.logits_after(prompt + output[:at] for at in range(len(output)))
    return sampler.probabilities(logits, [0], drafts={0: output[:-1]})


def drawn_from(output):
    """vLLM's own account of each token's distribution."""
    return torch.tensor([[step[token] for token in range(VOCAB)] for step in output.logprobs]).exp()


@pytest.mark.parametrize(("runner", "drafts"), [("V1", 0), ("V2", 0), ("V2", 2)])
def test_vllm_draws_from_our_distribution(start_vllm, runner, drafts):
    """The first two need only edited logits. The others need the final distribution."""
    fields = [
        {"temperature": 0.7, "top_p": 0.8, "min_p": 0.05, "extra_args": {"checksum": 1}},
        {"temperature": 1.3, "top_k": 9, "logit_bias": {7: 3}} | ours(no_repeat_ngram_size=1),
        {"temperature": 1.6, "top_k": 40, "min_p": 0.01} | ours(typical_p=0.6),
        {"temperature": 0.8} | ours(top_n_sigma=1.5, dynatemp_range=0.5),
        {"temperature": 2.0, "extra_args": {"top_two": 1}},
    ]
    engine = start_vllm("Processors", runner, logprobs_mode="processed_logprobs", drafts=drafts)
    asking = [each | {"logprobs": VOCAB, "max_tokens": 5} for each in fields]
    for output, each in zip(engine.complete([*LONG, [1]], *asking, preempt_at=[2]), fields, strict=True):
        wanted = our_distributions(output.prompt, output.token_ids, each)
        torch.testing.assert_close(drawn_from(output), wanted, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("runner", "fields"),
    [
        ("V1", {"presence_penalty": 1, "extra_args": {"checksum": 1}}),
        ("V1", {"top_p": 0.9} | ours(typical_p=0.5)),
        ("V2", {"top_p": 0.9} | ours(typical_p=0.5)),
        ("V2", {"min_p": 0.05, "temperature": 0.5} | ours(temperature_last=True)),
    ],
)
def test_we_draw_where_vllms_later_stages_would_change_the_distribution(start_vllm, llm, runner, fields):
    fields = fields | {"seed": 1, "max_tokens": 6}
    engine = start_vllm("Processors", runner, logprobs_mode="processed_logprobs")
    (output,) = engine.complete(LONG, fields | {"logprobs": VOCAB}, preempt_at=[2])
    assert output.token_ids == llm.generate(LONG[0], SamplingParams(**fields))[0].choices[0].token_ids
    assert drawn_from(output).count_nonzero(1).tolist() == [1] * 6


def test_a_processor_follows_accepted_drafts_and_not_rejected_ones(start_vllm):
    engine = start_vllm("Processors", "V2", drafts=3)
    fields = {"temperature": 0, "max_tokens": 20, "extra_args": {"checksum": 1}}
    outputs = engine.tokens(LONG, *[fields] * 4, preempt_at=[7])
    assert engine.runner.accepted_drafts and engine.runner.rejected_drafts
    assert list(map(len, outputs)) == [20] * 4 and all(map(obeys_checksum, LONG, outputs))


@pytest.mark.parametrize("runner", ["V1", "V2"])
def test_a_request_that_does_not_opt_in_is_left_to_vllm(start_vllm, runner):
    plain = {"seed": 1, "top_p": 0.9, "presence_penalty": 1, "max_tokens": 6}
    others = {"extra_args": {"someone_elses": object, "top_n_sigma": -1, "req_id": "with no sink"}}
    checked = {"max_tokens": 2, "extra_args": {"checksum": 1}}  # these leave rows and slots for the others to take
    outputs = start_vllm("Processors", runner).tokens([[1]] * 8, *[checked] * 3, *[plain | others] * 5, preempt_at=[3])
    assert outputs[3:] == start_vllm("stock", runner).tokens([[1]], plain) * 5


def test_what_needs_the_worker_says_so(start_vllm):
    with pytest.raises(VLLMValidationError, match="needs --worker-cls"):
        start_vllm("Processors", "V1").tokens(LONG, ours(penalty_last_n=4))
