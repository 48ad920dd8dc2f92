"""The helpers that classes written for vLLM's V1 interface import, under the names that they use."""

import inspect
from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from logitsmith.batch.protocol import BatchProcessor, BatchUpdate
from logitsmith.batch.tracker import Admit, RowTracker, T, apply_update

if TYPE_CHECKING:
    import torch

LogitsProcessor = BatchProcessor


def process_dict_updates(req_entries: dict[int, T], batch_update: BatchUpdate | None, new_state: Admit[T]) -> bool:
    """As `RowTracker.update`, for a dict of the caller's. Returns whether the dict changed."""
    if batch_update is None:
        return False
    before = dict(req_entries)
    left = apply_update(req_entries, batch_update, new_state)
    return bool(left) or any(before.get(row) is not value for row, value in req_entries.items())


def takes_prompt(function: Callable[..., Any]) -> bool:
    """Whether a per-request callable is `(prompt_ids, output_ids, logits)` rather than `(output_ids, logits)`."""
    parameters = inspect.signature(function).parameters.values()
    positional = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    required = sum(each.default is each.empty for each in positional)
    if len(positional) < 2 or required > 3:
        raise TypeError("the callable must take (output_ids, logits) or (prompt_ids, output_ids, logits)")
    return required == 3


class AdapterLogitsProcessor(BatchProcessor):
    """Runs one callable for each request, on that request's row."""

    def __init__(self, vllm_config: Any, device: "torch.device", is_pin_memory: bool) -> None:
        self._callables = RowTracker(self._bind)

    @abstractmethod
    def new_req_logits_processor(self, params: Any) -> Callable[..., "torch.Tensor"] | None:
        """The request's callable, or None to leave the request alone."""

    def _bind(self, params: Any, prompt_ids: list[int] | None, output_ids: list[int]) -> tuple[Any, ...] | None:
        function = self.new_req_logits_processor(params)
        if function is None:
            return None
        if not takes_prompt(function):
            return function, output_ids
        if prompt_ids is None:
            raise ValueError("the callable takes the prompt's token ids, and this request has none")
        return function, prompt_ids, output_ids

    def update_state(self, batch_update: BatchUpdate | None) -> None:
        self._callables.update(batch_update)

    def apply(self, logits: "torch.Tensor") -> "torch.Tensor":
        for row, (function, *tokens) in self._callables.rows.items():
            logits[row] = function(*tokens, logits[row])
        return logits
