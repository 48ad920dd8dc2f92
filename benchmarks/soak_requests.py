"""Random requests for the soak: every parameter, in any mix, and some that must be refused or must fail."""

import random
from typing import Any, NamedTuple

import torch

from logitsmith import ByteTokenizer, DenseProcessor, Processor

PIECES = [*(bytes([byte]) for byte in range(256)), b"tea", b" is", b" hot", b'":', b"<think>", b"</think>", b"<eos>"]
THINK, END_THINK, EOS = range(len(PIECES) - 3, len(PIECES))
LIKELY = [*b'abc 12"{}:,\n', *range(256, len(PIECES))]  # the model favours these, so that the rules have work to do
TOKENIZER = ByteTokenizer(PIECES, encode=lambda text: list(text.encode()), special_token_ids=[EOS])


class Tally(Processor):
    """Keeps state, which rewinds and drafts must restore, and raises at a position if it is asked to."""

    name = "tally"

    class Config(Processor.Config):
        fail_at: int | None = None

    def __init__(self) -> None:
        self.total = 0

    def accept(self, token_id: int) -> None:
        self.total += token_id

    def edit(self, history: Any, edits: Any) -> None:
        if len(history.output_ids) == self.config.fail_at:
            raise RuntimeError("as asked")
        edits.bias({LIKELY[self.total % len(LIKELY)]: 4 * history.random(len(history.output_ids))})


class Ceiling(DenseProcessor):
    name = "ceiling"

    @classmethod
    def apply(cls, logits: torch.Tensor, rows: Any) -> torch.Tensor:
        return logits.clamp(max=5)


class Request(NamedTuple):
    fields: dict[str, Any]
    prompt: list[int]
    choice: int
    is_invalid: bool


def random_request(number: int) -> Request:
    chance = random.Random(number)
    fields = {"seed": number, "max_tokens": chance.randint(3, 9)}
    for option in chance.sample(OPTIONS, chance.randint(0, 3)):
        fields |= option(chance)
    if chance.random() < 0.05:
        fields = _in_budget(fields)
    if is_invalid := chance.random() < 0.03:
        fields |= chance.choice(INVALID)
    prompt = _tokens(chance, 12) + ([THINK] if "thinking_token_budget" in fields else [])
    return Request(fields, prompt, chance.randrange(fields.get("n", 1)), is_invalid)


def _tokens(chance: random.Random, most: int) -> list[int]:
    return chance.choices(LIKELY[:-3], k=chance.randint(1, most))


def _words(chance: random.Random) -> list[str]:
    return ["".join(chance.choices("abcAB", k=chance.randint(1, 3))) for _ in range(2)]


def _structure(chance: random.Random) -> dict[str, Any]:
    """One in twenty is rare, so that the cache of compiled grammars is full and turns over all the time."""
    count = chance.randint(1, 3) if chance.random() < 0.95 else chance.randint(4, 10_000)
    kinds = [
        {"json": {"type": "object", "properties": {"a": {"type": "integer", "maximum": count}}, "required": ["a"]}},
        {"json_object": True},
        {"regex": f"[abc ]+{count}"},
        {"choice": ["tea is hot", "tea", f"cab {count}"]},
        {"grammar": f'root ::= "{{" root "}}" | [a-c]+ "{count}"'},
    ]
    return {"structured_outputs": chance.choice(kinds)}


def _in_budget(fields: dict[str, Any]) -> dict[str, Any]:
    """`finish_in_budget`, without the fields that it refuses."""
    refused = ("stop", "allowed", "bad", "banned", "no_repeat", "confidence", "repetition_detection", "structured")
    kept = {name: value for name, value in fields.items() if not name.startswith(refused)}
    return kept | {"structured_outputs": {"regex": "[abc ]+[12]", "finish_in_budget": True}}


