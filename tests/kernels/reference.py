"""One step for one sequence, slowly and in float64: the rules that every back end is held to.

Back ends work in float32, so a threshold that falls within rounding of a token may go either way. To find such
near-ties the step is run twice more, leaning each inexact quantity a little one way and then the other.

Rules that need a tokenizer or a processor (bad words as text, grammars, DRY) come in as `banned` and `biases`.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from logitsmith.contracts.detail import TokenDetail
from logitsmith.kernels import rng
from logitsmith.params.sampling import SamplingParams

Vector = NDArray[np.float64]
Flags = NDArray[np.bool_]

TOLERANCE = 4e-6  # the relative error allowed in a probability, a mass or an entropy
_FLOAT32 = np.finfo(np.float32)
_FLOAT64 = np.finfo(np.float64)


class RowFailure(Exception):
    """The step gives no token: a logit is NaN or plus infinity, or none is left."""


@dataclass(frozen=True)
class Distribution:
    """softmax(logits / temperature). The logits alone give the order, which dividing could blur."""

    logits: Vector  # minus infinity where masked
    temperature: float = 1.0

    @property
    def support(self) -> Flags:
        return self.logits > -math.inf

    @property
    def logprobs(self) -> Vector:
        with np.errstate(over="ignore"):
            scores = (self.logits - self.logits.max()) / self.temperature
        others = np.delete(scores, scores.argmax())
        return np.where(self.support, np.maximum(scores - math.log1p(np.exp(others).sum()), _FLOAT64.min), -math.inf)

    @property
    def probabilities(self) -> Vector:
        return np.exp(self.logprobs)

    @property
    def entropy(self) -> float:
        logprobs = self.logprobs[self.support]
        return -float(np.exp(logprobs) @ logprobs)

    @property
    def log_z(self) -> float:
        return _finite(float(self.logits.max()) / self.temperature - float(self.logprobs.max()))

    @property
    def order(self) -> NDArray[np.intp]:
        """The support, likeliest first. Ties go to the lower id."""
        return np.argsort(-self.logits, kind="stable")[: self.support.sum()]

    def keeping(self, tokens: Flags | NDArray[np.intp]) -> "Distribution":
        logits = np.full_like(self.logits, -math.inf)
        logits[tokens] = self.logits[tokens]
        return Distribution(logits, self.temperature)

    def draw(self, uniform: float) -> int:
        """The first token, in order of id, at which the cumulative probability exceeds `uniform`."""
        totals = np.cumsum(self.probabilities)
        return int(np.argmax((totals > max(uniform, 0.0) * totals[-1]) | (totals == totals[-1])))


@dataclass(frozen=True)
class Expected:
    """What one step should give."""

    params: SamplingParams
    raw: Distribution
    edited: Distribution  # after masks, bias, penalties and processors' edits
    final: Distribution  # what is drawn from
    token: int
    rivals: tuple[Distribution, ...]  # `final`, had rounding fallen otherwise
    acceptable: frozenset[int]  # `token`, and any other that a near-tie could give

    @property
    def doubtful(self) -> Flags:
        """The tokens that a near-tie could put on either side of a truncation."""
        return np.asarray(np.any([rival.support != self.final.support for rival in self.rivals], axis=0))

    def described(self) -> Distribution:
        """The distribution that `logprobs_mode` names."""
        return {"raw": self.raw, "temperature": self._tempered(), "processed": self.final}[self.params.logprobs_mode]

    def detail(self, token: int) -> TokenDetail:
        """The logprobs and statistics that the request asks for, had it drawn `token`."""
        logprob = rank = top = logit = entropy = log_z = log_z_temperature = None
        if self.params.logprobs is not None:
            described = self.described()
            logprobs, logits = described.logprobs, described.logits
            logprob = _finite(float(logprobs[token]))
            rank = 1 + int((logits[:token] >= logits[token]).sum() + (logits[token:] > logits[token]).sum())
            top = {int(other): float(logprobs[other]) for other in described.order[: self.params.logprobs]}
        if self.params.stats:
            logit, entropy = _finite(float(self.raw.logits[token])), self.raw.entropy
            log_z, log_z_temperature = self.raw.log_z, self._tempered().log_z
        return TokenDetail(token, logprob, rank, top, logit, entropy, log_z, log_z_temperature)

    def _tempered(self) -> Distribution:
        return Distribution(self.raw.logits, self.params.temperature or 1.0)


def expect(
    logits: ArrayLike,
    params: SamplingParams,
    *,
    prompt_ids: Sequence[int] = (),
    output_ids: Sequence[int] = (),
    eos_token_ids: Iterable[int] = (),
    choice: int = 0,
    banned: Iterable[int] = (),
    biases: Mapping[int, float] | None = None,
) -> Expected:
    """The step on one row of logits. With no seed it draws as seed 0 does. Raises `RowFailure` if the row fails."""
    raw = np.asarray(logits, np.float64)
    if not (raw < math.inf).all():
        raise RowFailure("a logit is NaN or plus infinity")
    masked = _masks(raw, params, output_ids, banned)
    penalised = _penalties(_added(masked, params.logit_bias or {}), params, prompt_ids, output_ids)
    stops = [*eos_token_ids, *params.stop_token_ids] if len(output_ids) < params.min_tokens else []
    key = rng.stream_key(params.seed or 0, choice)
    uniform, coin = (rng.uniform(key, len(output_ids), lane) for lane in (rng.DRAW_LANE, rng.XTC_LANE))

    def edited(lean: float) -> Distribution:
        return Distribution(_soft_mask(_rounded(_added(_rounded(penalised, lean), biases or {}), lean), stops))

    if not edited(0).support.any():
        raise RowFailure("no token is left")
    final, *rivals = (_final(edited(lean), params, coin, lean) for lean in (0, -TOLERANCE, TOLERANCE))
    acceptable = _acceptable([final, *rivals], uniform)
    return Expected(params, Distribution(raw), edited(0), final, final.draw(uniform), tuple(rivals), acceptable)


def _acceptable(versions: list[Distribution], uniform: float) -> frozenset[int]:
    drawn = [version.draw(uniform + lean) for version in versions for lean in (-TOLERANCE, TOLERANCE)]
    possible = np.flatnonzero(np.any([version.probabilities > 0 for version in versions], axis=0))
    return frozenset(possible[(min(drawn) <= possible) & (possible <= max(drawn))].tolist())


def _masks(logits: Vector, params: SamplingParams, output_ids: Sequence[int], banned: Iterable[int]) -> Vector:
    allowed = np.ones(len(logits), np.bool_)
    if params.allowed_token_ids is not None:
        allowed = np.isin(np.arange(len(logits)), params.allowed_token_ids)
    allowed[list(banned)] = False
    for *rest, last in params.bad_words_ids:
        if not rest or list(output_ids[-len(rest) :]) == rest:
            allowed[last] = False
    return np.where(allowed, logits, -math.inf)


def _added(logits: Vector, biases: Mapping[int, float]) -> Vector:
    """Biases are float32 numbers."""
    logits = logits.copy()
    logits[list(biases)] += np.clip(list(biases.values()), _FLOAT32.min, _FLOAT32.max).astype(np.float32)
    logits[[token for token, bias in biases.items() if bias == -math.inf]] = -math.inf
    return logits


def _penalties(logits: Vector, params: SamplingParams, prompt_ids: Sequence[int], output_ids: Sequence[int]) -> Vector:
    history = [*prompt_ids, *output_ids]
    start = 0 if params.penalty_last_n == -1 else max(len(history) - params.penalty_last_n, 0)
    counts = Counter(history[max(start, len(prompt_ids)) :])
    logits = logits.copy()
    for token in set(history[start:]) - set(params.penalty_exempt_ids):
        if (logit := float(logits[token])) > -math.inf:
            logit = logit / params.repetition_penalty if logit > 0 else logit * params.repetition_penalty
            logit -= params.frequency_penalty * counts[token] + params.presence_penalty * (counts[token] > 0)
            logits[token] = _finite(logit)
    return logits


def _rounded(logits: Vector, lean: float) -> Vector:
    """Edited logits are float32 numbers, and stay finite. Leaning moves each inexact one to its neighbour."""
    exact = np.clip(logits, _FLOAT32.min, _FLOAT32.max)
    rounded = exact.astype(np.float32)
    if lean:
        rounded = np.where(rounded == exact, rounded, np.nextafter(rounded, _FLOAT32.max if lean > 0 else _FLOAT32.min))
    return np.where(logits > -math.inf, rounded.astype(np.float64), -math.inf)


def _soft_mask(logits: Vector, tokens: list[int]) -> Vector:
    masked = logits.copy()
    masked[tokens] = -math.inf
    return masked if (masked > -math.inf).any() else logits


def _final(row: Distribution, params: SamplingParams, coin: float, lean: float) -> Distribution:
    if params.temperature == 0:
        return _top_k(row, 1)
    if params.temperature_last:
        return _temperature(_truncation(row, params, coin, lean), params, lean)
    return _truncation(_temperature(row, params, lean), params, coin, lean)


def _temperature(row: Distribution, params: SamplingParams, lean: float) -> Distribution:
    temperature, survivors = params.temperature, int(row.support.sum())
    if params.dynatemp_range > 0 and survivors > 1:
        low, high = max(0.0, temperature - params.dynatemp_range), _finite(temperature + params.dynatemp_range)
        doubt = min(row.entropy * (1 + lean) / math.log(survivors), 1.0)
        temperature = _finite(low + (high - low) * doubt**params.dynatemp_exponent)
    return Distribution(row.logits, temperature) if temperature > 0 else _top_k(row, 1)


def _truncation(row: Distribution, params: SamplingParams, coin: float, lean: float) -> Distribution:
    tilt = 1 + lean
    if params.top_n_sigma > 0:
        row = _top_n_sigma(row, _finite(params.top_n_sigma * tilt))
    if params.min_p > 0:
        row = _min_p(row, params.min_p / tilt)
    if params.top_k > 0:
        row = _top_k(row, params.top_k)
    if params.top_p < 1:
        row = _top_p(row, params.top_p * tilt)
    if params.typical_p < 1:
        row = _typical(row, params.typical_p * tilt, lean)
    if params.epsilon_cutoff > 0:
        row = _cutoff(row, params.epsilon_cutoff / tilt)
    if params.eta_cutoff > 0:
        row = _cutoff(row, min(params.eta_cutoff, math.sqrt(params.eta_cutoff) * math.exp(-row.entropy)) / tilt)
    if coin < params.xtc_probability and params.xtc_threshold <= 0.5:
        row = _xtc(row, params.xtc_threshold * tilt)
    return row


def _top_n_sigma(row: Distribution, n: float) -> Distribution:
    below = row.logits - row.logits.max()
    return row.keeping(below >= -n * float(below[row.support].std()))


def _min_p(row: Distribution, share: float) -> Distribution:
    return row.keeping(row.logits - row.logits.max() >= row.temperature * math.log(min(share, 1.0)))


def _top_k(row: Distribution, k: int) -> Distribution:
    return row.keeping(row.order[:k])


def _top_p(row: Distribution, mass: float) -> Distribution:
    order = row.order
    return row.keeping(order[: _shortest_prefix(row.probabilities[order], mass)])


def _typical(row: Distribution, mass: float, lean: float) -> Distribution:
    """A token's surprise less the entropy is (mean logit - logit) / temperature. All at the last distance stay."""
    below, probabilities = row.logits - row.logits.max(), row.probabilities
    distance = np.abs(below - (1 + lean) * (probabilities[row.support] @ below[row.support]))
    order = np.argsort(distance)
    return row.keeping(distance <= distance[order[_shortest_prefix(probabilities[order], mass) - 1]])


def _cutoff(row: Distribution, least: float) -> Distribution:
    return row.keeping((row.probabilities >= least) | (row.logits == row.logits.max()))


def _xtc(row: Distribution, threshold: float) -> Distribution:
    choices = row.support & (row.probabilities >= threshold)
    choices[np.where(choices, row.logits, math.inf).argmin()] = False
    return row.keeping(~choices)


def _shortest_prefix(probabilities: Vector, mass: float) -> int:
    return min(int((np.cumsum(probabilities) < mass).sum()) + 1, len(probabilities))


def _finite(value: float) -> float:
    return min(max(value, float(_FLOAT64.min)), float(_FLOAT64.max))
