import pytest
import torch
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams

from tests.hosts.parts import EOS, VOCAB
from tests.hosts.request_table import ours
from tests_hosts import expected
from tests_hosts.expected import PROMPTS, check_log, logged
from tests_hosts.vllm import engines
from tests_hosts.vllm.both_routes import GREEDY, BothRoutes

FULL = {"temperature": 0.8, "top_p": 0.95, "min_p": 0.02, "repetition_penalty": 1.1, "frequency_penalty": 0.2}


@pytest.fixture(scope="module")
def engine(tiny, valkey, is_async):
    settings = {"processors": expected.NAMES, "valkey_url": valkey.url}
    with engines.running(tiny, engines.WORKER, settings, is_async=is_async) as engine:
        yield engine


class TestRoute(BothRoutes):
    pass


def test_seeded_tokens_are_those_of_our_sampler(engine):
    fields = [
        FULL | {"seed": 1, "logit_bias": {5: 4.0}},
        {"seed": 2, "top_k": 20, "allowed_token_ids": list(range(0, VOCAB, 2))},
        {"seed": 3, "presence_penalty": 2} | ours(penalty_last_n=3, xtc_probability=0.5),
        {"seed": 4, "min_tokens": 8, "logit_bias": {EOS: 100}},
    ]
    with engine.preempting():
        assert engine.tokens(PROMPTS, *fields) == list(map(expected.tokens, PROMPTS, fields))


def test_bad_words_from_both_sides_apply(engine):
    a, b, c = engine.llm.get_tokenizer().encode("abc")
    fields = GREEDY | {"logit_bias": {a: 90, b: 60, c: 30}, "bad_words": ["a"], "max_tokens": 2}
    assert engine.tokens([[1]], fields | ours(bad_words_ids=[[b]])) == [[c, c]]


@pytest.mark.parametrize("neighbour", [{}, {"logprob_token_ids": [3, 4]}], ids=["ours", "beside vLLM's"])
def test_logprobs_are_raw_and_ranked(engine, neighbour):
    fields = FULL | {"seed": 1, "max_tokens": 3}
    counts = [0, 3] if not neighbour else [3]
    outputs = engine.complete([[1], [1], [1]], *(fields | {"logprobs": count} for count in counts), fields | neighbour)
    tokens = expected.tokens([1], fields)
    assert all(output.token_ids == tokens for output in outputs)
    for at, row in enumerate(expected.logits([1], tokens).log_softmax(1)):
        ranks = row.argsort(descending=True).argsort() + 1
        for output in outputs[-1:] if neighbour else outputs[:-1]:
            listed = output.logprobs[at]
            assert [entry.logprob for entry in listed.values()] == pytest.approx(row[list(listed)].tolist(), abs=1e-4)
            assert listed[tokens[at]].rank == ranks[tokens[at]]
        if not neighbour:
            assert outputs[1].logprobs[at].keys() == {tokens[at], *torch.topk(row, 3).indices.tolist()}


def test_statistics_are_raw_under_a_bias_and_penalties(engine, valkey):
    fields = FULL | {"logit_bias": {5: 9.0}, "allowed_token_ids": [4, 5, 6], "max_tokens": 3}
    (output,) = engine.tokens([[1]], fields | {"extra_args": logged("raw")})
    check_log(valkey, "raw", [1], output, 0.8)


def test_vllms_grammar_still_applies(engine, host):
    if host != "v1":
        pytest.skip("vLLM's own mask kernel does not run under Triton's interpreter")
    (output,) = engine.complete([[1]], {"structured_outputs": StructuredOutputsParams(choice=["yes", "no"])})
    assert output.text in ("yes", "no")


def test_a_plain_request_that_we_cannot_serve_is_refused(engine):
    with pytest.raises(VLLMValidationError, match="allowed_token_ids"):
        engine.tokens([[1]], {"allowed_token_ids": [1], **ours(bad_words_ids=[[1]])})


def test_finished_requests_leave_nothing_behind(engine):
    engine.tokens([[1]] * 3, *[{"max_tokens": 2}] * 3)
    engine.tokens([[1]], {"max_tokens": 1})
    assert len(engine.runner.sampler._worker_step._sampler) <= 1
