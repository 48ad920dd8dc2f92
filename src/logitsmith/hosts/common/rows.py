"""A host's rows of logits and its prompts, which may both be wider than our vocabulary."""

import math
from collections.abc import Iterable

import torch


def without_placeholders(prompt: Iterable[int], vocab_size: int) -> list[int]:
    """A multimodal prompt holds ids outside the vocabulary, which stand for an image and are never drawn."""
    return [token for token in prompt if 0 <= token < vocab_size]


def select_rows(logits: torch.Tensor, rows: list[int], vocab_size: int) -> torch.Tensor:
    """These rows, less the host's padding columns. There is no copy if they are all the rows, in order."""
    if rows == list(range(len(logits))):
        return logits[:, :vocab_size]
    return logits.index_select(0, to_device(rows, logits))[:, :vocab_size]


def force_tokens(logits: torch.Tensor, rows: list[int], tokens: int | torch.Tensor, score: float = 0.0) -> None:
    """Leave one token in each row. With EOS, this is how a request is ended in a host that cannot fail one."""
    logits[rows] = -math.inf
    logits[rows, tokens] = score


def to_device(values: list[int], like: torch.Tensor) -> torch.Tensor:
    """Upload a list. Only from pinned memory, and so only on CUDA, is it safe not to wait for the copy."""
    return torch.tensor(values, pin_memory=like.is_cuda).to(like.device, non_blocking=like.is_cuda)
