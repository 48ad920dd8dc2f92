"""Temperature and truncation. Each rule changes a distribution all of whose rows ask for it."""

from math import inf

import torch
from torch import Tensor

from logitsmith.kernels.portable.batch import Distribution
from logitsmith.kernels.portable.tensors import entropy, finite, gaps, leading, only, positive, unmasked


def greedy(rows: Distribution) -> None:
    rows.keep(only(rows.logits, rows.logits.argmax(1, keepdim=True)))


def temperature(rows: Distribution) -> None:
    rows.temperature = positive(rows.setting("temperature"))


def dynamic_temperature(rows: Distribution) -> None:
    centre, spread = rows.setting("temperature"), rows.setting("dynatemp_range")
    low, high = (centre - spread).clamp(min=0), finite(centre + spread)
    survivors = unmasked(rows.logits).sum(1, keepdim=True).to(centre.dtype)
    doubt = (entropy(gaps(rows.logits)) / survivors.log()).clamp(0, 1)
    dynamic = (low + (high - low) * doubt ** rows.setting("dynatemp_exponent")).where(survivors > 1, centre)
    rows.keep((dynamic > 0) | only(rows.logits, rows.logits.argmax(1, keepdim=True)))
    rows.temperature = positive(dynamic).where(dynamic > 0, 1.0)


def top_n_sigma(rows: Distribution) -> None:
    """The rule gives the same at every temperature, so it reads the unscaled logits."""
    below, alive = gaps(rows.logits), unmasked(rows.logits)
    count = alive.sum(1, keepdim=True)
    mean = below.where(alive, 0.0).sum(1, keepdim=True) / count
    sigma = ((below - mean).where(alive, 0.0).square().sum(1, keepdim=True) / count).sqrt()
    rows.keep(below >= -finite(rows.setting("top_n_sigma")) * sigma)


def min_p(rows: Distribution) -> None:
    rows.keep(gaps(rows.logits) >= rows.temperature * rows.setting("min_p").log())


def top_k(rows: Distribution) -> None:
    k = rows.setting("top_k")
    rows.keep(leading(rows.logits, _descending(rows).gather(1, k - 1), k))


def top_p(rows: Distribution) -> None:
    ordered = _descending(rows)
    last = _reach(gaps(ordered).div_(rows.temperature).exp_(), rows.setting("top_p"))
    rows.keep(leading(rows.logits, ordered.gather(1, last), last + 1))


def typical_p(rows: Distribution) -> None:
    """Surprise less entropy is (mean logit - logit) / temperature, so the logits give the order."""
    below, probabilities = gaps(rows.logits), rows.probabilities()
    distance = (below - (probabilities * finite(below)).sum(1, keepdim=True)).abs_()
    del below  # the sort is the peak of a step's memory
    ordered, order = distance.sort(1)
    rows.keep(distance <= ordered.gather(1, _reach(probabilities.gather(1, order), rows.setting("typical_p"))))


def epsilon_cutoff(rows: Distribution) -> None:
    _cut(rows, rows.setting("epsilon_cutoff"))


def eta_cutoff(rows: Distribution) -> None:
    eta = rows.setting("eta_cutoff")
    _cut(rows, eta.minimum(eta.sqrt() * (-entropy(rows.scores())).exp()))


def xtc(rows: Distribution) -> None:
    choices = (rows.probabilities() >= rows.setting("xtc_threshold")) & unmasked(rows.logits)
    least = rows.logits.where(choices, inf).argmin(1, keepdim=True)
    rows.keep(~choices | only(rows.logits, least))


def _descending(rows: Distribution) -> Tensor:
    """Sorted logits: only as many as top-k can leave, if every row has it."""
    limits = rows.settings["top_k"]
    if limits.all():
        return rows.logits.topk(int(limits.max()), 1).values
    return torch.sort(rows.logits, dim=1, descending=True).values


def _reach(weights: Tensor, share: Tensor) -> Tensor:
    """[rows, 1]: the first index at which the running total reaches that share of the whole."""
    totals = weights.cumsum(1)
    return (totals < share * totals[:, -1:]).sum(1, keepdim=True)


def _cut(rows: Distribution, least: Tensor) -> None:
    rows.keep((rows.probabilities() >= least) | (rows.logits == rows.logits.amax(1, keepdim=True)))
