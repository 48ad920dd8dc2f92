import pytest

from logitsmith import SamplingParams
from logitsmith.testing import check_processor
from tests.processors.toy import Toy

TOY = Toy()
THINKING = {"thinking_token_budget": 3, "thinking_closing_phrase": "Done."}
AFTER_THINKING = {"structured_outputs": {"regex": "(ok|é)+"}, "structured_outputs_after_thinking": True}
WARM = {"temperature": 1.5}
PENALTIES = {"repetition_penalty": 1.5, "frequency_penalty": 0.5, "presence_penalty": 0.5}
TRUNCATIONS = [
    {"top_n_sigma": 2},
    {"typical_p": 0.8},
    {"epsilon_cutoff": 0.01, "eta_cutoff": 0.1},
    {"xtc_probability": 0.5, "xtc_threshold": 0.02},
    {"dynatemp_range": 1},
    {"temperature_last": True, "top_p": 0.9},
]
EVERYTHING = {"dry_multiplier": 1, "no_repeat_ngram_size": 4, "banned_phrases": ["bad"], "penalty_last_n": 5}
for part in (WARM, PENALTIES, THINKING, AFTER_THINKING, *TRUNCATIONS):
    EVERYTHING |= part


@pytest.mark.parametrize(
    "requests",
    [
        [{"structured_outputs": {"json": {"type": "array"}}}, {"structured_outputs": {"regex": "(ab|é){2,9}"}}],
        [THINKING, {"thinking_token_budget": 1, "thinking_start": TOY.ids("a"), "thinking_end": [TOY.ids("b", "d")]}],
        [AFTER_THINKING, AFTER_THINKING | THINKING],
        [{"banned_phrases": ["bad", "aé"]}, {"banned_phrases": ["ÉA", "think>"], "banned_phrases_ignore_case": True}],
        [{"bad_words": ["bad d", "aa"]}, {"bad_words_ids": [TOY.ids("b", "a", "d")], "min_tokens": 3}],
        [PENALTIES | {"penalty_last_n": 4}, PENALTIES | {"penalty_exempt_ids": TOY.ids("b", "a")}],
        [WARM | fields for fields in TRUNCATIONS],
        [EVERYTHING],
    ],
    ids=["grammar", "budget", "after thinking", "banned phrases", "bad words", "penalties", "truncation", "all"],
)
def test_the_built_ins_pass_the_conformance_kit(requests):
    report = check_processor(
        params=[SamplingParams(**fields) for fields in requests],
        tokenizer=TOY.tokenizer,
        vocab_size=TOY.size,
        eos_token_ids=TOY.eos,
        favour=["<think>", "</think>", TOY.ids("b", "a", "d"), TOY.ids(b"a\xc3", b"\xa9a")],
        schedules=6,
    )
    assert report.changed > 0
