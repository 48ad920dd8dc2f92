"""The model, and vLLM's own sampling stages. Each runner calls them in its own order."""

import functools
import random
from collections import Counter
from typing import NamedTuple

import torch

from tests.hosts import parts
from tests.hosts.fake_vllm.api import LogprobsTensors, SamplingParams

_model = functools.cache(parts.tiny_model)


class Row(NamedTuple):
    """What one row of logits follows from."""

    params: SamplingParams
    prompt: list[int]
    output: list[int]


def without_images(token_ids):
    """An id past the vocabulary is an image's placeholder, in which this model sees nothing."""
    return tuple(token for token in token_ids if token < parts.VOCAB)


@functools.cache
@torch.no_grad()
def _next_logits(token_ids):
    return _model()(torch.tensor([token_ids or [0]])).logits[0, -1]


def logits_after(histories):
    return torch.stack([_next_logits(without_images(history)) for history in histories])


def mask_and_bias(logits, rows):
    for values, (params, _, output) in zip(logits, rows, strict=True):
        if params.allowed_token_ids is not None:
            values[sorted(set(range(parts.VOCAB)) - set(params.allowed_token_ids))] = -torch.inf
        if len(output) < params.min_tokens:
            values[sorted(params.all_stop_token_ids)] = -torch.inf
        for token, bias in (params.logit_bias or {}).items():
            values[token] += bias


def penalise(logits, rows):
    for values, (params, prompt, output) in zip(logits, rows, strict=True):
        seen, factor = sorted({*without_images(prompt), *output}), params.repetition_penalty
        values[seen] = torch.where(values[seen] > 0, values[seen] / factor, values[seen] * factor)
        for token, count in Counter(output).items():
            values[token] -= params.presence_penalty + count * params.frequency_penalty


def draw(logits, rows):
    """The tokens, and the logits that they were drawn from. A seed's stream is not logitsmith's."""
    shaped = torch.stack([_shape(values, row.params) for values, row in zip(logits, rows, strict=True)])
    tokens = [_token(values, row) for values, row in zip(shaped, rows, strict=True)]
    return torch.tensor(tokens, device=logits.device), shaped


def _shape(values, params):
    if params.temperature == 0:
        return values
    values, order = (values / params.temperature).sort(descending=True)
    values[(values - values[0]).exp() < params.min_p] = -torch.inf
    values[params.top_k or len(values) :] = -torch.inf
    if params.top_p < 1:
        weights = values.softmax(0)
        values[weights.cumsum(0) - weights >= params.top_p] = -torch.inf
    return values[order.argsort()]


def _token(values, row):
    assert values.max().isfinite(), "vLLM was left a row with no token to draw"
    if row.params.temperature == 0:
        return int(values.argmax())
    stream = random.Random(f"{row.params.seed}/{row.prompt}/{len(row.output)}")
    return stream.choices(range(len(values)), values.softmax(0).tolist())[0]


def wants_logprobs(params):
    return params.logprobs is not None or bool(params.logprob_token_ids)


def listed_count(params):
    return len(params.logprob_token_ids or ()) or params.logprobs or 0


def score(logits, tokens, rows):
    logprobs, width = logits.log_softmax(1), max(listed_count(row.params) for row in rows)
    ids = torch.cat([tokens[:, None], logprobs.topk(width).indices], 1)
    for listed, row in zip(ids, rows, strict=True):
        if named := row.params.logprob_token_ids:
            listed[1 : 1 + len(named)] = torch.tensor(named)
    values = logprobs.gather(1, ids)
    return LogprobsTensors(ids, values, (logprobs >= values[:, :1]).sum(1))
