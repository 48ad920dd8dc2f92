"""`LogitsAdapter`: logitsmith as the last item of `logits_processors`, in mlx-lm's own calls."""

import logging
import math
from collections.abc import Iterable
from typing import Any

import mlx.core as mx
import numpy as np

from logitsmith.contracts.results import Choice
from logitsmith.hosts.common.completion import Completion, check_params, finish_all
from logitsmith.hosts.common.handover import refuse_host_fields
from logitsmith.hosts.mlx.draws import Draws
from logitsmith.hosts.mlx.model import sampler_for
from logitsmith.params import SamplingParams
from logitsmith.params.errors import refusal
from logitsmith.sampler import Sampler
from logitsmith.text.prompts import checked_token_ids

logger = logging.getLogger("logitsmith")

_LEFT_TO_MLX_LM = ("n", "max_tokens", "stop", "ignore_eos", "skip_special_tokens", "include_stop_str_in_output")


class LogitsAdapter:
    """Draws one request's tokens, and leaves each as the only one that mlx-lm's sampler can take.

    After a failure, a processor's stop or one of `stop_token_ids`, the token is EOS. `finish` tells which it was.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        prompt_ids: Any,
        params: SamplingParams,
        *,
        processors: Iterable[Any] = (),
        sampler: Sampler | None = None,
    ) -> None:
        check_params(params, "mlx-lm")
        refuse_host_fields(params, _LEFT_TO_MLX_LM, "mlx-lm")
        prompt_ids = prompt_ids.tolist() if hasattr(prompt_ids, "tolist") else prompt_ids
        if not isinstance(prompt_ids, list | tuple) or not prompt_ids:
            raise refusal("prompt_ids", prompt_ids, "must be the token ids that mlx-lm is given")
        self._sampler = sampler_for(model, tokenizer, processors, sampler)
        if not self._sampler.vocabulary.eos_token_ids:
            raise ValueError("a LogitsAdapter needs an EOS token, to end a request with")
        self._eos = self._sampler.vocabulary.eos_token_ids[0]
        self._endings = np.array([*self._sampler.vocabulary.eos_token_ids, *params.stop_token_ids])
        prompt_ids = checked_token_ids("prompt_ids", prompt_ids, self._sampler.vocabulary.size)
        self._completion = Completion(self._sampler, params, prompt_ids)
        self._draws = Draws(self._completion)
        self._logged_error: str | None = None

    def __call__(self, tokens: Any, logits: Any) -> Any:
        token = self._next_token(self._draws.output_in(tokens), logits)
        return mx.where(mx.arange(logits.shape[-1])[None] == token, 0.0, -math.inf).astype(logits.dtype)

    def finish(self, output_ids: Iterable[int]) -> Choice:
        """Given the tokens that mlx-lm returned, their details and how they ended. It also completes the telemetry."""
        if self._completion not in self._sampler:
            return self._completion.choice
        try:
            for token in output_ids:
                if not self._completion.has_ended:
                    self._draws.accept(int(token))
            self._completion.end("length")
        finally:
            finish_all([self._completion])
        return self._completion.choice

    def _next_token(self, output: np.ndarray, logits: Any) -> int:
        if np.isin(output, self._endings).any():
            return self._eos
        step = self._draws.draw(output, logits)
        if self._sampler.stop_reason(self._completion):
            return self._eos
        if cause := step.row_errors.get(0):
            if cause != self._logged_error:
                logger.warning("a request is forced to EOS: %r", cause)
            self._logged_error = cause
            return self._eos
        return step.detail(0).token_id
