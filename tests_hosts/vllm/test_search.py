"""`search` on vLLM's prefix cache. `BothRoutes` has it under preemption, async scheduling and `Worker`."""

import collections
import itertools
import re
from unittest import mock

import pytest
import torch
import vllm

from logitsmith import InvalidRequest, SamplingParams
from logitsmith.hosts.vllm import search
from logitsmith.hosts.vllm.searching.messages import METHOD, TICKET_KEY
from logitsmith.hosts.vllm.shared import SharedSampler
from tests import manual
from tests.hosts import parts
from tests.hosts.parts import EOS
from tests_hosts import expected
from tests_hosts.expected import PROMPTS
from tests_hosts.vllm import engines

PROMPT = PROMPTS[0] + PROMPTS[1][:5]  # one token short of a block of the cache
SMC = {"method": "smc", "particles": 3, "block": 2}
MH = {"method": "mh", "block": 2, "moves": 1}
BEAM = {"method": "beam", "width": 2}
TOKENIZER = parts.tokenizer_with_end()


@pytest.fixture(scope="module")
def engine(tiny):
    room = {"max_num_seqs": 64, "max_num_batched_tokens": 256, "num_gpu_blocks_override": 128}
    settings = {"processors": expected.NAMES}
    with engines.running(tiny, engines.PROCESSORS, settings, enable_prefix_caching=True, **room) as engine:
        yield engine


@pytest.fixture
def llm(engine):
    """No test may leave anything in the engine or the worker."""
    yield engine.llm
    shared = SharedSampler.of(engine.runner.vllm_config, "cpu")
    assert not engine.llm.llm_engine.has_unfinished_requests()
    assert len(shared.search_jobs) == len(shared.sampler) == 0


@pytest.fixture
def only_v1(host):
    if host != "v1":
        pytest.skip("it takes too many steps for Triton's interpreter")


def test_scores_and_details_are_the_models(llm):
    shared = {"max_tokens": 3, "n": 2, "seed": 1, "top_k": 5, "repetition_penalty": 1.3, "logprobs": 2, "stats": True}
    methods = [SMC, MH, {"method": "best_of", "samples": 3}]
    results = search(llm, [PROMPT] * 3, [SamplingParams(search=each, **shared) for each in methods])
    for method, result in zip(methods, results, strict=True):
        assert result.prompt_token_ids == PROMPT and [choice.index for choice in result.choices] == [0, 1]
        for choice in result.choices:
            rows = expected.logits(PROMPT, choice.token_ids).log_softmax(1)
            log_p = rows[range(3), choice.token_ids]
            assert choice.score == pytest.approx(float(log_p.mean() if "samples" in method else log_p.sum()), abs=1e-3)
            assert [each.logprob for each in choice.details] == pytest.approx(log_p.tolist(), abs=1e-3)
            assert [list(each.top) for each in choice.details] == rows.topk(2).indices.tolist()
            entropy = torch.special.entr(rows.exp()).sum(1).tolist()
            assert [each.entropy for each in choice.details] == pytest.approx(entropy, abs=1e-3)
            assert (choice.finish_reason, choice.error) == ("length", None)


def test_beams_are_those_of_transformers(llm):
    options = {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 3, "no_repeat_ngram_size": 1}
    wanted = parts.tiny_model().generate(
        torch.tensor([PROMPT]), **options, return_dict_in_generate=True, output_scores=True
    )
    params = SamplingParams(
        search=BEAM | {"width": 3}, n=2, max_tokens=3, no_repeat_ngram_size=1, logprobs=1, stats=True
    )
    choices = search(llm, PROMPT, params)[0].choices
    assert [choice.token_ids for choice in choices] == wanted.sequences[:, len(PROMPT) :].tolist()
    assert [choice.score for choice in choices] == pytest.approx(wanted.sequences_scores.tolist(), abs=1e-3)
    assert sum(each.logprob for each in choices[0].details) / 3 == pytest.approx(choices[0].score, abs=1e-3)
    assert all(each.logprob == pytest.approx(each.logit - each.log_z) for each in choices[0].details)


