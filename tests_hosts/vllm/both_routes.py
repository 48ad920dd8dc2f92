"""What holds through `Processors` and through `Worker`. Each one's module brings its own `engine`."""

import pytest
from vllm.exceptions import VLLMValidationError

from logitsmith import LLM, SamplingParams
from logitsmith.hosts.vllm import search
from tests.hosts.parts import EOS, byte_tokenizer, obeys_checksum
from tests.hosts.request_table import (
    REFUSED_IN_VLLM,
    REQUESTS,
    SEEDED_CONTROLS,
    by_name,
    ours,
    outcome_in_vllm,
    outcomes_in_llm,
)
from tests_hosts import expected
from tests_hosts.expected import PROMPTS, check_log, logged

GREEDY = {"temperature": 0}
CHECKED = GREEDY | {"extra_args": {"checksum": True}}


class BothRoutes:
    def test_a_search_survives_chunking_and_preemption(self, engine):
        """A greedy search has one output, so any record or token that a continuation loses will show."""
        shared = GREEDY | {"max_tokens": 7, "frequency_penalty": 1, "repetition_penalty": 1.2}
        fields = [shared | {"processors": {name: {}}} for name in ("doubt", "checksum", "doubt")]
        methods = [{"method": "smc", "particles": 1, "block": 6}] * 2 + [{"method": "mh", "block": 7, "moves": 1}]
        params = [SamplingParams(**each, search=method, seed=1) for each, method in zip(fields, methods, strict=True)]
        with engine.preempting():
            results = search(engine.llm, PROMPTS[1:], params)
        for prompt, each, result in zip(PROMPTS[1:], fields, results, strict=True):
            (choice,) = result.choices
            assert choice.token_ids == expected.tokens(prompt, each)
            assert choice.score == pytest.approx(expected.log_p(prompt, choice.token_ids), abs=1e-3)

    def test_greedy_tokens_survive_chunking_and_preemption(self, engine):
        fields = [
            CHECKED,
            GREEDY,
            CHECKED | {"repetition_penalty": 1.5, "frequency_penalty": 1, "logit_bias": {7: 3}},
            GREEDY | ours(no_repeat_ngram_size=1, processors={"checksum": {}}),
        ]
        with engine.preempting():
            outputs = engine.tokens(PROMPTS, *fields)
        assert outputs == list(map(expected.tokens, PROMPTS, fields))
        assert obeys_checksum(PROMPTS[0], outputs[0])

    def test_the_table_of_requests_gives_what_it_gives_in_llm(self, engine, tiny, host):
        llm, worker_cls = LLM(tiny, processors=expected.NAMES), engine.runner.vllm_config.parallel_config.worker_cls
        where = "Worker" if worker_cls.startswith("logitsmith") else "Processors", "V1" if host == "v1" else "V2"

        def compare(requests):
            outputs = engine.complete([each.prompt for each in requests], *(each.vllm_fields for each in requests))
            outcomes = [outcome_in_vllm(*pair, *where) for pair in zip(requests, outputs, strict=True)]
            outcomes, reference = by_name(requests, outcomes), by_name(requests, outcomes_in_llm(llm, requests))
            assert outcomes == {name: reference[name] for name in outcomes}

        # On a CPU, the V1 runner's own sampler dies if a seeded prompt is read in chunks.
        alone = [each for each in REQUESTS if "seed" in each.fields and where == ("Processors", "V1")]
        with engine.preempting():
            compare([each for each in REQUESTS if each not in alone])
        for request in alone:
            compare([request._replace(prompt=request.prompt[:8])])

    @pytest.mark.parametrize("each", SEEDED_CONTROLS, ids=lambda each: each.name)
    def test_a_control_gives_the_same_tokens_when_its_own_request_is_preempted(self, engine, each):
        prompts = [each.prompt[-8:]]  # never read in chunks, of which the V1 runner's own sampler dies with a seed
        unbroken = engine.tokens(prompts, each.vllm_fields)
        with engine.preempting_after(2):
            assert engine.tokens(prompts, each.vllm_fields) == unbroken

    def test_a_fault_ends_only_its_request(self, engine, log):
        failing = GREEDY | {"extra_args": {"fail_at": {"position": 2}}, "max_tokens": 4}
        unborn = GREEDY | {"extra_args": {"fail_at": {"position": -1}}}
        outputs = engine.tokens(PROMPTS, failing, failing | {"ignore_eos": True}, CHECKED | {"max_tokens": 4}, unborn)
        assert [output[2:] for output in outputs[:2]] == [[EOS], [EOS, EOS]]
        assert outputs[2:] == [expected.tokens(PROMPTS[2], CHECKED)[:4], [EOS]]
        assert "'fail_at' failed: RuntimeError: as asked" in "".join(log)
        assert "cannot fail before it starts" in "".join(log)

    def test_each_token_has_its_record_when_the_reply_comes(self, engine, valkey):
        fields = [{"temperature": 0.5, "extra_args": logged(f"r{row}", checksum=1)} for row in range(3)]
        with engine.preempting():
            outputs = engine.tokens(PROMPTS, *fields, {"temperature": 0.5, "extra_args": logged("r3")})
        for row, output in enumerate(outputs):
            check_log(valkey, f"r{row}", PROMPTS[row], output, 0.5)

    def test_no_record_follows_a_stop_and_a_key_can_be_used_again(self, engine, valkey):
        letters = byte_tokenizer().encode("abcdefgh")
        spelling = GREEDY | {"extra_args": logged("again", logitsmith={"no_repeat_ngram_size": 1})}
        neighbour = GREEDY | {"max_tokens": 6}  # keeps the engine stepping
        for prompt in ([1, 2], [3]):
            output = expected.tokens(prompt, spelling)
            stop = {"stop_token_ids": [output[2]]}
            assert engine.tokens([prompt, letters], spelling | stop, neighbour)[0] == output[:3]
            check_log(valkey, "again", prompt, output[:3])
        spelt = GREEDY | {"allowed_token_ids": letters[:1], "stop": ["aaa"], "extra_args": logged("again")}
        assert engine.tokens([[1], letters], spelt, neighbour)[0] == letters[:1] * 3
        assert valkey.client.llen("logitsmith:again") == 3

    @pytest.mark.parametrize(
        ("fields", "message"),
        [
            *REFUSED_IN_VLLM,
            ({"extra_args": logged("")}, "printable characters"),
            ({"extra_args": logged("r"), "n": 2}, "needs n=1"),
        ],
    )
    def test_a_bad_request_is_refused_in_the_front_end(self, engine, fields, message):
        with pytest.raises(VLLMValidationError, match=message):
            engine.tokens(PROMPTS, fields)
