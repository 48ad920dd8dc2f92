"""Every kind of processor is taken as it is, and credited only with what it did."""

import pytest
from transformers import LogitsProcessorList, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper

from logitsmith import SamplingParams
from logitsmith.testing import check_processor
from tests.processors.toy import Toy
from tests.testing import specimens

TOY = Toy()


def ban_last(output_ids, logits):
    logits[output_ids[-1:]] = -1e4
    return logits


class Boost:
    def __init__(self, token: int):
        self.token = token

    def __call__(self, prompt_ids, output_ids, logits):
        logits[self.token] += len(prompt_ids)
        return logits


@pytest.mark.parametrize(
    ("processor", "config"),
    [
        (RepetitionPenaltyLogitsProcessor, {"penalty": 1.5}),
        (LogitsProcessorList([TopKLogitsWarper(3)]), None),
        ("transformers:TopKLogitsWarper", {"top_k": 3}),
        (ban_last, None),
        (lambda output_ids, logits: logits * 2, None),
        (Boost, {"token": 3}),
        (Boost(3), None),
    ],
)
def test_other_peoples_kinds_need_no_wrapping(processor, config):
    assert check_processor(processor, config, schedules=1).changed


@pytest.mark.parametrize(
    ("processor", "words"),
    [
        (specimens.NoRepeats(), "give the class, not an instance"),
        (lambda logits: logits, r"must take \(output_ids, logits\)"),
        ("transformers:ClassifierFreeGuidanceLogitsProcessor", "second row of scores"),
        ("transformers:TopKLogitsWarper?top_k=3", "takes no settings"),
        ("mirostat", "is off: give the fields that turn it on"),
        ("math:pi", "not a subclass of Processor"),
    ],
)
def test_what_cannot_be_checked_says_why(processor, words):
    with pytest.raises(ValueError, match=words):
        check_processor(processor)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("mirostat", [{"mirostat": 2}, {"mirostat": 2, "eta_cutoff": 0.001}]),
        ("adaptive_target", {"adaptive_target": 0.4, "min_p": 0.01}),
        ("confidence_stop", {"confidence_stop": {"threshold": 6, "window": 3, "top": 4}}),
        ("repetition_detection", {"repetition_detection": {"max_pattern_size": 3, "min_count": 2}}),
        ("after_thinking", {"after_thinking": {"top_k": 2}}),
    ],
)
def test_a_built_in_passes_and_has_an_effect_of_its_own(name, fields):
    vocabulary = {"tokenizer": TOY.tokenizer, "vocab_size": TOY.size, "eos_token_ids": TOY.eos}
    favour = ["<think>", "</think>", TOY.ids("a", "a", "a")]
    assert check_processor(name, fields, favour=favour, schedules=2, **vocabulary).changed


@pytest.mark.parametrize(
    "fields",
    [
        {"min_p": 0.2},
        {"temperature": 0},
        {"temperature": 0.3, "repetition_penalty": 2, "top_p": 0.5, "xtc_probability": 0.5, "xtc_threshold": 0.01},
        {"mirostat": 2, "confidence_stop": {"threshold": 6, "window": 2, "top": 4}},
    ],
)
def test_other_parameters_earn_a_processor_no_credit(fields):
    report = check_processor(specimens.DoesNothing, params=SamplingParams(**fields), schedules=1)
    assert report.rows and (report.changed, report.recorded) == (0, 0)


def test_a_processor_keeps_its_credit_beside_other_parameters():
    assert check_processor(specimens.NoRepeats, params=SamplingParams(min_p=0.2), schedules=1).changed


def test_a_built_in_that_never_acts_earns_nothing_from_its_neighbours():
    fields = {"no_repeat_ngram_size": 50, "top_k": 2, "dry_multiplier": 1}
    assert check_processor("no_repeat_ngram_size", fields, schedules=1).changed == 0
