"""The two hooks that `decode` puts in transformers' loop: one chooses each row's token, the other ends rows."""

import logging
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch

from logitsmith.contracts.results import FinishReason
from logitsmith.hosts.common.completion import Completion, finish_all
from logitsmith.hosts.common.rows import select_rows
from logitsmith.params import SamplingParams
from logitsmith.params.errors import refusal
from logitsmith.sampler import Sampler

logger = logging.getLogger("logitsmith")


class Row(NamedTuple):
    params: SamplingParams
    prompt: list[int]
    choice: int


class DecodeHooks:
    """Holds one `generate()` call's rows in a sampler, for as long as its `with` block lasts."""

    def __init__(
        self, rows: list[Row], make_sampler: Callable[[torch.Tensor], Sampler], criteria: Any, config: Any
    ) -> None:
        self._rows, self._make_sampler, self._criteria = rows, make_sampler, criteria
        self._completions: list[Completion] = []  # made at the first step, since only the logits tell their width
        pad = config._pad_token_tensor  # noqa: SLF001
        self._pad = 0 if pad is None else int(pad)
        self._reports = bool(config.return_dict_in_generate)
        self._keeps_logits = bool(self._reports and config.output_logits)
        self._scores: list[torch.Tensor] | None = [] if self._reports and config.output_scores else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        finish_all(self._completions)

    def logits_processor(self, input_ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """Scores in which only the chosen token is left, or the padding token in a row that has ended."""
        if not self._completions:
            self._admit(self._make_sampler(logits))
        live = [index for index, completion in enumerate(self._completions) if not completion.has_ended]
        tokens = [self._pad] * len(logits)
        for index, token in zip(live, self._step(logits, live), strict=True):
            tokens[index] = token
        scores = torch.empty_like(logits) if self._keeps_logits else logits
        return scores.fill_(-math.inf).scatter_(1, torch.tensor(tokens, device=logits.device)[:, None], 0.0)

    def stopping_criterion(self, input_ids: torch.Tensor, scores: Any, **options: Any) -> torch.Tensor:
        limit = self._criteria.max_length
        reason: FinishReason = "length" if limit is not None and input_ids.shape[1] >= limit else "stop"
        scores = scores if self._scores is None else tuple(self._scores)
        for completion, stopped in zip(
            self._completions, self._criteria(input_ids, scores, **options).tolist(), strict=True
        ):
            if stopped:
                completion.end(reason)
        return torch.tensor([completion.has_ended for completion in self._completions], device=input_ids.device)

    def extend_output(self, output: Any) -> Any:
        if self._reports:
            if self._scores is not None:
                output.scores = tuple(self._scores[: len(output.scores)])
            choices = [completion.choice for completion in self._completions]
            output.details = [choice.details for choice in choices]
            output.finish_reasons = [choice.finish_reason for choice in choices]
            output.stop_reasons = [choice.stop_reason for choice in choices]
            output.errors = [choice.error for choice in choices]
            output.telemetry_lost = [choice.telemetry_lost for choice in choices]
        return output

    def _step(self, logits: torch.Tensor, live: list[int]) -> list[int]:
        completions = [self._completions[index] for index in live]
        sampler, given = self._completions[0].sampler, select_rows(logits, live, logits.shape[1])
        if self._scores is not None:
            self._scores.append(torch.zeros_like(logits))
            self._scores[-1][live] = sampler.probabilities(given, completions).log()
        step = sampler.step(given, completions)
        for row, completion in enumerate(completions):
            completion.accept(step, row)
            if error := completion.choice.error:
                logger.warning("row %d has failed, and is padded from here on: %r", live[row], error)
        return [self._pad if each.choice.error else each.choice.token_ids[-1] for each in completions]

    def _admit(self, sampler: Sampler) -> None:
        for params, prompt, choice in self._rows:
            if params.stop and sampler.vocabulary.tokenizer is None:
                raise refusal("stop", params.stop, "needs generate(tokenizer=...)")
            self._completions.append(Completion(sampler, params, prompt, index=choice, wants_text=False))
