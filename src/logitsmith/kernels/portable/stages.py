"""The order of one step, and which rows ask for each part of it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from logitsmith.kernels import rng
from logitsmith.kernels.layout import NONE, Stage
from logitsmith.kernels.portable import edits, rules
from logitsmith.kernels.portable.batch import Batch, Distribution
from logitsmith.kernels.portable.tensors import Flags

Asks = Callable[[Batch], Flags]
Apply = Callable[[Batch, Flags], None]


class Rule(NamedTuple):
    name: str
    before: Stage  # a row that has reached this point is past the rule
    asks: Asks
    apply: Apply


def _on_rows(rule: Callable[[Distribution], None]) -> Apply:
    def apply(batch: Batch, which: Flags) -> None:
        part = batch.select(which)
        rule(part)
        batch.update(which, part)

    return apply


def _is_set(name: str, neutral: float) -> Asks:
    return lambda batch: np.not_equal(batch.settings[name], neutral)


def _sampled(asks: Asks) -> Asks:
    return lambda batch: asks(batch) & (batch.settings["temperature"] > 0)


def _any_entry(batch: Batch, flags: Flags) -> Flags:
    return np.bincount(batch.entries.rows[flags], minlength=len(batch.settings)) > 0


def _is_masked(batch: Batch) -> Flags:
    bit_masks: Flags = (batch.settings["mask"] != NONE) | (batch.extras["mask"] != NONE)
    return bit_masks | (batch.settings["length"] > 0)


def _is_biased(batch: Batch) -> Flags:
    bias = batch.entries.records["bias"]
    return _any_entry(batch, np.isfinite(bias) & (bias != 0))


def _is_edited(batch: Batch) -> Flags:
    return np.asarray(batch.extras["edit_end"] > batch.extras["edit_start"])


def _is_short(batch: Batch) -> Flags:
    return np.asarray((batch.settings["position"] < batch.settings["min_tokens"]) & (batch.extras["may_stop"] == 0))


def _is_greedy(batch: Batch) -> Flags:
    return np.asarray(batch.settings["temperature"] == 0)


def _xtc_fires(batch: Batch) -> Flags:
    chance = np.where(batch.settings["xtc_threshold"] > 0.5, 0.0, batch.settings["xtc_probability"])
    return batch.uniform(rng.XTC_LANE) < chance


def _penalty(name: str, neutral: float, apply: Apply) -> Rule:
    return Rule(name, Stage.EDITED, _is_set(name, neutral), apply)


def _truncation(name: str, neutral: float, before: Stage, rule: Callable[[Distribution], None]) -> Rule:
    return Rule(name, before, _sampled(_is_set(name, neutral)), _on_rows(rule))


def _temperatures(before: Stage, last: bool) -> tuple[Rule, Rule]:
    def dynamic(batch: Batch) -> Flags:
        return np.asarray((batch.settings["temperature_last"] == last) & (batch.settings["dynatemp_range"] > 0))

    def fixed(batch: Batch) -> Flags:
        here: Flags = (batch.settings["temperature_last"] == last) & (batch.settings["temperature"] != 1)
        return here & ~dynamic(batch)

    return (
        Rule("temperature", before, _sampled(fixed), _on_rows(rules.temperature)),
        Rule("dynatemp", before, _sampled(dynamic), _on_rows(rules.dynamic_temperature)),
    )


RULES = (
    Rule("masks", Stage.EDITED, _is_masked, edits.masks),
    Rule("logit_bias", Stage.EDITED, _is_biased, edits.logit_bias),
    _penalty("repetition_penalty", 1, edits.repetition_penalty),
    _penalty("frequency_penalty", 0, edits.frequency_penalty),
    _penalty("presence_penalty", 0, edits.presence_penalty),
    Rule("edits", Stage.EDITED, _is_edited, edits.step_edits),
    Rule("min_tokens", Stage.EDITED, _is_short, edits.min_tokens),
    *_temperatures(Stage.SCALED, last=False),
    _truncation("top_n_sigma", 0, Stage.SCALED, rules.top_n_sigma),
    _truncation("min_p", 0, Stage.SCALED, rules.min_p),
    Rule("greedy", Stage.TRUNCATED, _is_greedy, _on_rows(rules.greedy)),
    _truncation("top_k", 0, Stage.TRUNCATED, rules.top_k),
    _truncation("top_p", 1, Stage.TRUNCATED, rules.top_p),
    _truncation("typical_p", 1, Stage.TRUNCATED, rules.typical_p),
    _truncation("epsilon_cutoff", 0, Stage.TRUNCATED, rules.epsilon_cutoff),
    _truncation("eta_cutoff", 0, Stage.TRUNCATED, rules.eta_cutoff),
    Rule("xtc", Stage.TRUNCATED, _sampled(_xtc_fires), _on_rows(rules.xtc)),
    *_temperatures(Stage.TRUNCATED, last=True),
)


def run(batch: Batch, until: Stage) -> Batch:
    """Apply the rules that lead to `until`."""
    for rule in RULES:
        if rule.before <= until and (which := rule.asks(batch) & (batch.extras["stage"] < rule.before)).any():
            rule.apply(batch, which)
    return batch
