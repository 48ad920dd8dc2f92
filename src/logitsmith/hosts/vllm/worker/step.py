"""Does a whole step in place of vLLM's sampler, and restates the result in vLLM's tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from logitsmith.hosts.vllm import translate
from logitsmith.hosts.vllm.requests import Core, Request, describe
from logitsmith.sampler import Step


@dataclass(eq=False, slots=True)
class Member:
    """A request whose tokens our sampler draws and commits, so that it need not read them back."""

    request: Request
    is_theirs: bool  # vLLM's sampler draws its tokens
    needs_theirs: bool  # vLLM's sampler must run, for that or for its logprobs
    length: int | None = None  # of the output in the sampler, once it is admitted
    output: list[int] | None = None  # kept for a logged request, to see where it ends
    has_ended: bool = False  # though vLLM may yet run it for a step or more


class Draw(NamedTuple):
    tokens: torch.Tensor  # int64 [rows]
    rows: list[int]  # those that `step` holds
    step: Step | None


class Drawer:
    def __init__(self, core: Core) -> None:
        self._core, self._sampler = core, core.sampler
        self._unread: Step | None = None

    def open(self, theirs: Any) -> Member:
        translator, size = self._core.translator, self._sampler.vocabulary.size
        request = self._core.open(theirs, lambda given: translator.for_worker(given, size))
        is_theirs = bool(translate.drawn_by_vllm(theirs)) and not request.cause
        return Member(request, is_theirs, is_theirs or translate.scored_by_vllm(theirs))

    def close(self, member: Member) -> None:
        self._core.close(member.request)

    def catch_up(self, member: Member, prompt: Sequence[int], output: Sequence[int]) -> None:
        """Admit the request, or follow an output whose length is not the one that we made."""
        request, known = member.request, member.length
        member.length = len(output)
        if request.cause or member.is_theirs:
            return
        if request.is_logged:
            member.output, member.has_ended = list(output), False
        try:
            if known is None:
                request.prompt = prompt
                self._core.admit(request, output)
            elif known > len(output):
                self._sampler.rewind(request, known - len(output))
            else:
                self._sampler.commit([request], [output[known:]])
        except Exception as error:
            request.fail(describe(error))

    def draw(self, logits: torch.Tensor, members: Sequence[Member | None]) -> Draw:
        """A token for each row. A row with no member is part-way through its prefill, and gets any."""
        self._read_errors()
        due = {row: member for row, member in enumerate(members) if member and not member.is_theirs}
        rows = [row for row, member in due.items() if not (member.request.cause or member.has_ended)]
        step = self._step(logits, rows, [due[row].request for row in rows]) if rows else None
        for member in due.values():
            member.length = (member.length or 0) + 1
        tokens = logits.new_full((len(logits),), -1, dtype=torch.int64) if step is None else step.token_ids
        if step is not None and len(rows) < len(logits):
            tokens = tokens.new_full((len(logits),), -1).index_copy_(0, _on_device(rows, logits), tokens)
        if not tokens.is_cpu or tokens.min() < 0:
            endings = _on_device([member.request.eos if member else 0 for member in members], logits)
            tokens, self._unread = torch.where(tokens < 0, endings, tokens), step
        if tokens.is_cpu:
            self._read_errors()
        if logged := {row: due[row] for row in rows if due[row].output is not None}:
            self._log(logged, tokens.tolist())
        return Draw(tokens, rows, step)

    def _log(self, members: dict[int, Member], tokens: list[int]) -> None:
        """Have the step's records stored before its tokens leave, and let none follow a request's last token."""
        for row, member in members.items():
            output = member.output = member.output or []
            output.append(tokens[row])
            member.has_ended = self._core.has_ended(member.request, output)
        self._sampler.flush()

    def _step(self, logits: torch.Tensor, rows: list[int], requests: list[Request]) -> Step | None:
        given = logits if len(rows) == len(logits) else logits.index_select(0, _on_device(rows, logits))
        try:
            return self._sampler.step(given[:, : self._sampler.vocabulary.size], requests)
        except Exception as error:
            cause = describe(error)
            for request in requests:
                request.fail(cause)
            return None

    def _read_errors(self) -> None:
        """Off the CPU this is put off for a step, so that the host never waits for the step that it has just begun."""
        if self._unread is not None:
            for request, cause in self._unread.errors.items():
                request.fail(cause)  # type: ignore[attr-defined]
            self._unread = None


def _on_device(values: list[int], logits: torch.Tensor) -> torch.Tensor:
    return torch.tensor(values, pin_memory=logits.is_cuda).to(logits.device, non_blocking=True)


def logprob_columns(draw: Draw) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Token ids and logprobs, the chosen token's first, and its rank. Rows that did not ask hold harmless values."""
    width = 0 if draw.step is None else draw.step.top_token_ids.shape[1]
    ids = draw.tokens.new_full((len(draw.tokens), 1 + width), -1)
    values = torch.full_like(ids, -math.inf, dtype=torch.float32)
    ids[:, 0], values[:, 0], ranks = draw.tokens, 0.0, torch.ones_like(draw.tokens)
    if (step := draw.step) is not None:
        rows = _on_device(draw.rows, ids)
        ids[rows, 1:], values[rows, 1:] = step.top_token_ids, step.top_logprobs.float()
        values[rows, 0], ranks[rows] = step.logprobs.nan_to_num(0.0).float(), step.ranks.nan_to_num(1.0).long()
    return torch.where(ids < 0, _unlisted(ids), ids).int(), values, ranks


def _unlisted(ids: torch.Tensor) -> torch.Tensor:
    """The lowest id that each row lacks. vLLM decodes padding too, and it would overwrite a listed token's entry."""
    width = ids.shape[1]
    seen = ids.new_zeros((len(ids), width + 2)).scatter_(1, ids.clamp(-1, width) + 1, 1)
    return seen[:, 1:].argmin(1, keepdim=True)
