"""Requests on which every host must agree with `LLM`. The live vLLM tests send them too."""

import json
from typing import Any, NamedTuple

import numpy as np

from logitsmith import SamplingParams
from tests.hosts.parts import END, EOS, VOCAB, tokenizer_with_end

LENGTH = 6  # `max_tokens`, where a request sets none
# Each is longer than a step's budget, and its output crosses into a second block of the cache.
LONG = [np.random.default_rng(seed).integers(END, size=29).tolist() for seed in range(4)]

_TOKENIZER = tokenizer_with_end()
_VLLM_FIELDS = {
    *("allowed_token_ids", "logit_bias", "repetition_penalty", "frequency_penalty", "presence_penalty"),
    *("temperature", "top_k", "top_p", "min_p", "seed"),
    *("min_tokens", "max_tokens", "stop", "stop_token_ids", "ignore_eos", "skip_special_tokens"),
}


class Outcome(NamedTuple):
    """A request's output as `LLM` reports it, with no padding and no EOS that stands for something else."""

    token_ids: list[int]
    finish_reason: str


class Request(NamedTuple):
    name: str
    prompt: list[int]
    fields: dict[str, Any]
    length: int = LENGTH  # of its output
    finish_reason: str = "length"
    ends_by_our_rule: bool = False  # a processor's stop or a special token's text, for which a host is handed EOS
    vllm_draws_on: tuple[str, ...] = ()  # the runners on which `Processors` leaves its seed to vLLM's stream

    @property
    def params(self):
        return SamplingParams(**{"max_tokens": LENGTH} | self.fields)

    @property
    def vllm_fields(self):
        theirs = {name: value for name, value in self.fields.items() if name in _VLLM_FIELDS}
        ours = {name: value for name, value in self.fields.items() if name not in _VLLM_FIELDS}
        return {"max_tokens": LENGTH, **theirs, "extra_args": {"logitsmith": json.dumps(ours)} if ours else None}


def ours(**fields):
    return {"extra_args": {"logitsmith": json.dumps(fields)}}


def outcome_in_vllm(request, output, route, runner):
    """A plug-in can end a request only by forcing EOS, so a failure and a stop that vLLM lacks each leave one."""
    token_ids, finish_reason = list(output.token_ids), output.finish_reason
    if route == "Processors" and runner in request.vllm_draws_on:
        return None
    if request.finish_reason != "error" and not request.ends_by_our_rule:
        return Outcome(token_ids, finish_reason)
    if (token_ids[-1], finish_reason) != (EOS, "stop"):
        return Outcome(token_ids, "was not forced to EOS")
    return Outcome(token_ids[:-1], request.finish_reason)


def outcomes_in_llm(llm, requests):
    results = llm.generate([request.prompt for request in requests], [request.params for request in requests])
    return [Outcome(result.choices[0].token_ids, result.choices[0].finish_reason) for result in results]


def by_name(requests, outcomes):
    """For a comparison that names what differs. An outcome of None is that of a request which is not compared."""
    return {request.name: outcome for request, outcome in zip(requests, outcomes, strict=True) if outcome}


def _greedy(**fields):
    return {"temperature": 0, **fields}


def _saying(text, **fields):
    return _greedy(processors={"golden_token_injector": {"expected_token_ids": _TOKENIZER.encode(text)}}, **fields)


def _failing_at(position, **fields):
    return _greedy(processors={"fail_at": {"position": position}}, **fields)


_CHECKED = {"processors": {"checksum": {}}}
_PENALTIES = {"repetition_penalty": 1.5, "frequency_penalty": 0.5}
_FURTHER_SAMPLER = {"temperature": 1.5, "typical_p": 0.8, "top_p": 0.9}
_LOOP = {"max_pattern_size": 2, "min_count": 2}
_THINKING = {"thinking_start": "(", "thinking_end": ")"}
_A, _B, _C = _TOKENIZER.encode("abc")

