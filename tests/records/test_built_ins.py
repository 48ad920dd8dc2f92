"""The built-ins that keep records or set parameters, each against its rule written out in float64."""

import math

import numpy as np
import pytest
import torch

from logitsmith import LLM, InvalidRequest, Processor, SamplingParams
from logitsmith.sampler.observers.explained import NOTE, Explained
from tests.hosts import parts
from tests.kernels import reference
from tests.processors.toy import Toy
from tests.records.parts import SIZE, logits_after, output_of, sampler_with

LOOP = {"max_pattern_size": 3, "min_count": 3}


def steps(params, count=30):
    """For each step: what would be drawn from without the feedback, what is, and the token."""
    sampler = sampler_with()
    sampler.add("a", params)
    for _ in range(count):
        logits = logits_after(output := output_of(sampler, "a"))
        before = reference.expect(logits, params, output_ids=output).final
        actual = sampler.probabilities(logits[None], ["a"])[0].numpy()
        yield before, actual, int(sampler.step(logits[None], ["a"]).token_ids)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 1.4, "top_p": 0.95, "mirostat_tau": 3, "mirostat_eta": 0.5},
        {"mirostat_tau": 0},
        {"epsilon_cutoff": 0.003, "mirostat_tau": 3},
        {"eta_cutoff": 0.01, "xtc_probability": 0.5, "xtc_threshold": 0.05, "mirostat_tau": 3},
        {"temperature": 2, "temperature_last": True, "min_p": 0.01, "mirostat_tau": 3},
    ],
)
def test_mirostat_is_the_last_truncation(fields):
    params = SamplingParams(seed=1, mirostat=2, **fields)
    mu = 2 * params.mirostat_tau
    for before, actual, token in steps(params):
        kept = before.keeping((-before.logprobs / math.log(2) <= mu) | (before.logits == before.logits.max()))
        np.testing.assert_allclose(actual, kept.probabilities, atol=1e-5)
        mu -= params.mirostat_eta * (-kept.logprobs[token] / math.log(2) - params.mirostat_tau)


@pytest.mark.parametrize(
    "fields",
    [
        {"adaptive_target": 0.3, "min_p": 0.05},
        {"adaptive_target": 0, "top_k": 5, "adaptive_decay": 0},
        {"adaptive_target": 0.9, "temperature": 0.05},  # tokens whose probability rounds to zero still take part
    ],
)
def test_adaptive_p_reshapes_what_the_truncation_leaves(fields):
    params = SamplingParams(seed=1, **fields)
    average = params.adaptive_target
    for before, actual, token in steps(params):
        distance = abs(before.probabilities - np.clip(2 * params.adaptive_target - average, 0, 1)) / 0.3
        reshaped = reference.Distribution(5 - 10 * distance**2 / (1 + distance)).keeping(before.support)
        np.testing.assert_allclose(actual, reshaped.probabilities, atol=2e-4)
        average += (1 - params.adaptive_decay) * (before.probabilities[token] - average)


def test_the_confidence_stop_waits_for_a_full_window_under_its_threshold():
    rows = [logits_after([index], spread) for index, spread in enumerate([0.1, 0.1, 30, 30, 0.1, 0.1, 0.1, 0.1])]
    confidences = [-float(row.double().log_softmax(0).topk(20).values.mean()) for row in rows]
    sampler = sampler_with()
    fields = {"temperature": 3, "top_k": 2, "logit_bias": {0: 50}}  # none of which is in the raw logprobs
    sampler.add("a", SamplingParams(confidence_stop={"threshold": 6, "window": 3}, **fields))
    reasons = [sampler.step(row[None], ["a"]).stopped.get("a") for row in rows]
    assert reasons == [None] * 6 + ["low_confidence"] * 2
    assert list(sampler.snapshot("a").records["confidence_stop"]) == pytest.approx(confidences, abs=1e-4)


@pytest.mark.parametrize("impossible", [-math.inf, torch.finfo(torch.float32).min])
def test_a_certain_token_is_a_confident_one(impossible):
    sampler, row = sampler_with(), torch.full((1, SIZE), impossible)
    row[0, 5] = 0
    sampler.add("a", SamplingParams(confidence_stop={"threshold": 2, "window": 1, "top": 3}))
    assert not sampler.step(row, ["a"]).stopped
    assert sampler.snapshot("a").records["confidence_stop"] == [9999 * 2 / 3]


