"""The base classes and the parameters of vLLM's V1 interface."""

from __future__ import annotations

import copy
import inspect
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from logitsmith.batch.protocol import BatchProcessor, BatchUpdate
from logitsmith.batch.tracker import apply_update

if TYPE_CHECKING:
    import torch

RequestLogitsProcessor = Callable[..., Any]

_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("seed", "logprobs", "prompt_logprobs", "structured_outputs", "logit_bias", "allowed_token_ids")),
    **dict.fromkeys(("extra_args", "thinking_token_budget", "eos_token_id")),
    **dict.fromkeys(("temperature", "top_p", "repetition_penalty"), 1.0),
    **dict.fromkeys(("min_p", "presence_penalty", "frequency_penalty"), 0.0),
    **dict.fromkeys(("detokenize", "skip_special_tokens", "spaces_between_special_tokens"), True),
    **dict.fromkeys(("ignore_eos", "include_stop_str_in_output"), False),
    "n": 1,
    "top_k": 0,
    "min_tokens": 0,
    "max_tokens": 16,
}


class SamplingParams:
    """vLLM's fields and defaults. It checks nothing, since a file may build some for a demonstration of its own."""

    ignore_eos: bool

    def __init__(self, **fields: Any) -> None:
        empty: dict[str, Any] = {"stop": [], "stop_token_ids": [], "bad_words": [], "all_stop_token_ids": set()}
        vars(self).update(_DEFAULTS | empty | fields)

    def __repr__(self) -> str:
        return f"SamplingParams({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def update_from_generation_config(self, generation_config: Any, eos_token_id: int | None = None) -> None:
        self.eos_token_id = None if self.ignore_eos else eos_token_id


class LogitsProcessor(BatchProcessor):
    """A class of its own, since its subclasses get vLLM's parameters, and other batch processors get ours."""

    def __init__(self, vllm_config: Any, device: torch.device, is_pin_memory: bool) -> None:
        pass


class AdapterLogitsProcessor(LogitsProcessor):
    """Runs one callable for each request. Subclasses in the wild also reach for `req_info` and `_new_state`."""

    def __init__(self, vllm_config: Any, device: torch.device, is_pin_memory: bool) -> None:
        self.req_info: dict[int, partial[torch.Tensor]] = {}

    @abstractmethod
    def new_req_logits_processor(self, params: Any) -> RequestLogitsProcessor | None:
        """The request's callable, or None to leave the request alone."""

    def _new_state(self, params: Any, prompt_ids: list[int] | None, output_ids: list[int]) -> partial[Any] | None:
        function = self.new_req_logits_processor(params)
        if not function:
            return None
        # vLLM counts every parameter, optional or not, so `(*args)` gets no prompt.
        takes_prompt = len(inspect.signature(function).parameters) == 3
        return partial(function, prompt_ids, output_ids) if takes_prompt else partial(function, output_ids)

    def update_state(self, batch_update: BatchUpdate | None) -> None:
        apply_update(self.req_info, batch_update, self._new_state)

    def apply(self, logits: torch.Tensor) -> torch.Tensor:
        for row, function in self.req_info.items():
            logits[row] = function(logits[row])
        return logits