REQUESTS = [
    Request("a stateful processor", LONG[0], _greedy(**_CHECKED)),
    Request("penalties and a bias", LONG[1], _greedy(**_CHECKED, **_PENALTIES, logit_bias={7: 3})),
    Request("a seed, a further sampler and top-p", LONG[2], {"seed": 1, **_FURTHER_SAMPLER, **_CHECKED}),
    Request("a seed and penalties", LONG[3], {"seed": 2, **_PENALTIES, **_CHECKED}, vllm_draws_on=("V2",)),
    Request("a seed alone", [1], {"seed": 3, "top_k": 20}, vllm_draws_on=("V1", "V2")),
    Request("a seed and a random sampler", [2], {"seed": 4, "top_p": 0.95, "xtc_probability": 0.5}),
    Request("nothing of ours", [3], _greedy()),
    Request("a built-in ban", [4], _greedy(no_repeat_ngram_size=1, allowed_token_ids=list(range(8)))),
    Request("max_tokens", [5], _greedy(**_CHECKED, max_tokens=2), 2),
    Request("EOS", [6], _saying("a<eos>b"), 2, "stop"),
    Request("an ignored EOS", [6], _saying("a<eos>bcde", ignore_eos=True)),
    Request(
        "EOS after min_tokens", [7], _greedy(min_tokens=3, logit_bias={EOS: 50}, no_repeat_ngram_size=1), 4, "stop"
    ),
    Request("a stop token", [8], _saying("abcabc", stop_token_ids=[_C]), 3, "stop"),
    Request("a stop string", [9], _saying("abcabc", stop=["x", "ca"]), 4, "stop"),
    Request("a stop string that starts in the prompt", [_A], _saying("bcabca", stop=["ab"]), 4, "stop"),
    Request("a stop string before min_tokens", [9], _saying("abcabc", stop=["b"], min_tokens=2), 5, "stop"),
    Request("a part of a special token", [10], _saying("a<end>b<cd", stop=["<"]), 4, "stop"),
    Request("a stop string around a special token", [10], _saying("ca<end>bcc", stop=["ab"]), 4, "stop"),
    Request("a special token as text", [10], _saying("a<end>b<cd", stop=["<"], skip_special_tokens=False), 2, "stop"),
    Request("a special token's whole text", [11], _saying("ab<end>cde", stop=["<end>"]), 3, "stop", True),
    Request(
        "a special token's whole text before min_tokens",
        [11],
        _saying("a<end>b<end>cd", stop=["<end>"], min_tokens=2),
        4,
        "stop",
        True,
    ),
    Request("a processor that raises", [12], _failing_at(3), 3, "error"),
    Request("a processor that raises at once", [13], _failing_at(0), 0, "error"),
    Request("no token left", [14], _greedy(allowed_token_ids=[_A, _B], no_repeat_ngram_size=1), 2, "error"),
    Request("a record", LONG[0], _greedy(processors={"doubt": {}})),
    Request("a record and a seed", LONG[1], {"seed": 5, "top_p": 0.9, "processors": {"doubt": {}}}),
    Request("a processor's stop", LONG[2], _greedy(processors={"doubt": {"stop_after": 4}}), 4, "stop", True),
    Request("raw logits after truncation", LONG[3], {"seed": 6, "top_k": 3, "processors": {"raw_runner_up": {}}}),
    Request("mirostat", LONG[0], {"seed": 7, **_PENALTIES, "mirostat": 2, "mirostat_tau": 2, "mirostat_eta": 1}),
    Request("mirostat after XTC", LONG[1], {"seed": 8, "xtc_probability": 0.5, "mirostat": 2, "mirostat_eta": 1}),
    Request("adaptive-p", LONG[2], {"seed": 9, "min_p": 0.05, "adaptive_target": 0.1, "adaptive_decay": 0.2}),
    Request(
        "a confidence stop", LONG[3], {"seed": 10, "confidence_stop": {"threshold": 99, "window": 5}}, 5, "stop", True
    ),
    Request("a loop", LONG[0], _saying("cababc", repetition_detection=_LOOP), 5, "stop", True),
    Request(
        "a loop before min_tokens", [15], _saying("aaaaab", repetition_detection=_LOOP, min_tokens=4), 4, "stop", True
    ),
    Request(
        "a loop in thinking",
        [*LONG[1][1:], *_TOKENIZER.encode("(")],
        {"seed": 11, "logit_bias": {_A: 50}, "repetition_detection": _LOOP, **_THINKING},
        5,
        "stop",
        True,
    ),
    Request(
        "settings after thinking",
        [*LONG[2][1:], *_TOKENIZER.encode("(")],
        _greedy(seed=12, thinking_token_budget=2, after_thinking={"temperature": 2, "top_k": 50}, **_THINKING),
    ),
]

_NEED_RECORDS_OR_SETTINGS = {"mirostat", "adaptive_target", "confidence_stop", "repetition_detection", "after_thinking"}
SEEDED_CONTROLS = [
    each for each in REQUESTS if "seed" in each.fields and _NEED_RECORDS_OR_SETTINGS & each.fields.keys()
]

# vLLM's fields of requests that its front end must refuse on either route, each with a part of the message.
REFUSED_IN_VLLM = [
    (ours(top_n_sigma=-1), "top_n_sigma: must be at least"),
    (ours(tpo_p=1), "tpo_p: unknown field"),
    (ours(top_p=0.5), "is applied by vLLM"),
    (ours(structured_outputs={"regex": "a", "finish_in_budget": True}), "has no lenient or finish_in_budget"),
    (ours(search={"method": "beam"}), "call logitsmith.hosts.vllm.search"),
    (ours(prediction="a"), "only in logitsmith's own engine"),
    (ours(stats=True), "cannot be returned through vLLM"),
    (ours(return_sampling_mask=True), "cannot be returned through vLLM"),
    (ours(edited_by="nothing"), "unknown field"),
    (ours(repetition_detection=_LOOP) | {"ignore_eos": True}, "only with EOS"),
    (ours(bad_words_ids=[[VOCAB]]), "bad_words_ids"),
    (ours(processors={"absent": {}}), "must name a registered processor"),
    ({"extra_args": {"logitsmith": "{"}}, "extra_args.logitsmith"),
    ({"extra_args": {"fail_at": '{"position": "soon"}'}}, "extra_args.fail_at.position"),
]
