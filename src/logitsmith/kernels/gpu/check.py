"""Compares the kernels with the portable back end, before they are trusted on a device."""

import functools
import warnings
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from logitsmith.kernels import bitmask
from logitsmith.kernels.backend import Rows
from logitsmith.kernels.gpu.fused import Fused
from logitsmith.kernels.layout import ENTRY, NONE, SLOT, STOPS, Mode
from logitsmith.kernels.portable import PortableBackend
from logitsmith.kernels.state import State

_TOP = 3
_NEUTRAL = {"temperature": 0.8, "repetition_penalty": 1, "top_p": 1, "typical_p": 1, "stats": 1}
_PENALTIES = {"penalised": 1, "repetition_penalty": 1.2, "frequency_penalty": 0.3, "min_tokens": 1}
_PROBES: tuple[dict[str, Any], ...] = (
    {"temperature": 0},
    {"top_p": 0.9, "logprobs_mode": Mode.TEMPERATURE},
    {"min_p": 1e-6, "top_k": 200, "logprobs_mode": Mode.PROCESSED, **_PENALTIES},
)


@functools.cache
def kernels_agree(device: torch.device, dtype: torch.dtype, vocab_size: int) -> bool:
    """Whether the kernels for such logits compile, run and match. Warns, once, if they do not."""
    try:
        _compare(device, dtype, vocab_size)
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip()[:300]}"
        message = f"the Triton kernels failed their check on {device}, so the portable back end is used ({cause})"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return False
    return True


def _compare(device: torch.device, dtype: torch.dtype, size: int) -> None:
    """Two steps, so that the second sees what the device committed."""
    generator = np.random.default_rng(0)
    logits = torch.from_numpy(generator.standard_normal((len(_PROBES), size)) * 4).to(device, dtype)
    state, rows = _probes(size, generator)
    fused = Fused(size, device)
    for _ in range(2):
        ours, theirs = fused.sample(logits, state, rows), PortableBackend().sample(logits, state, rows)
        torch.testing.assert_close(ours._asdict(), theirs._asdict(), rtol=0, atol=1e-4, equal_nan=True)
        tokens = torch.as_tensor(ours.tokens)
        fused.advance(rows.slots, tokens)
        state.tally(rows.slots, tokens.cpu().numpy(), keep_mirror=True)


def _probes(size: int, generator: np.random.Generator) -> tuple[State, Rows]:
    state, top = State(size), min(_TOP, size)
    entries = np.zeros(len(tokens := np.unique(generator.integers(size, size=50))), ENTRY)
    entries["token"], entries["bias"], entries["seen"], entries["flags"][0] = tokens, 5, 1, STOPS
    mask = bitmask.pack(np.arange(size) % 3 != 2)
    slots = []
    for key, probe in enumerate(_PROBES):
        own_entries, own_mask = (entries, mask) if "penalised" in probe else (entries[:0], None)
        slots.append(state.open(_settings(probe, size, top), own_entries, own_mask, key, position=0))
    rows = Rows(np.array(slots), top, None, tokens.astype(np.int32), np.ones(len(tokens), np.float32), mask[None])
    extras = rows.with_extras()
    extras["mask"], extras["edit_end"][-1] = [0, NONE, NONE], len(tokens)
    return state, rows


def _settings(probe: dict[str, Any], size: int, top: int) -> NDArray[np.void]:
    values = _NEUTRAL | probe | {"logprobs": top, "top_k": min(probe.get("top_k", 0), size - 1)}
    return np.array(tuple(values.get(name, 0) for name in SLOT.names or ()), SLOT)