def test_continuations_come_from_the_prefix_cache(llm):
    llm.reset_prefix_cache()
    outputs, step = [], llm.llm_engine.step
    params = SamplingParams(search=SMC, max_tokens=3, ignore_eos=True)
    with mock.patch.object(llm.llm_engine, "step", lambda: outputs.extend(new := step()) or new):
        assert search(llm, PROMPT, params)[0].cached_tokens == 0
    # The block holds each particle's own first token, so only that particle's earlier job can have filled it.
    assert [(len(each.prompt_token_ids), each.num_cached_tokens) for each in outputs] == [(31, 0)] * 3 + [(33, 32)] * 3


def test_smc_gives_the_models_distribution_under_a_grammar_and_masking_does_not(llm, only_v1):
    texts = ["".join(each) for size in (1, 2) for each in itertools.product("ab", repeat=size)]
    outputs = [[*TOKENIZER.encode(text), EOS] for text in texts]
    exact = torch.tensor([expected.log_p([1], output) for output in outputs]).softmax(0)
    shared = {"structured_outputs": {"regex": "[ab]{1,2}"}, "temperature": 4, "max_tokens": 3}
    params = SamplingParams(search=SMC | {"particles": 600, "block": 1}, n=128, **shared)
    results = search(llm, [[1]] * 2, [params.replace(seed=seed) for seed in range(2)])
    counts = collections.Counter(choice.text for result in results for choice in result.choices)
    found = torch.tensor([counts[text] for text in texts]) / counts.total()
    masked = [expected.distributions([1], each, shared | {"temperature": 1}) for each in outputs]
    masked = torch.stack([rows[range(len(each)), each].prod() for rows, each in zip(masked, outputs, strict=True)])
    assert counts.keys() <= set(texts)
    assert (found - exact).abs().sum() / 2 < 0.1 and (masked - exact).abs().sum() / 2 > 0.3


def test_outputs_end_by_our_rules_across_blocks(llm):
    def spelling(text, **fields):
        return SamplingParams(search=SMC | {"particles": 1}, structured_outputs={"regex": text}, max_tokens=4, **fields)

    eos = {"search": SMC | {"particles": 1}, "logit_bias": {EOS: 100}, "max_tokens": 3}
    params = [
        spelling("abcd", stop="bc"),
        spelling("ab"),
        SamplingParams(**eos, ignore_eos=True),  # EOS is also the token that ends vLLM's requests here
        SamplingParams(**eos, min_tokens=2),
        SamplingParams(search=SMC, max_tokens=4, processors={"doubt": {"stop_after": 3}}),
    ]
    choices = [result.choices[0] for result in search(llm, ["x"] * len(params), params)]
    assert [choice.text for choice in choices[:3]] == ["a", "ab", ""]
    endings = [(len(choice.token_ids), choice.finish_reason, choice.stop_reason) for choice in choices]
    stopped = [(3, "stop", "bc"), (3, "stop", None), (3, "length", None), (3, "stop", None)]
    assert endings == [*stopped, (3, "stop", "enough doubt")]


def test_a_dead_end_has_no_weight_and_a_fault_fails_only_its_prompt(llm):
    cornered = {"allowed_token_ids": [1, 2], "bad_words_ids": [[1, 1], [1, 2]], "temperature": 1000, "seed": 0}
    params = [
        SamplingParams(search=SMC | {"particles": 6}, max_tokens=2, n=4, **cornered),
        SamplingParams(search=SMC, max_tokens=2, n=2, processors={"fail_at": {"position": 1}}),
        SamplingParams(search=BEAM, max_tokens=2, allowed_token_ids=[1], no_repeat_ngram_size=1),
    ]
    alive, failed, dead = (result.choices for result in search(llm, [[5]] * 3, params))
    assert {choice.token_ids[0] for choice in alive} == {2}
    assert [(choice.finish_reason, "as asked" in choice.error) for choice in failed] == [("error", True)] * 2
    assert dead[0].error.startswith("the search found no output: no token is left")


def test_a_seed_repeats_the_search(llm, only_v1):
    params = [SamplingParams(search=MH | {"alpha": 1}, mirostat=2, max_tokens=6, seed=seed) for seed in (1, 1, 2, None)]
    first, again, *others = (result.choices[0].token_ids for result in search(llm, ["a prompt"] * 4, params))
    assert first == again and first not in others


