"""`edits.set`, dense processors after truncation, raw logits and sampling masks."""

import dataclasses
import math
import pickle

import numpy as np
import pydantic
import pytest
import torch

from logitsmith import DenseProcessor, Processor, SamplingParams, TokenDetail
from logitsmith.params.controls import STEP_RANGES, StepSettings, step_settings
from logitsmith.params.sampling import in_stages
from tests.kernels import reference
from tests.kernels.harness import TARGETS
from tests.records.parts import SIZE, Flatten, logits_after, sampler_with

LOGITS = logits_after([])[None]
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.5, "top_k": -1, "top_p": 0},
    {"temperature": 2, "top_k": 10**6, "min_p": 0.2, "temperature_last": True},
    {"dynatemp_range": 0.5, "dynatemp_exponent": 2, "top_n_sigma": 2, "typical_p": 0.8},
    {"epsilon_cutoff": 0.01, "eta_cutoff": 0.02, "xtc_probability": 1, "xtc_threshold": 0.05},
]


class Setter(Processor):
    """Sets its parameters for the first token only."""

    name = "setter"

    class Config(Processor.Config):
        settings: dict

    def edit(self, history, edits):
        if not history.output_ids:
            edits.set(**self.config.settings)


class LaterSetter(Setter):
    name = "later"


def setting(settings, **fields):
    return SamplingParams(seed=5, processors={"setter": {"settings": settings}}, **fields)


def test_set_takes_every_temperature_and_truncation_parameter_with_its_range():
    assert StepSettings.model_fields.keys() == in_stages("temperature", "truncation")
    schemas = SamplingParams.model_json_schema()["properties"]
    for name, schema in StepSettings.model_json_schema()["properties"].items():
        assert schema["anyOf"][0].items() <= schemas[name].items()


@pytest.mark.parametrize("name", StepSettings.model_fields)
def test_plain_settings_are_checked_just_as_the_model_checks_them(name):
    def outcome(check, given):
        try:
            return repr(check(given))
        except pydantic.ValidationError as error:
            return str(error)

    assert list(STEP_RANGES) == list(StepSettings.model_fields)
    edges = [math.nextafter(edge, towards) for edge in (0, 1, math.inf) for towards in (-math.inf, edge, math.inf)]
    for value in (*edges, -0.0, 0.5, math.nan, *range(-2, 3), 10**30, True, False, None, "1", np.float64(0.5)):
        for given in ({name: value}, {"xtc_threshold": 0.5, name: value}, {name: value, "unknown": 0.5}):
            expected = outcome(lambda given: StepSettings.model_validate(given).given(), given)
            assert outcome(step_settings, given) == expected


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize("own", [{"temperature": 0}, {"temperature": 1.3, "top_k": 50}])
def test_settings_hold_for_one_step_of_one_row(target, own):
    sampler, plain = target.sampler(SIZE, processors=[Setter]), SamplingParams(seed=5, **own)
    for index, settings in enumerate(SETTINGS):
        sampler.add(index, setting(settings, **own))
    ids, logits = range(len(SETTINGS)), LOGITS.expand(len(SETTINGS), -1).to(target.device)
    probabilities, first = sampler.probabilities(logits, ids).cpu(), sampler.step(logits, ids).token_ids.tolist()
    second = sampler.step(logits, ids).token_ids.tolist()
    for index, settings in enumerate(SETTINGS):
        expected = reference.expect(LOGITS[0], plain.replace(**settings))
        np.testing.assert_allclose(probabilities[index], expected.final.probabilities, atol=1e-5)
        assert first[index] == expected.token
        assert second[index] == reference.expect(LOGITS[0], plain, output_ids=[first[index]]).token


def test_the_later_processor_wins_for_each_parameter():
    sampler = sampler_with(Setter, LaterSetter)
    both = {"later": {"settings": {"top_k": 7, "min_p": None}}, "setter": {"settings": {"top_k": 2, "temperature": 9}}}
    sampler.add("a", SamplingParams(processors=both))
    sampler.add("b", SamplingParams(top_k=7, temperature=9))
    assert torch.equal(*sampler.probabilities(LOGITS.expand(2, -1), ["a", "b"]))


@pytest.mark.parametrize("settings", [{"top_p": 2}, {"seed": 1}, {"temperature": "hot"}])
def test_a_bad_setting_fails_its_request_by_name(settings):
    sampler = sampler_with(Setter)
    sampler.add("a", setting(settings))
    sampler.add("b")
    errors = sampler.step(LOGITS.expand(2, -1), ["a", "b"]).errors
    assert list(errors) == ["a"] and f"edits.set: {next(iter(settings))}" in errors["a"]


def test_a_set_temperature_decides_whether_an_invariant_processor_runs():
    class Noting(DenseProcessor):
        name, argmax_invariant = "noting", True

        @classmethod
        def apply(cls, logits, rows):
            for processor, _ in rows:
                processor.note("ran")

    sampler = sampler_with(Setter, Noting)
    for own in (0, 1):
        used = {"setter": {"settings": {"temperature": 1 - own}}, "noting": {}}
        sampler.add(own, SamplingParams(temperature=own, processors=used))
    step = sampler.step(LOGITS.expand(2, -1), [0, 1])
    assert [step.detail(row).notes for row in range(2)] == [{"noting": "ran"}, {}]


