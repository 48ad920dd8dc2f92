"""The draw, logprobs and statistics of a batch that has been through every stage."""

from math import inf

import numpy as np
import torch
from torch import Tensor

from logitsmith.kernels import rng
from logitsmith.kernels.layout import NONE, Mode
from logitsmith.kernels.portable.batch import Batch, Distribution
from logitsmith.kernels.portable.tensors import Flags, entropy, finite, gaps, leading, positive, unmasked, widen


def draw(batch: Batch) -> Tensor:
    """[rows, 1]. A row that has failed gets some id in the vocabulary."""
    tokens = batch.logits.argmax(1, keepdim=True)
    sampled = batch.settings["temperature"] > 0
    if sampled.any():
        tokens[batch.send(np.flatnonzero(sampled))] = _invert(batch.select(sampled))
    return tokens


def _invert(rows: Distribution) -> Tensor:
    weights = rows.scores().exp_()
    totals = weights.cumsum(1)
    # A parallel running total can move at a token of no weight, so only tokens that have some are compared.
    totals.masked_fill_(weights == 0, 0.0)
    whole = totals.amax(1, keepdim=True)
    target = rows.send(rows.uniform(rng.DRAW_LANE)[:, None]) * whole
    return ((totals > target) | (totals == whole)).to(torch.uint8).argmax(1, keepdim=True)


def described(batch: Batch, which: Flags) -> Distribution:
    """For those rows, the distribution that their `logprobs_mode` names."""
    final, raw = batch.select(which), _raw(batch, which)
    mode = final.setting("logprobs_mode")
    temperature = raw.temperature.where(mode == Mode.TEMPERATURE, 1.0)
    processed = mode == Mode.PROCESSED
    return Distribution(
        final.settings, final.logits.where(processed, raw.logits), final.temperature.where(processed, temperature)
    )


def logprob(rows: Distribution, tokens: Tensor) -> Tensor:
    """[rows]: the chosen token's logprob."""
    scores = rows.scores()
    return finite(scores.gather(1, tokens)[:, 0] - scores.exp_().sum(1).log())


def logprobs(rows: Distribution, tokens: Tensor, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """The chosen token's logprob and rank as [rows, 2], then the likeliest tokens and their logprobs."""
    scores = rows.scores()
    values = finite(scores.sub_(scores.exp().sum(1, keepdim=True).log()))
    chosen, ids = rows.logits.gather(1, tokens), torch.arange(rows.logits.shape[1], device=tokens.device)
    rank = ((rows.logits > chosen) | ((rows.logits == chosen) & (ids <= tokens))).sum(1, keepdim=True)
    top = _likeliest(rows.logits, ids, width)
    unlisted = ~unmasked(rows.logits.gather(1, top)) | (ids[:width] >= rows.setting("logprobs"))
    own = torch.cat([values.gather(1, tokens), widen(rank)], 1)
    return own, top.masked_fill(unlisted, NONE), values.gather(1, top).masked_fill(unlisted, -inf)


def _likeliest(logits: Tensor, ids: Tensor, width: int) -> Tensor:
    """`topk` orders ties as it likes, so it only finds the threshold."""
    if width == 0:
        return ids[:0].expand(len(logits), 0)
    members = leading(logits, logits.topk(width, 1).values[:, -1:], ids.new_full((1, 1), width))
    by_id = torch.where(members, ids, ids[-1]).topk(width, 1, largest=False).values
    # Adding 0 makes -0.0 and 0.0 one key, which a radix sort would tell apart.
    return by_id.gather(1, (logits.gather(1, by_id) + 0.0).sort(dim=1, descending=True, stable=True).indices)


def statistics(batch: Batch, which: Flags, tokens: Tensor) -> Tensor:
    """[rows, 4]: the chosen logit, entropy, log_z and log_z_temperature."""
    raw = _raw(batch, which)
    top, below = widen(raw.logits.amax(1, keepdim=True)), gaps(raw.logits)
    log_z = top + below.exp().sum(1, keepdim=True).log()
    log_z_temperature = top / raw.temperature + raw.scores().exp_().sum(1, keepdim=True).log()
    return finite(torch.cat([widen(raw.logits.gather(1, tokens)), entropy(below), log_z, log_z_temperature], 1))


def _raw(batch: Batch, which: Flags) -> Distribution:
    """The logits as given, at the request's fixed temperature."""
    settings = batch.settings[which]
    temperature = np.where(settings["temperature"] > 0, settings["temperature"], 1.0)
    logits = batch.raw[batch.send(np.flatnonzero(which))].float()
    return Distribution(settings, logits, positive(batch.send(temperature[:, None])))
