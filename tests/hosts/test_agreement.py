"""The same requests give the same tokens in every host.

A host is a function from requests to their outcomes, with None for a request that it cannot take or does not draw.
"""

import functools
import itertools
import tempfile

import pytest
import torch

from logitsmith import LLM, Sampler, SamplingParams
from logitsmith.hosts.transformers import LogitsAdapter, decode
from logitsmith.text.stops import StopChecker
from tests import manual
from tests.hosts import parts
from tests.hosts.fake_vllm.install import running
from tests.hosts.parts import EOS, PROCESSORS
from tests.hosts.request_table import (
    LENGTH,
    LONG,
    REQUESTS,
    SEEDED_CONTROLS,
    Outcome,
    Request,
    by_name,
    outcome_in_vllm,
    outcomes_in_llm,
)

MODEL, TOKENIZER = parts.tiny_model(), parts.tokenizer_with_end()
LEFT_TO_GENERATE = {"stop", "min_tokens", "max_tokens", "ignore_eos"}
OBSERVING = {"mirostat", "adaptive_target", "confidence_stop", "repetition_detection"}


def in_cramped_llm(requests):
    """Its cache holds four long prompts, and none of their outputs."""
    with tempfile.TemporaryDirectory() as folder:
        MODEL.save_pretrained(folder)
        TOKENIZER.save_pretrained(folder)
        llm = LLM(folder, kv_cache_tokens=128, prefill_tokens=48, processors=PROCESSORS, seed=0)
        deltas = list(llm.stream([each.prompt for each in requests], [each.params for each in requests]))
    assert one_has_waited([delta.request_id for delta in deltas]), "no request was preempted"
    grouped = [[delta for delta in deltas if delta.request_id == index] for index in range(len(requests))]
    return [Outcome([token for delta in own for token in delta.token_ids], own[-1].finish_reason) for own in grouped]


def one_has_waited(turns):
    """Whether a request had two turns between two of another's. A running one has a turn in every step."""
    for request in set(turns):
        own = [index for index, turn in enumerate(turns) if turn == request]
        if any(len(set(turns[start:end])) < end - start for start, end in itertools.pairwise(own)):
            return True
    return False


def padded(requests):
    return TOKENIZER.pad({"input_ids": [request.prompt for request in requests]}, return_tensors="pt")


def in_decode(requests):
    inputs = padded(requests)
    options = {"sampling_params": [each.params for each in requests], "tokenizer": TOKENIZER, "processors": PROCESSORS}
    output = MODEL.generate(
        **inputs, custom_generate=decode, max_new_tokens=50, return_dict_in_generate=True, **options
    )
    rows = zip(output.sequences[:, inputs.input_ids.shape[1] :], output.details, output.finish_reasons, strict=True)
    return [Outcome(tokens[: len(details)].tolist(), reason) for tokens, details, reason in rows]


def in_logits_adapter(requests):
    repeatable = [each for each in requests if each.params.temperature == 0 or OBSERVING & each.fields.keys()]
    taken = [each for each in repeatable if LEFT_TO_GENERATE.isdisjoint(each.fields)]
    inputs, params = padded(taken), [SamplingParams(**request.fields) for request in taken]
    adapter = LogitsAdapter(params, inputs.input_ids, inputs.attention_mask, tokenizer=TOKENIZER, processors=PROCESSORS)
    output = MODEL.generate(**inputs, logits_processor=[adapter], max_new_tokens=LENGTH, do_sample=True)
    outcomes = {
        taken[row].name: outcome_in_generate(tokens, params[row].stop_token_ids, row, adapter)
        for row, tokens in enumerate(output[:, inputs.input_ids.shape[1] :].tolist())
    }
    return [outcomes.get(request.name) for request in requests]


def outcome_in_generate(tokens, stop_token_ids, row, adapter):
    """The first EOS ends a row. It is the row's own, unless it was forced after a failure or a stop."""
    if EOS not in tokens:
        return Outcome(tokens, "length")
    before = tokens[: tokens.index(EOS)]
    if row in adapter.errors or row in adapter.stop_reasons:
        return Outcome(before, "error" if row in adapter.errors else "stop")
    return Outcome(before if before and before[-1] in stop_token_ids else [*before, EOS], "stop")


def in_vllm(route, runner, requests, **options):
    prompts, fields = [each.prompt for each in requests], [each.vllm_fields for each in requests]
    with running(route, runner, **options) as engine:
        outputs = engine.complete(prompts, *fields, preempt_at=(0, 2, 4))
    return [outcome_in_vllm(*pair, route, runner) for pair in zip(requests, outputs, strict=True)]


