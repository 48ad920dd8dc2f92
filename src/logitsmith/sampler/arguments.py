"""Checks of the token ids and logits that callers pass in."""

from array import array
from collections.abc import Sized
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from logitsmith.kernels.backend import DTYPES
from logitsmith.params.errors import refusal

Logits = torch.Tensor | NDArray[np.floating[Any]]

_SHORT = 4096


def token_array(token_ids: Any, vocab_size: int, name: str) -> "array[int]":
    """Token ids in any ordinary form as an array, or a refusal that names the field."""
    if type(token_ids) in (list, tuple) and (packed := _packed(token_ids, vocab_size)) is not None:
        return packed
    allowed = f"must be token ids from 0 to {vocab_size - 1}"
    try:
        ids = np.asarray(token_ids.cpu() if hasattr(token_ids, "cpu") else token_ids)
    except ValueError:
        raise refusal(name, token_ids, allowed) from None
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise refusal(name, token_ids, allowed)
    if ids.size and not (ids.min() >= 0 and ids.max() < vocab_size):
        raise refusal(name, int(ids[(ids < 0) | (ids >= vocab_size)][0]), allowed)
    return array("i", ids.astype(np.int32).tobytes())


def _packed(token_ids: Any, vocab_size: int) -> "array[int] | None":
    """A short list of good ids, which Python converts before NumPy could start."""
    if len(token_ids) > _SHORT or (token_ids and type(token_ids[0]) is not int):
        return None
    try:
        ids = array("I", token_ids)
    except (OverflowError, TypeError):
        return None
    return array("i", ids.tobytes()) if max(token_ids, default=0) < vocab_size else None


def token_list(given: Any, vocab_size: int, name: str = "token_ids") -> list[int]:
    """One token id or several, as a list."""
    given = given.tolist() if hasattr(given, "tolist") else given
    return token_array(given if isinstance(given, Sized) else [given], vocab_size, name).tolist()


def checked_logits(logits: Logits, shape: tuple[int, int], device_type: str) -> torch.Tensor:
    """The logits in a form that the kernels can read by address, or an error that says why they cannot."""
    if isinstance(logits, np.ndarray) and logits.dtype.kind == "f":
        logits = _as_tensor(logits)
    if not isinstance(logits, torch.Tensor) or logits.dtype not in DTYPES or logits.layout != torch.strided:
        got = f"{logits.dtype} ({logits.layout})" if isinstance(logits, torch.Tensor) else type(logits).__name__
        raise TypeError(
            f"logits must be a dense float32, bfloat16 or float16 tensor, or a NumPy array of floats, got {got}"
        )
    if logits.shape != shape:
        raise ValueError(f"logits must have the shape {shape}, got {tuple(logits.shape)}")
    if not (logits.is_cpu if device_type == "cpu" else logits.device.type == device_type):
        raise ValueError(f"the logits are on {logits.device}, but the sampler is for {device_type}")
    if shape[0] and (logits.is_cpu or logits.is_cuda) and not _has_memory(logits):
        got = f"a {type(logits).__name__} with none (for a DTensor, pass its full_tensor())"
        raise TypeError(f"logits must have memory of their own, got {got}")
    logits = logits.resolve_neg() if logits.is_neg() else logits
    return logits.detach() if logits.requires_grad else logits


def _as_tensor(logits: NDArray[np.floating[Any]]) -> torch.Tensor:
    """Without a copy where torch allows that. NumPy's default, float64, is rounded to the kernels' float32."""
    dtype = np.float16 if logits.dtype == np.float16 else np.float32
    return torch.from_numpy(np.require(logits, dtype, ["C_CONTIGUOUS", "ALIGNED", "WRITEABLE"]))


def _has_memory(logits: torch.Tensor) -> bool:
    """The address of a wrapper such as DTensor, or of a freed tensor, is only an offset from null."""
    return logits.data_ptr() > logits.storage_offset() * logits.itemsize
