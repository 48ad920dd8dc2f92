"""Moving host arrays to a device, and row-wise arithmetic that is safe around minus infinity."""

from math import inf
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Flags = NDArray[np.bool_]


def wide_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def send(array: NDArray[Any], device: torch.device) -> Tensor:
    """A copy on the device, which on CUDA is made without waiting. Floats become the widest that it has."""
    tensor = torch.from_numpy(array.copy())
    if tensor.is_floating_point():
        tensor = tensor.to(wide_dtype(device))
    if device.type == "cuda":
        # Only CUDA's pinned allocator keeps a freed source alive until an asynchronous copy has read it.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def widen(values: Tensor) -> Tensor:
    return values.to(wide_dtype(values.device))


def finite(values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    limit = torch.finfo(dtype or values.dtype).max
    return values.clamp(-limit, limit)


def positive(values: Tensor) -> Tensor:
    limits = torch.finfo(values.dtype)
    return values.clamp(limits.tiny, limits.max)


def gaps(logits: Tensor) -> Tensor:
    """Each logit less its row's largest, as a new wide tensor."""
    return widen(logits) - logits.amax(1, keepdim=True)


def entropy(scores: Tensor) -> Tensor:
    """[rows, 1], in nats, of scores whose largest is 0."""
    weights = scores.exp()
    # The top token's weight is left out of the sum, so that a nearly certain row keeps its relative precision.
    rest = weights.scatter(1, scores.argmax(1, keepdim=True), 0.0).sum(1, keepdim=True)
    return rest.log1p() - (weights * finite(scores)).sum(1, keepdim=True) / (1 + rest)


def leading(logits: Tensor, last: Tensor, count: Tensor) -> Tensor:
    """Flags each row's `count` largest logits, of which the least is `last`. Ties go to the lower id."""
    above, tied = logits > last, logits == last
    return above | (tied & (tied.cumsum(1, dtype=torch.int32) <= count - above.sum(1, keepdim=True)))


def only(logits: Tensor, tokens: Tensor) -> Tensor:
    """Flags one token, [rows, 1], in each row."""
    return torch.zeros_like(logits, dtype=torch.bool).scatter_(1, tokens, True)


def unmasked(logits: Tensor) -> Tensor:
    return logits > -inf
