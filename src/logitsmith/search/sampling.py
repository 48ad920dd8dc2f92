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
    log_z = float(logits.logsumexp(0))
    shared: dict[str, Any] = {}
    if params.logprobs is not None:
        top = peek_top(sampler.score(logits[None].float(), [0], logprobs=params.logprobs)[0])
        shared["top"] = packed_top(list(top), list(top.values()))
    if params.stats:
        entropy = float(torch.special.entr(logits.softmax(0)).sum())
        log_z_temperature = float((logits / (params.temperature or 1)).logsumexp(0))
        shared |= {"entropy": entropy, "log_z": log_z, "log_z_temperature": log_z_temperature}
    described = []
    for token in tokens:
        logit, own = float(logits[token.token_id]), dict(shared)
        if params.logprobs is not None:
            ahead = (logits > logit).count_nonzero() + (logits[: token.token_id] == logit).count_nonzero()
            own |= {"logprob": logit - log_z, "rank": 1 + int(ahead)}
        detail = TokenDetail(token.token_id, logit=logit if params.stats else None, **own)
        described.append(token._replace(detail=detail))
    return described
