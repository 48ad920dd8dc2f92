"""The two hooks that `decode` puts in transformers' loop: one chooses each row's token, the other ends rows."""

import logging
import math
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import torch

from logitsmith.contracts import TokenDetail
from logitsmith.hosts.common.rows import select_rows, without_placeholders
from logitsmith.params import SamplingParams
from logitsmith.params.errors import refusal
from logitsmith.sampler import Sampler
from logitsmith.text.stops import StopChecker

logger = logging.getLogger("logitsmith")


@dataclass(slots=True)
class Row:
    params: SamplingParams
    prompt: list[int]
    choice: int
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    stops: StopChecker = field(init=False)  # set on admission
    details: list[TokenDetail] = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    error: str | None = None
    telemetry_lost: int | None = None  # records, if the row is logged


class DecodeHooks:
    """Holds one `generate()` call's rows in a sampler, for as long as its `with` block lasts."""

    def __init__(
        self, rows: list[Row], make_sampler: Callable[[torch.Tensor], Sampler], criteria: Any, config: Any
    ) -> None:
        self._rows, self._make_sampler, self._criteria = rows, make_sampler, criteria
        self._sampler: Sampler | None = None  # made at the first step, since only the logits tell their width
        pad = config._pad_token_tensor  # noqa: SLF001
        self._pad = 0 if pad is None else int(pad)
        self._reports = bool(config.return_dict_in_generate)
        self._keeps_logits = bool(self._reports and config.output_logits)
        self._scores: list[torch.Tensor] | None = [] if self._reports and config.output_scores else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._sampler is not None:
            receipts = [self._sampler.finish_later(row.id) for row in self._rows]  # so that they share one deadline
            for row, receipt in zip(self._rows, receipts, strict=True):
                if receipt is not None and receipt.wait():
                    row.telemetry_lost = receipt.lost

    def logits_processor(self, input_ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """Scores in which only the chosen token is left, or the padding token in a row that has ended."""
        live = [index for index, row in enumerate(self._rows) if row.finish_reason is None]
        tokens = [self._pad] * len(logits)
        for index, token in zip(live, self._step(logits, live), strict=True):
            tokens[index] = token
        scores = torch.empty_like(logits) if self._keeps_logits else logits
        return scores.fill_(-math.inf).scatter_(1, torch.tensor(tokens, device=logits.device)[:, None], 0.0)

    def stopping_criterion(self, input_ids: torch.Tensor, scores: Any, **options: Any) -> torch.Tensor:
        limit = self._criteria.max_length
        reason = "length" if limit is not None and input_ids.shape[1] >= limit else "stop"
        scores = scores if self._scores is None else tuple(self._scores)
        for row, stopped in zip(self._rows, self._criteria(input_ids, scores, **options).tolist(), strict=True):
            row.finish_reason = row.finish_reason or (reason if stopped else None)
        return torch.tensor([row.finish_reason is not None for row in self._rows], device=input_ids.device)

    def extend_output(self, output: Any) -> Any:
        if self._reports:
            if self._scores is not None:
                output.scores = tuple(self._scores[: len(output.scores)])
            output.details = [row.details for row in self._rows]
            output.finish_reasons = [row.finish_reason for row in self._rows]
            output.stop_reasons = [row.stop_reason for row in self._rows]
            output.errors = [row.error for row in self._rows]
            output.telemetry_lost = [row.telemetry_lost for row in self._rows]
        return output

    def _step(self, logits: torch.Tensor, live: list[int]) -> list[int]:
        sampler = self._admit(logits) if self._sampler is None else self._sampler
        rows = [self._rows[index] for index in live]
        ids, given = [row.id for row in rows], select_rows(logits, live, logits.shape[1])
        if self._scores is not None:
            self._scores.append(torch.zeros_like(logits))
            self._scores[-1][live] = sampler.probabilities(given, ids).log()
        step = sampler.step(given, ids)
        tokens, stops = step.token_ids.tolist(), step.row_stops
        for index, (row, token) in enumerate(zip(rows, tokens, strict=True)):
            if token < 0:
                row.finish_reason, row.error, tokens[index] = "error", step.row_errors[index], self._pad
                logger.warning("row %d has failed, and is padded from here on: %r", live[index], row.error)
                continue
            row.stops.push(token)
            if row.stops.has_stopped or index in stops:
                row.finish_reason = "stop"
                row.stop_reason = row.stops.stop_reason if row.stops.has_stopped else stops[index]
            elif row.stops.length == row.params.max_tokens:
                row.finish_reason = "length"
            if self._reports:
                row.details.append(step.detail(index))
        return tokens

    def _admit(self, logits: torch.Tensor) -> Sampler:
        sampler = self._sampler = self._make_sampler(logits)
        for row in self._rows:
            if row.params.stop and sampler.vocabulary.tokenizer is None:
                raise refusal("stop", row.params.stop, "needs generate(tokenizer=...)")
            prompt = without_placeholders(row.prompt, sampler.vocabulary.size)
            row.stops = StopChecker(row.params, sampler.vocabulary)
            sampler.add(row.id, row.params, prompt_ids=prompt, choice=row.choice)
        return sampler
