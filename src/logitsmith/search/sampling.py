"""A job's work in a `Sampler`, which is the same in every engine."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from logitsmith.contracts import TokenDetail
from logitsmith.contracts.detail import packed_top, peek_top
from logitsmith.params import InvalidRequest, SamplingParams
from logitsmith.sampler import Sampler, Snapshot
from logitsmith.search.paths import Token


def drawn_tokens(snapshot: Snapshot, details: Sequence[TokenDetail]) -> list[Token]:
    """The last tokens of a sequence that has `search` among its parameters, one for each of `details`."""
    records = snapshot.records["search"][len(snapshot.output_ids) - len(details) :]
    return [
        Token(detail.token_id, log_p, log_q, entropy, confidence, detail)
        for detail, (log_p, log_q, entropy, confidence) in zip(details, records, strict=True)
    ]


def best_next_tokens(
    sampler: Sampler, logits: torch.Tensor, request_ids: Sequence[Hashable], counts: Sequence[int]
) -> list[list[Token] | str | InvalidRequest]:
    """Each row's best tokens after its processors, or why it has none. Nothing is committed.

    As in transformers, processors are given logprobs, and what they leave is not normalised again.
    """
    processed = sampler.process(logits.float().log_softmax(-1), request_ids)
    best = processed.logits.topk(min(max(counts), logits.shape[1]))
    answers: list[list[Token] | str | InvalidRequest] = [
        [Token(*pair) for pair in zip(token_ids[:count], scores, strict=False) if pair[1] > -math.inf]
        for token_ids, scores, count in zip(best.indices.tolist(), best.values.tolist(), counts, strict=True)
    ]
    for row in processed.drawn_rows:
        reason = "beam search draws no token, so no processor can observe the draw or set its parameters"
        answers[row] = InvalidRequest(f"search: {reason}", "search")
    for row, cause in processed.row_errors.items():
        answers[row] = cause
    return answers


def with_details(sampler: Sampler, logits: torch.Tensor, tokens: list[Token], params: SamplingParams) -> list[Token]:
    """The best next tokens of one row of raw `logits`, with the logprobs and statistics that the request asks for."""
    if params.logprobs is None and not params.stats:
        return tokens
    logits = logits.double()
    log_z, token_ids = float(logits.logsumexp(0)), [token.token_id for token in tokens]
    own_logits = logits[token_ids]
    shared: dict[str, Any] = {}
    if params.stats:
        entropy = float(torch.special.entr(logits.softmax(0)).sum())
        log_z_temperature = float((logits / (params.temperature or 1)).nan_to_num().logsumexp(0))
        shared |= {"entropy": entropy, "log_z": log_z, "log_z_temperature": log_z_temperature}
    details: list[dict[str, Any]] = [
        shared | {"logit": logit if params.stats else None} for logit in own_logits.tolist()
    ]
    if params.logprobs is not None:
        top = peek_top(sampler.score(logits[None].float(), [0], logprobs=params.logprobs)[0])
        packed = packed_top(list(top), list(top.values()))
        for detail, logit, rank in zip(details, own_logits.tolist(), _ranks(logits, token_ids), strict=True):
            detail |= {"logprob": logit - log_z, "rank": rank, "top": packed}
    return [
        token._replace(detail=TokenDetail(token.token_id, **own)) for token, own in zip(tokens, details, strict=True)
    ]


def _ranks(logits: torch.Tensor, token_ids: list[int]) -> list[int]:
    """From 1, with ties to the lower id. Only the tokens that are at least as likely as one of these are sorted."""
    rivals = (logits >= logits[token_ids].min()).nonzero()[:, 0]
    ranks = torch.empty_like(logits, dtype=torch.int64)
    ranks[rivals[logits[rivals].argsort(descending=True, stable=True)]] = torch.arange(
        len(rivals), device=logits.device
    )
    found: list[int] = (ranks[token_ids] + 1).tolist()
    return found