def in_the_manuals_adapter(requests):
    """Under a host that reverses its rows and preempts them all at every step, and throws one step away."""
    vocabulary = Sampler(parts.VOCAB, eos_token_ids=[EOS], tokenizer=TOKENIZER).vocabulary
    adapter = manual.run("docs/adding-a-host.md")["Adapter"](
        vocabulary.token_bytes, TOKENIZER.encode, vocabulary.special_token_ids, EOS, PROCESSORS
    )
    params = [adapter.check({"max_tokens": LENGTH} | request.fields) for request in requests]
    stops = [StopChecker(each, vocabulary) for each in params]
    running, outcomes = {index: [] for index in range(len(requests))}, [None] * len(requests)
    number = 0
    while running := dict(reversed(running.items())):
        number += 1
        for index in running:
            adapter.start(index, params[index], requests[index].prompt)
        rows = [MODEL(torch.tensor([requests[index].prompt + running[index]])).logits[0, -1] for index in running]
        tokens = adapter.apply(torch.stack(rows), running).argmax(1).tolist()
        for (index, output), token in zip(list(running.items()), tokens, strict=True):
            if number != 2:
                output.append(token)
                stops[index].push(token)
            if not stops[index].has_stopped and len(output) < params[index].max_tokens:
                adapter.preempt(index, output)
            elif adapter.finish(index, running.pop(index)):
                outcomes[index] = Outcome(output[:-1], "error")
            elif requests[index].ends_by_our_rule and output[-1] == EOS:
                outcomes[index] = Outcome(output[:-1], "stop")
            else:
                outcomes[index] = Outcome(output, "stop" if stops[index].has_stopped else "length")
    return outcomes


HOSTS = {
    "the manual's adapter": in_the_manuals_adapter,
    "LLM, preempting": in_cramped_llm,
    "decode": in_decode,
    "LogitsAdapter": in_logits_adapter,
    "Processors on V1": functools.partial(in_vllm, "Processors", "V1"),
    "Processors on V1, async": functools.partial(in_vllm, "Processors", "V1", is_async=True),
    "Processors on V2": functools.partial(in_vllm, "Processors", "V2"),
    "Processors on V2, async": functools.partial(in_vllm, "Processors", "V2", is_async=True),
    "Processors on V2, drafts": functools.partial(in_vllm, "Processors", "V2", drafts=2),
    "Worker on V1": functools.partial(in_vllm, "Worker", "V1"),
    "Worker on V1, async": functools.partial(in_vllm, "Worker", "V1", is_async=True),
    "Worker on V2": functools.partial(in_vllm, "Worker", "V2"),
    "Worker on V2, async": functools.partial(in_vllm, "Worker", "V2", is_async=True),
}
PREEMPTING = [name for name in HOSTS if name.startswith(("the manual", "LLM", "Processors", "Worker"))]


@pytest.fixture(scope="module")
def reference(llm):
    return by_name(REQUESTS, outcomes_in_llm(llm, REQUESTS))


def test_llm_ends_each_request_where_the_table_says(reference):
    endings = {name: (len(outcome.token_ids), outcome.finish_reason) for name, outcome in reference.items()}
    assert endings == {request.name: (request.length, request.finish_reason) for request in REQUESTS}


@pytest.mark.parametrize("host", HOSTS)
def test_every_host_agrees_with_llm(host, reference):
    outcomes = by_name(REQUESTS, HOSTS[host](REQUESTS))
    assert len(outcomes) >= len(REQUESTS) // 3
    assert outcomes == {name: reference[name] for name in outcomes}


def test_a_control_gives_the_same_tokens_in_llm_when_its_own_request_is_preempted(tmp_path):
    MODEL.save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    llm = LLM(tmp_path, kv_cache_tokens=64)  # two long prompts, of which the later gives way after a few tokens
    earlier = Request("earlier", LONG[0], {"temperature": 0, "ignore_eos": True})
    for each in SEEDED_CONTROLS:
        params = each.params
        llm._engine.sampler.prepare(params).result()  # or the request might start too late to be preempted
        deltas = list(llm.stream([earlier.prompt, each.prompt], [earlier.params, params]))
        turns = "".join(str(delta.request_id) for delta in deltas)
        assert "1001" in turns, f"{each.name} never missed a step"
        tokens = [token for delta in deltas if delta.request_id == 1 for token in delta.token_ids]
        assert tokens == outcomes_in_llm(llm, [each])[0].token_ids, each.name


def twins_after_preemption(host, **fields):
    """The outputs of unseeded requests that are alike in all else. There are more of them than fit a batch."""
    return [outcome.token_ids for outcome in HOSTS[host]([Request("twin", LONG[0], fields)] * 6)]


@pytest.mark.parametrize("host", PREEMPTING)
def test_an_unseeded_request_keeps_its_random_numbers_across_a_preemption(host):
    outputs = twins_after_preemption(host, processors={"lucky_number": {}})
    assert outputs == [output[:2] * (LENGTH // 2) for output in outputs]
    assert len(set(map(tuple, outputs))) == len(outputs)


@pytest.mark.parametrize("host", PREEMPTING)
def test_unseeded_requests_with_the_same_past_are_not_copies_after_a_preemption(host):
    outputs = twins_after_preemption(host, processors={"lucky_number": {"zeros": LENGTH - 2}})
    assert len(set(map(tuple, outputs))) == len(outputs)