@pytest.mark.parametrize("fields", [{"epsilon_cutoff": 1e-9}, {"temperature_last": True}, {"eta_cutoff": 0.02}])
def test_mirostat_stays_the_last_truncation_whatever_a_plug_in_sets(fields):
    class Sets(Processor):
        name = "sets"

        def edit(self, history, edits):
            edits.set(**fields)

    sampler, params = sampler_with(Sets), SamplingParams(mirostat=2, mirostat_tau=3, temperature=2)
    sampler.add("set", params.replace(processors={"sets": {}}))
    sampler.add("given", params.replace(**fields))
    by_plug_in, by_request = sampler.probabilities(logits_after([]).repeat(2, 1), ["set", "given"])
    assert torch.equal(by_plug_in, by_request)


def test_given_tokens_do_not_count_towards_the_window():
    sampler = sampler_with()
    sampler.add("a", SamplingParams(confidence_stop={"threshold": 99, "window": 2}), output_ids=[1, 2, 3])
    assert [bool(sampler.step(torch.zeros(1, SIZE), ["a"]).stopped) for _ in range(2)] == [False, True]


@pytest.mark.parametrize(("least", "most", "count"), [(0, 1, 2), (0, 3, 3), (2, 4, 2), (3, 3, 2)])
def test_a_loop_is_found_where_the_output_ends_in_copies_of_a_block(least, most, count):
    sampler, tokens = sampler_with(), np.random.default_rng(0).integers(2, size=80).tolist()
    pattern = {"min_pattern_size": least, "max_pattern_size": most, "min_count": count}
    sampler.add("a", SamplingParams(repetition_detection=pattern), prompt_ids=[tokens[0]] * 9)
    found = [sampler.step(torch.eye(SIZE)[token, None].log(), ["a"]).stopped.get("a") for token in tokens]
    outputs = [tokens[: end + 1] for end in range(len(tokens))]
    sizes = range(least or 1, most + 1)
    loops = [any(output[-size * count :] == output[-size:] * count for size in sizes) for output in outputs]
    assert found == ["repetition_detected" if is_loop else None for is_loop in loops] and any(loops)


def until_stopped(toy, likes):
    tokens = []
    while len(tokens) < 40:
        step = toy.step(likes)
        tokens += step.token_ids.tolist()
        if step.stopped:
            return toy.text(tokens)
    return None


@pytest.mark.parametrize(
    ("prompt", "fields", "text"),
    [
        ("", {}, "ababab"),
        ("<think>", {}, "ababab</think>ababab"),
        ("<think>", {"thinking_closing_phrase": "ok!!!!"}, "abababok!!!!</think>ababab"),
        ("<think>", {"thinking_token_budget": 3}, "ababab</think>ababab"),
        ("<think>", {"banned_phrases": ["</"]}, "abababab"),  # the end is masked, so there is no answer to save
        ("<think>", {"banned_phrases": ["</think>"]}, "ababab</think</"),
        ("<think>", {"thinking_closing_phrase": "okay", "thinking_token_budget": 5}, "abababokay</think>ababab"),
        ("<think>", {"thinking_closing_phrase": "o!!!!k", "thinking_token_budget": 1}, "abo!!!!k</think>ababab"),
    ],
)
def test_a_loop_in_thinking_ends_the_thinking_and_saves_the_answer(prompt, fields, text):
    toy = Toy()
    toy.start(prompt=prompt, temperature=0, repetition_detection=LOOP, **fields)
    assert until_stopped(toy, ["ab"]) == text


def test_only_markers_that_were_asked_for_need_a_tokenizer():
    with pytest.raises(InvalidRequest, match="thinking_start"):
        sampler_with().add("a", SamplingParams(repetition_detection=LOOP, thinking_start="<t>"))


