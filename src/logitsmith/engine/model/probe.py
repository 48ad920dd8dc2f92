"""A few short passes that show what a model on the slow path can do.

No config says whether a cache takes several tokens at once, and one that cannot may silently forget what came before.
The answer differs between families, and between releases of transformers.
"""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from logitsmith.engine.model.serial import SerialReader, State

_FIRST = [40, 71, 52, 93, 64]  # ids that any vocabulary has
_REST, _OTHER_REST = [85, 46, 77], [58, 99, 60]
# How far two readings of the same tokens may differ, as a share of the difference that other tokens make. In 16 bits,
# passes of other shapes round so differently that a lost state could hide in it, so losses have tests of their own.
_TOLERANCE, _TOLERANCE_16_BITS = 1e-3, 0.25


class Abilities(NamedTuple):
    is_causal: bool
    most_new_tokens: float  # as for `SerialReader`
    vocab_size: int
    token_bytes: int  # by which its cache grows with each token


@torch.inference_mode()
def probe(module: Any) -> Abilities:
    """Raises whatever the model does, if it cannot read text alone."""
    trial = _Trial(module)
    if not _passes(trial.takes_one_token):
        return Abilities(trial.is_causal(), 0, trial.vocab_size, 0)
    most_new_tokens = math.inf if _passes(trial.takes_several_tokens) else 1
    return Abilities(trial.is_causal(), most_new_tokens, trial.vocab_size, trial.token_bytes())


def _passes(test: Callable[[], bool]) -> bool:
    try:
        return test()
    except Exception:  # each kind of cache fails in its own way
        return False


class _Trial:
    """Reads `_REST` after `_FIRST` in the ways that the engine would, and compares them with one pass over both."""

    def __init__(self, module: Any) -> None:
        self._reader, uncached = SerialReader(module), SerialReader(module, most_new_tokens=0)
        start = len(_FIRST)
        whole, other = (uncached.read(State(), _FIRST + rest, start + len(rest)) for rest in (_REST, _OTHER_REST))
        self._expected, self.vocab_size = whole[start:], whole.shape[1]
        self._look_ahead, scale = _distance(whole[:start], other[:start]), _distance(whole[start:], other[start:])
        if math.isnan(scale):
            raise ValueError(f"its logits are NaN in {module.dtype}")
        self._same_shapes_limit = scale * _TOLERANCE
        self._limit = scale * (_TOLERANCE if module.dtype == torch.float32 else _TOLERANCE_16_BITS)

    def is_causal(self) -> bool:
        return self._look_ahead <= self._limit

    def takes_one_token(self) -> bool:
        """Also from a copy, and after another sequence's pass: some models keep part of their state in their layers."""
        undisturbed, state = self._rest(self._first(), 1), State()
        state.copy_from(self._first())
        self._reader.read(State(), _OTHER_REST, 0)
        is_separate = _distance(self._rest(state, 1), undisturbed) <= self._same_shapes_limit
        return bool(state.cache) and is_separate and _distance(undisturbed, self._expected) <= self._limit

    def takes_several_tokens(self) -> bool:
        """Such a pass must also read every kind of tensor in the cache that a pass of one token does."""
        first, several = self._first(), len(_REST)
        shapes = {tensor.shape for tensor in _copy_with_tensors(first)[1]}
        if any(not self._reads(first, shape, several) and self._reads(first, shape, 1) for shape in shapes):
            return False
        return _distance(self._rest(first, several), self._expected) <= self._limit

    def token_bytes(self) -> int:
        state = self._first()
        before = _bytes(state)
        self._rest(state, 1)
        return (_bytes(state) - before) // len(_REST)

    def _reads(self, first: State, shape: torch.Size, size: int) -> bool:
        """Whether a NaN in the cache's tensors of this shape reaches the logits of a pass of `size` tokens."""
        state, tensors = _copy_with_tensors(first)
        for tensor in tensors:
            if tensor.shape == shape:
                tensor.fill_(math.nan)
        return bool(self._reader.read(state, _FIRST + _REST[:size], size).isnan().any())

    def _first(self) -> State:
        state = State()
        self._reader.read(state, _FIRST, 0)
        return state

    def _rest(self, state: State, size: int) -> torch.Tensor:
        ends = range(size, len(_REST) + 1, size)
        return torch.cat([self._reader.read(state, _FIRST + _REST[:end], size) for end in ends])


def _distance(logits: torch.Tensor, others: torch.Tensor) -> float:
    """The rows' mean distance as distributions, which unlike logits are never infinite."""
    return float((logits.float().softmax(-1) - others.float().softmax(-1)).abs().sum(-1).mean())


def _copy_with_tensors(state: State) -> tuple[State, list[torch.Tensor]]:
    """A copy, and its tensors of real numbers. Caches have no common layout, but a deep copy visits every part."""
    parts: dict[int, Any] = {}
    copied = copy.deepcopy(state, parts)
    return copied, [part for part in parts.values() if isinstance(part, torch.Tensor) and part.is_floating_point()]


def _bytes(state: State) -> int:
    return sum(tensor.nbytes for tensor in _copy_with_tensors(state)[1])
