"""Every built-in passes the kit, and a new one cannot be left out."""

from logitsmith import SamplingParams
from logitsmith.processors import BUILT_INS
from logitsmith.registry.registry import Registry
from logitsmith.testing import check_processor
from tests.processors.toy import Toy

TOY = Toy()
RUN = TOY.ids("b", "a", "d")
REQUESTS = [
    SamplingParams(dry_multiplier=0.8, no_repeat_ngram_size=3, bad_words_ids=[RUN], mirostat=2),
    SamplingParams(banned_phrases=["bad"], thinking_token_budget=2, after_thinking={"top_k": 2}, adaptive_target=0.4),
    SamplingParams(
        mirostat=2,
        eta_cutoff=0.001,
        search={"method": "best_of", "score": "confidence"},
        confidence_stop={"threshold": 6, "window": 3, "top": 4},
        repetition_detection={"max_pattern_size": 3, "min_count": 2},
    ),
    SamplingParams(
        structured_outputs={"regex": "[abd]+"}, processors={"golden_token_injector": {"expected_token_ids": RUN}}
    ),
    SamplingParams(structured_outputs={"regex": "[abd]+(c{99}|e[abd]*)?", "finish_in_budget": True}, max_tokens=90),
]


def test_the_built_ins_pass_the_kit_together():
    assert {use.processor for params in REQUESTS for use in Registry().resolve(params)} == set(BUILT_INS)
    vocabulary = {"tokenizer": TOY.tokenizer, "vocab_size": TOY.size, "eos_token_ids": TOY.eos}
    assert check_processor(params=REQUESTS, favour=["<think>", RUN], schedules=4, **vocabulary).changed
