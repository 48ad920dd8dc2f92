"""`LogitsAdapter`: our processors as one item of an ordinary `logits_processor` list."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import LogitsProcessor

from logitsmith.contracts.vocabulary import eos_tuple
from logitsmith.hosts.common.frames import host_frames
from logitsmith.hosts.common.handover import Handover, choose_handover, refuse_host_fields, start_hand_over
from logitsmith.hosts.common.rows import force_tokens, without_placeholders
from logitsmith.hosts.transformers.prompts import for_each_prompt, shared_seed, unpadded
from logitsmith.params import InvalidRequest, SamplingParams
from logitsmith.params.sampling import in_stages
from logitsmith.registry.registry import Registry
from logitsmith.sampler import Sampler

logger = logging.getLogger("logitsmith")

_ACCEPTED = {"stop_token_ids", "ignore_eos", "strip_prefix_space", "prediction"}  # a prediction changes no result
_LEFT_TO_GENERATE = in_stages("engine", "observe") - _ACCEPTED
# The score of EOS in a row that has failed: the only one left to sample, yet a beam that takes it loses to any other.
_FAILED_SCORE = -1e9


class LogitsAdapter(LogitsProcessor):
    """Applies `sampling_params` to the scores of the prompts in `input_ids`, and leaves the draw to `generate()`.

    Every call reads each row's history afresh, so beams may reorder the rows and assisted decoding may rewind them.
    A row is forced to EOS after a failure or a processor's stop: `errors` has the causes, `stop_reasons` the reasons.
    """

    def __init__(
        self,
        sampling_params: SamplingParams | Sequence[SamplingParams],
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        *,
        tokenizer: Any = None,
        eos_token_ids: Iterable[int] | int | None = None,
        processors: Iterable[Any] = (),
    ) -> None:
        self.errors: dict[int, str] = {}
        self.stop_reasons: dict[int, str] = {}
        self._padded = input_ids.cpu().numpy().copy()
        self._prompts = unpadded(input_ids, attention_mask)
        self._params = for_each_prompt(sampling_params, len(input_ids))
        self._eos = eos_tuple(getattr(tokenizer, "eos_token_id", None) if eos_token_ids is None else eos_token_ids)
        if not self._eos and any(params.stop_token_ids for params in self._params):
            logger.warning("stop_token_ids cannot end a row: this LogitsAdapter was given no EOS token to end it with")
        registry = Registry(processors)
        for params in self._params:
            refuse_host_fields(params, _LEFT_TO_GENERATE, "generate()")
            registry.resolve(params)  # refuses a bad config now, though there is no sampler until scores give its width
        self._options = {"tokenizer": tokenizer, "processors": registry, "seed": shared_seed()}
        # By the scores' shape, since an assistant model's may differ: a sampler, and each prompt's handover.
        self._samplers: dict[tuple[int, ...], tuple[Sampler, list[Handover]]] = {}

    def __call__(self, input_ids: torch.LongTensor, scores: torch.FloatTensor) -> torch.FloatTensor:
        outputs = self._outputs(input_ids)
        if scores.shape not in self._samplers:
            self._samplers[scores.shape] = self._new_sampler(scores)
        sampler, handovers = self._samplers[scores.shape]
        copies, result = len(scores) // len(self._prompts), scores.clone()
        groups: dict[Handover, list[int]] = {}
        for row, output in enumerate(outputs):
            params = self._params[row // copies]
            if not params.ignore_eos and np.isin(output, self._eos).any():
                continue  # generate() pads a finished row whatever its scores
            if self._eos and np.isin(output, params.stop_token_ids).any():
                force_tokens(result, [row], self._eos[0])  # generate() knows no other way to end a row
                continue
            sampler.sync(row, output)
            if reason := sampler.stop_reason(row):
                force_tokens(result, [row], self._ending(row, "stopped", reason))
                continue
            groups.setdefault(handovers[row // copies], []).append(row)
        for handover, rows in groups.items():
            finish = start_hand_over(sampler, handover, result, rows, rows)
            handed = finish()
            if handed.drawn_rows:
                _require_our_draw([self._params[row // copies] for row in handed.drawn_rows])
            self.stop_reasons |= handed.stops
            for row, cause in handed.errors.items():
                self._fail(result, row, cause)
        return result  # type: ignore[return-value]

    def _outputs(self, input_ids: torch.Tensor) -> NDArray[np.int64]:
        tokens, (prompts, width) = input_ids.cpu().numpy(), self._padded.shape
        if not np.array_equal(tokens[:, :width], self._padded.repeat(len(tokens) // prompts, axis=0)):
            raise ValueError("this LogitsAdapter was made for other input_ids: make one for each batch of prompts")
        return tokens[:, width:]

    def _new_sampler(self, scores: torch.Tensor) -> tuple[Sampler, list[Handover]]:
        if drawn_later := [params for params in self._params if params.after_thinking is not None]:
            _require_our_draw(drawn_later)  # now, and not when some row's thinking ends
        rows, size = scores.shape
        sampler = Sampler(size, eos_token_ids=self._eos, device=scores.device, **self._options)
        for row in range(rows):
            index, choice = divmod(row, rows // len(self._prompts))
            prompt = without_placeholders(self._prompts[index], size)
            sampler.add(row, self._params[index], prompt_ids=prompt, choice=choice)
        return sampler, [choose_handover(sampler, params) for params in self._params]

    def _ending(self, row: int, event: str, cause: str) -> int:
        if not self._eos:
            raise RuntimeError(f"row {row} has {event}, and there is no EOS token to end it with: {cause}")
        return self._eos[0]

    def _fail(self, scores: torch.Tensor, row: int, cause: str) -> None:
        eos = self._ending(row, "failed", cause)
        if self.errors.get(row) != cause:
            logger.warning("row %d is forced to EOS: %r", row, cause)
        self.errors[row] = cause
        force_tokens(scores, [row], eos, max(_FAILED_SCORE, torch.finfo(scores.dtype).min))


def _require_our_draw(each: list[SamplingParams]) -> None:
    """Refuse a `generate()` call that would go wrong if these requests' rows had only our own token left."""
    subject = "sampling_params: a processor that observes tokens or sets a step's parameters"
    for frame in host_frames("transformers"):
        # Such a row gives beams no choice, and assisted decoding commits the tokens of other calls.
        if "beam_search" in frame.f_code.co_name or "assisted" in frame.f_code.co_name:
            raise InvalidRequest(f"{subject} cannot run with beams or assisted decoding", "sampling_params")
        if frame.f_locals.get("do_sample") is False and any(params.temperature for params in each):
            remedy = "pass do_sample=True, or SamplingParams(temperature=0)"
            raise InvalidRequest(f"{subject} would sample, though generate() is greedy: {remedy}", "sampling_params")
