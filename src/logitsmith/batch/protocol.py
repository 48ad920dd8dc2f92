"""Processors that keep their own state for a whole batch, shaped as vLLM's V1 interface."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


class MoveDirectionality(Enum):
    UNIDIRECTIONAL = auto()  # the source row is left empty, and the target's occupant is gone
    SWAP = auto()


@dataclass(frozen=True)
class BatchUpdate:
    """How the rows changed since the last step. Apply `removed`, then `added`, then `moved` in order."""

    batch_size: int
    removed: Sequence[int]
    added: Sequence[tuple[int, Any, list[int] | None, list[int]]]  # row, params, prompt ids, live output ids
    moved: Sequence[tuple[int, int, MoveDirectionality]]  # from, to


class BatchProcessor(ABC):
    """Sees every row of every step, and keeps track of which request is in each row itself."""

    def __init__(self, config: Any, device: torch.device, is_pin_memory: bool) -> None:  # noqa: B027
        """`config` is shaped as vLLM's, with the vocabulary's size, the tokenizer's name and `max_num_seqs`."""

    @classmethod  # noqa: B027
    def validate_params(cls, params: Any) -> None:
        """Raise ValueError to refuse a request."""

    @abstractmethod
    def is_argmax_invariant(self) -> bool:
        """Whether `apply` never changes which token is the largest."""

    @abstractmethod
    def update_state(self, batch_update: BatchUpdate | None) -> None:
        """Called before each step, with None if the rows are as they were."""

    @abstractmethod
    def apply(self, logits: torch.Tensor) -> torch.Tensor:
        """Return the float32 [rows, vocab] logits, changed in place or not."""
