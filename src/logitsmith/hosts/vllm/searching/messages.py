"""What passes between `search` and vLLM's workers, as JSON through `LLM.collective_rpc`.

A job goes that way ahead of its vLLM request, which carries only the job's ticket. Messages and tickets are `bytes`,
which no HTTP client can send.
"""

import dataclasses
from typing import Any, NamedTuple

from logitsmith.contracts import TokenDetail
from logitsmith.search import Token

METHOD = "logitsmith_search"  # of vLLM's worker
TICKET_KEY = "logitsmith_ticket"  # in a request's `extra_args`


class Order(NamedTuple):
    """A job, as the worker needs it."""

    ticket: str
    search: int  # which of the call's prompts
    output_ids: list[int]  # to go on from; they end the vLLM request's prompt
    earlier: str | None  # the ticket of the job that left their records and random stream
    seed: int
    length: int  # of the output at which it is done
    best: int  # how many candidates to find, or 0 to draw tokens


class Report(NamedTuple):
    """What has come of a job."""

    tokens: list[Any]  # drawn, or the candidates; each is `packed`
    handed_ids: list[int]  # what vLLM was left to take
    has_stopped: bool
    stop_reason: str | None
    error: str | None
    is_refusal: bool  # whether the error is the request's fault


def ticket_of(vllm_params: Any) -> str | None:
    ticket = (vllm_params.extra_args or {}).get(TICKET_KEY)
    return ticket.decode(errors="replace") if isinstance(ticket, bytes) and ticket else None


def end_token(vocab_size: int) -> int:
    """The one stop token of a job's vLLM request. It is not EOS, which a search may ignore, and is seldom drawn."""
    return vocab_size - 1


def packed(token: Token) -> list[Any]:
    detail = token.detail or TokenDetail(token.token_id)
    return [*token[:-1], {each.name: getattr(detail, each.name) for each in dataclasses.fields(detail)}]


def unpacked(token: list[Any]) -> Token:
    token_id, log_p, log_q, entropy, confidence, detail = token
    top = detail["top"] and {int(key): value for key, value in detail["top"].items()}  # JSON's keys are text
    return Token(token_id, log_p, log_q, entropy, confidence, TokenDetail(**detail | {"top": top}))