def _thinking(chance: random.Random) -> dict[str, Any]:
    markers = {"thinking_start": [THINK], "thinking_end": [[END_THINK]], "thinking_closing_phrase": "a"}
    then = _structure(chance) | {"structured_outputs_after_thinking": True} if chance.random() < 0.3 else {}
    if chance.random() < 0.3:
        then["after_thinking"] = {"temperature": 0.5, "top_k": 5}
    return {"thinking_token_budget": chance.randint(0, 4), **markers, **then}


OPTIONS = [
    lambda r: {"n": 3, "prompt_logprobs": 1, "skip_special_tokens": False, "include_stop_str_in_output": True},
    lambda r: {"stop": _words(r), "stop_token_ids": _tokens(r, 3), "min_tokens": r.randint(0, 3)},
    lambda r: {"ignore_eos": True, "strip_prefix_space": True},
    lambda r: {"allowed_token_ids": _tokens(r, 30)},
    lambda r: {"bad_words": _words(r), "bad_words_ids": [_tokens(r, 2)]},
    lambda r: {"banned_phrases": _words(r), "banned_phrases_ignore_case": r.random() < 0.5},
    lambda r: {"no_repeat_ngram_size": r.randint(1, 3)},
    lambda r: {"no_repeat_ngram_size": 1, "no_repeat_ngram_window": 4, "no_repeat_ngram_exempt_ids": _tokens(r, 1)},
    lambda r: {"logit_bias": {token: r.uniform(-4, 4) for token in _tokens(r, 6)}},
    lambda r: {"repetition_penalty": 1.3, "frequency_penalty": r.random(), "presence_penalty": r.random()},
    lambda r: {"presence_penalty": 1.5, "penalty_last_n": r.randint(1, 6), "penalty_exempt_ids": _tokens(r, 2)},
    lambda r: {"dry_multiplier": r.uniform(0.5, 3), "dry_base": 2, "dry_allowed_length": 1},
    lambda r: {"dry_multiplier": 0.8, "dry_penalty_last_n": 8, "dry_sequence_breakers": [r.choice("a:\n")]},
    lambda r: {"processors": {"tally": {"fail_at": r.choice([None, None, None, 2])}}},
    lambda r: {"extra_args": {"ceiling": {}}},
    lambda r: {"temperature": r.choice([0, 0.5, 1.5]), "temperature_last": r.random() < 0.3},
    lambda r: {"dynatemp_range": 0.5, "dynatemp_exponent": r.uniform(0.5, 2)},
    lambda r: {"top_k": r.randint(1, 40), "top_p": r.uniform(0.3, 1), "min_p": r.uniform(0, 0.1)},
    lambda r: r.choice([{"top_n_sigma": 2}, {"typical_p": 0.8}, {"epsilon_cutoff": 0.01}, {"eta_cutoff": 0.01}]),
    lambda r: {"xtc_probability": 0.5, "xtc_threshold": r.uniform(0.05, 0.3)},
    lambda r: {"logprobs": r.randint(0, 4), "logprobs_mode": r.choice(["raw", "temperature", "processed"])},
    lambda r: {"mirostat": 2, "mirostat_tau": r.uniform(1, 5), "mirostat_eta": r.uniform(0.1, 1)},
    lambda r: {"adaptive_target": r.random(), "adaptive_decay": r.uniform(0, 0.9)},
    lambda r: {"confidence_stop": {"threshold": r.uniform(2, 3), "window": r.randint(1, 4), "top": 5}},
    lambda r: {"repetition_detection": {"max_pattern_size": 2, "min_count": 2}},
    lambda r: {"stats": True},
    lambda r: {"search": {"method": "best_of", "score": "confidence"}, "prediction": _tokens(r, 3)},
    lambda r: {"return_sampling_mask": True},
    _structure,
    _thinking,
]

INVALID = [
    {"top_p": 2},
    {"tpo_k": 1},
    {"logit_bias": {len(PIECES): 1}},
    {"processors": {"absent": {}}},
    {"processors": {"tally": {"fail_at": "soon"}}},
    {"structured_outputs": {"regex": "("}},
    {"allowed_token_ids": [7], "bad_words_ids": [[7]]},
]