@pytest.mark.parametrize(
    ("prompt", "output", "is_after"),
    [
        ("", "", False),
        ("", "ok", False),
        ("<think>", "ok</thin", False),
        ("<think>", "ok</think>", True),
        ("", "<think>ok</think>ok", True),
        ("<think></think>", "", True),
        ("<think></think><eos>", "", False),
        ("<think>", "</think><think>", False),
    ],
)
def test_after_thinking_replaces_the_requests_own_settings(prompt, output, is_after):
    toy = Toy()
    output_ids = toy.sampler.vocabulary.encode(output)
    toy.start([*output_ids, "<"], prompt, top_k=5, after_thinking={"top_k": 2})
    toy.sampler.rewind("a", 1)
    assert len(toy.allowed()) == (2 if is_after else 5)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"mirostat": 1}, "mirostat"),
        ({"adaptive_target": 1.5}, "adaptive_target"),
        ({"confidence_stop": {}}, "confidence_stop.threshold"),
        ({"confidence_stop": {"threshold": 1, "window": 10**6}}, "confidence_stop.window"),
        ({"repetition_detection": {"max_pattern_size": 4}}, "must have a min_count of at least 2"),
        ({"repetition_detection": {"max_pattern_size": 1000, "min_count": 1000}}, "within 16,384"),
        ({"after_thinking": {"seed": 1}}, "after_thinking.seed"),
    ],
)
def test_a_bad_value_is_refused_by_name(fields, message):
    with pytest.raises(InvalidRequest, match=message):
        SamplingParams(**fields)


def test_neutral_values_turn_nothing_on():
    sampler = sampler_with()
    sampler.add("a", SamplingParams(mirostat=0, adaptive_target=-1, repetition_detection={}, after_thinking={}))
    assert sampler.process(torch.zeros(1, SIZE), ["a"]).drawn_rows == []


def test_each_appears_in_explain_with_what_it_did():
    toy, everything = Toy(), {"mirostat": 2, "mirostat_tau": 1, "adaptive_target": 0.2, "repetition_detection": LOOP}
    everything |= {"confidence_stop": {"threshold": 99, "window": 1}, "after_thinking": {"temperature": 0.5}}
    prompt_ids, logits = toy.sampler.vocabulary.encode("<think></think>"), torch.randn(1, toy.size) * 3
    toy.sampler.add("a", Explained(**everything), prompt_ids=prompt_ids)
    drawn_from = toy.sampler.probabilities(logits, ["a"])[0]
    explanation = toy.sampler.step(logits, ["a"]).detail(0).notes[NOTE]
    remarks = {stage["name"]: stage["remark"] for stage in explanation["stages"]}
    assert list(remarks)[2:] == [
        *("repetition_detection", "after_thinking", "mirostat", "temperature", "epsilon_cutoff"),
        *("adaptive_target", "confidence_stop"),
    ]
    assert (remarks["temperature"], remarks["epsilon_cutoff"]) == ("set by after_thinking", "set by mirostat")
    assert remarks["mirostat"].startswith("set epsilon_cutoff to 0.25; kept ")
    assert remarks["confidence_stop"].endswith("stopped: low_confidence")
    shown = [probability or 0 for probability in explanation["stages"][-1]["probabilities"]]
    assert shown == pytest.approx([float(drawn_from[each["id"]]) for each in explanation["candidates"]], abs=1e-5)


def test_the_engine_gives_the_reason_and_the_masks(tmp_path):
    parts.tiny_model().save_pretrained(tmp_path)
    parts.byte_tokenizer().save_pretrained(tmp_path)
    unsure = SamplingParams(confidence_stop={"threshold": 99, "window": 3}, max_tokens=3, top_k=4, seed=1)
    sooner = unsure.replace(logit_bias={5: 99}, stop_token_ids=[5], confidence_stop={"threshold": 99, "window": 1})
    results = LLM(tmp_path).generate([[1], [1]], [unsure.replace(return_sampling_mask=True), sooner])
    choices = [result.choices[0] for result in results]
    endings = [(len(choice.token_ids), choice.finish_reason, choice.stop_reason) for choice in choices]
    assert endings == [(3, "stop", "low_confidence"), (1, "stop", 5)]
    assert all(len(each.sampling_mask) == 4 and each.token_id in each.sampling_mask for each in choices[0].details)
