"""The slow path: the model reads one sequence at a time, into the cache that transformers makes for it."""

import copy
import inspect
import math
from dataclasses import dataclass, field
from typing import Any

import torch

# Whichever of these a model's output has is also the argument that takes the cache back.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


@dataclass(slots=True, eq=False)
class State:
    """What the model keeps of one sequence. Recurrent layers sum their tokens up, so it can never be cut short."""

    token_ids: list[int] = field(default_factory=list)
    cache: dict[str, Any] = field(default_factory=dict)  # as a keyword argument of the model

    @torch.inference_mode()
    def copy_from(self, other: "State") -> None:
        self.token_ids, self.cache = other.token_ids, copy.deepcopy(other.cache)


class SerialReader:
    def __init__(self, module: Any, most_new_tokens: float = math.inf) -> None:
        self._module = module
        arguments = inspect.signature(module.forward).parameters
        self._trims_logits = "logits_to_keep" in arguments
        self._takes_positions = "position_ids" in arguments and not reserved_positions(module)
        # That a pass can add to a cache: any number, one, or none. Given more, the model reads from the start again.
        self.most_new_tokens = most_new_tokens

    @torch.inference_mode()
    def read(self, state: State, token_ids: list[int], rows: int) -> torch.Tensor:
        """Bring the state up to these tokens, and return the logits of the last `rows` of them, which must be new."""
        if not state.cache or len(token_ids) - len(state.token_ids) > self.most_new_tokens:
            state.token_ids, state.cache = [], {}
        output = self._module(**self._inputs(token_ids, len(state.token_ids), rows), **state.cache)
        state.token_ids = token_ids
        if self.most_new_tokens:
            state.cache = {name: part for name, part in output.items() if name in _CACHE_NAMES}
        logits: torch.Tensor = output.logits[0]
        return logits[len(logits) - rows :]

    def _inputs(self, token_ids: list[int], start: int, rows: int) -> dict[str, Any]:
        device = self._module.device
        inputs: dict[str, Any] = {"use_cache": self.most_new_tokens > 0, "return_dict": True}
        inputs["input_ids"] = torch.tensor([token_ids[start:]], device=device)
        if self._takes_positions and start:  # some models would start every pass at 0
            inputs["position_ids"] = torch.arange(start, len(token_ids), device=device)[None]
        if self._trims_logits:
            inputs["logits_to_keep"] = max(rows, 1)  # 0 would keep all
        return inputs


def reserved_positions(module: Any) -> int:
    """RoBERTa and its kin number their positions themselves, from the one after the padding's."""
    tables = (layer for name, layer in module.named_modules() if name.endswith(".position_embeddings"))
    padding = getattr(next(tables, None), "padding_idx", None)
    return 0 if padding is None else int(padding) + 1