@pytest.mark.parametrize("final", [False, True])
def test_process_draws_only_the_rows_that_a_host_cannot_finish(final):
    sampler = sampler_with(Setter)
    sampler.add("plain")
    sampler.add("set", setting({"top_k": 9}).replace(processors={"setter": {"settings": {"top_k": 9}}, "flatten": {}}))
    sampler.add("past it", setting({"top_k": 9}), output_ids=[1])
    ids, logits = ["plain", "set", "past it"], LOGITS.expand(3, -1)
    processed = sampler.process(logits, ids, final=final)
    assert processed.drawn_rows == [1] and processed.logits.isfinite().sum(1).tolist() == [SIZE, 1, SIZE]
    assert processed.logits[1].argmax() == sampler.step(logits, ids).token_ids[1]


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize("settings", SETTINGS)
def test_a_processor_after_truncation_has_the_last_word(target, settings):
    sampler, plain = target.sampler(SIZE, processors=[Flatten]), SamplingParams(seed=2, logit_bias={0: 3}, **settings)
    sampler.add("a", plain.replace(processors={"flatten": {}}, logprobs=0, logprobs_mode="processed"))
    logits, final = LOGITS.to(target.device), reference.expect(LOGITS[0], plain).final
    left = int(final.support.sum())
    np.testing.assert_allclose(sampler.probabilities(logits, ["a"])[0].cpu(), final.support / left, atol=1e-6)
    detail = sampler.step(logits, ["a"]).detail(0)
    assert final.support[detail.token_id] and detail.logprob == pytest.approx(-np.log(left), abs=1e-5)
    seen = {"left": left, "largest": final.probabilities.max(), "raw": float(LOGITS[0, 0])}
    assert detail.notes["flatten"] == pytest.approx(seen, abs=1e-5)
    assert sampler.has_processor_after_temperature(plain.replace(processors={"flatten": {}}))


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_a_sampling_mask_is_the_support_under_any_processor(target):
    fields = [*SETTINGS, {"temperature": 0.01}]  # at the last, most probabilities round to zero
    sampler = target.sampler(SIZE, processors=[Setter, Flatten])
    for index, settings in enumerate(fields):
        sampler.add(index, setting(settings, return_sampling_mask=True, bad_words_ids=[[7]]))
    sampler.add("dense", SamplingParams(top_k=4, return_sampling_mask=True, processors={"flatten": {}}))
    sampler.add("unasked")
    ids = [*range(len(fields)), "dense", "unasked"]
    step = sampler.step(LOGITS.expand(len(ids), -1).to(target.device), ids)
    for index, settings in enumerate(fields):
        support = reference.expect(LOGITS[0], SamplingParams(seed=5, bad_words_ids=[[7]], **settings)).final.support
        assert step.detail(index).sampling_mask == np.flatnonzero(support).tolist()
    assert step.detail(-2).sampling_mask == sorted(LOGITS[0].topk(4).indices.tolist())
    assert step.detail(-1).sampling_mask is None


def test_each_row_of_a_request_with_drafts_has_its_own_mask():
    sampler, logits = sampler_with(), torch.stack([logits_after([depth]) for depth in range(3)])
    sampler.add("a", SamplingParams(top_k=2, return_sampling_mask=True))
    step = sampler.step(logits, ["a"], drafts={"a": [1, 2]})
    assert [step.detail(row).sampling_mask for row in range(3)] == logits.topk(2).indices.sort().values.tolist()
    assert dataclasses.asdict(pickle.loads(pickle.dumps(step.detail(0)))) == dataclasses.asdict(step.detail(0))


def test_a_parameter_that_two_processors_set_goes_back_to_the_requests_own():
    sampler = sampler_with(Setter, LaterSetter)
    both = {"setter": {"settings": {"top_k": 1}}, "later": {"settings": {"top_k": 2}}}
    sampler.add("a", SamplingParams(top_k=5, processors=both))
    assert sampler.probabilities(LOGITS, ["a"]).count_nonzero() == 2
    sampler.commit(["a"], [0])
    assert sampler.probabilities(LOGITS, ["a"]).count_nonzero() == 5


def test_a_steps_details_are_frozen_and_each_is_the_callers_own():
    sampler = sampler_with()
    for request, logprobs in enumerate([3, None, 0, 1]):
        sampler.add(request, SamplingParams(logprobs=logprobs, stats=logprobs == 1))
    step = sampler.step(LOGITS.expand(4, -1), range(4))
    details = [step.detail(row) for row in range(4)]
    assert [each.top and len(each.top) for each in details] == [3, None, {}, 1]
    assert details == [TokenDetail(**dataclasses.asdict(each)) for each in details]
    with pytest.raises(dataclasses.FrozenInstanceError):
        details[0].rank = 0
    details[3].top.clear()
    details[3].notes["mine"] = 1
    assert len(step.detail(-1).top) == 1 and not step.detail(-1).notes and type(step.detail(-1).rank) is int


def test_a_detail_pickled_before_masks_existed_still_loads():
    detail = TokenDetail.__new__(TokenDetail)
    detail.__setstate__([3, None, None, None, None, None, None, None, {}])
    assert detail == TokenDetail(3)