def test_the_worker_keeps_only_the_states_of_live_paths(llm, engine, only_v1):
    jobs, sizes, step = SharedSampler.of(engine.runner.vllm_config, "cpu").search_jobs, [], llm.llm_engine.step
    with mock.patch.object(llm.llm_engine, "step", lambda: sizes.append(len(jobs)) or step()):
        search(llm, [1], SamplingParams(search=MH | {"moves": 20}, max_tokens=2))
    assert max(sizes) <= 5


def test_an_interrupt_leaves_nothing(llm):
    step = llm.llm_engine.step

    def interrupted():
        step()
        raise KeyboardInterrupt

    with mock.patch.object(llm.llm_engine, "step", interrupted), pytest.raises(KeyboardInterrupt):
        search(llm, [1], SamplingParams(search=SMC, max_tokens=4))


def test_a_token_that_vllm_changes_is_an_error(llm):
    with mock.patch("logitsmith.hosts.vllm.plugin.step.force_tokens"):
        (result,) = search(llm, [1], SamplingParams(search=SMC, max_tokens=1))
    assert "vLLM did not take the tokens" in result.choices[0].error


def test_json_can_name_no_job_and_make_no_call(llm, engine):
    fields = {"temperature": 0, "max_tokens": 1}
    assert engine.tokens([[1]], fields | {"extra_args": {TICKET_KEY: "a"}}) == [expected.tokens([1], fields)]
    with pytest.raises(TypeError, match=r"only logitsmith\.hosts\.vllm\.search"):
        llm.collective_rpc(METHOD, args=('["close"]',))


def test_the_manuals_example_runs(llm, only_v1, capsys):
    (code,) = (block for block in manual.blocks("docs/vllm.md") if "search(" in block)
    with mock.patch.object(vllm, "LLM", return_value=llm):
        exec(code, {"__name__": "__main__"})
    assert re.search(r"^ [A-Z][a-z]+\.? -\d", capsys.readouterr().out, re.MULTILINE)


def test_every_form_of_prompt(llm):
    ids, params = TOKENIZER.encode("hi"), SamplingParams(search=SMC | {"particles": 1}, max_tokens=1)
    results = search(llm, ["hi", ids, {"prompt": "hi"}, {"prompt_token_ids": ids}], params)
    assert [result.prompt_token_ids for result in results] == [ids] * 4
    assert search(llm, [], params) == []


@pytest.mark.parametrize(
    ("prompts", "fields", "message"),
    [
        ("a", {"search": None}, "search: must be set"),
        ("a", {"max_tokens": 0}, "max_tokens: must be at least 1"),
        ("a", {"prompt_logprobs": 1}, "prompt_logprobs: is not available"),
        ("a", {"search": BEAM, "mirostat": 2}, "mirostat: cannot be used with beam search"),
        ("a", {"processors": {"absent": {}}}, "must name a registered processor"),
        ("a", {"allowed_token_ids": [10**6]}, "allowed_token_ids"),
        (["a", ""], {}, r"must not be empty \(in request 1\)"),
        ([1] * 96, {}, "must leave room for output"),
        ([1, -1], {}, "must be token ids from 0"),
        ({"prompt": "a", "multi_modal_data": {}}, {}, "each key must be one of"),
        ({"prompt": "a", "output_ids": [1]}, {}, "must not have output_ids"),
        ({"messages": [{"role": "user", "content": "a"}]}, {}, "no chat template"),
    ],
)
def test_bad_input_is_refused(llm, prompts, fields, message):
    with pytest.raises(InvalidRequest, match=message):
        search(llm, prompts, SamplingParams(**{"search": SMC} | fields))


def test_an_engine_that_cannot_search_is_refused(llm):
    params, config = SamplingParams(search=SMC), llm.llm_engine.vllm_config
    with pytest.raises(InvalidRequest, match="must be logitsmith's SamplingParams"):
        search(llm, "a", vllm.SamplingParams())
    for owner, name, value, message in [
        (config.model_config, "logits_processors", None, r"needs vllm\.LLM\(\.\.\., logits_processors="),
        (config, "speculative_config", object(), "cannot run with speculative decoding"),
        (llm.llm_engine, "has_unfinished_requests", lambda: True, "has unfinished requests"),
    ]:
        with mock.patch.object(owner, name, value), pytest.raises(InvalidRequest, match=message):
            search(llm, "a", params)
