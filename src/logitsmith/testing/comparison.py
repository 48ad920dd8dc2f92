"""Puts the first difference between two results into words."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from logitsmith.params.errors import brief
from logitsmith.testing.fake_request import Seen

_TOLERANCE = 1e-4  # torch may round a batch and a single row differently
# Relative and absolute. A logit of 100 that is within its tolerance moves a probability by this much.
_PROBABILITY_TOLERANCE = (1e-2, 1e-12)


def from_solo(seen: Seen, solo: Seen) -> str | None:
    if seen.error and not solo.error:
        return f"failed, which it does not alone: {seen.error}"
    if solo.error and not seen.error and seen.records is not None:  # it may fail as late as the commit
        return f"went on, but alone it fails: {solo.error}"
    if seen.error or solo.error:
        return None
    words = (
        in_logits(seen.logits, solo.logits)
        or in_probabilities(seen.probabilities, solo.probabilities)
        or _in_draw(seen, solo)
    )
    return words and f"differs from its solo run: {words} alone"


def from_model(seen: Seen) -> str | None:
    """For a request that has the default parameters."""
    if seen.error:
        return f"did not ask for the processor, yet it failed: {seen.error}"
    words = in_logits(seen.logits, seen.raw)
    return words and f"did not ask for the processor, yet {words} as the model gave it"


def in_logits(got: torch.Tensor | None, expected: torch.Tensor | None) -> str | None:
    if got is None or expected is None:
        return None
    return _in_row("logit", got, expected, _TOLERANCE, _TOLERANCE)


def in_probabilities(got: torch.Tensor | None, expected: torch.Tensor | None) -> str | None:
    if got is None or expected is None:
        return None
    return _in_row("probability", got, expected, *_PROBABILITY_TOLERANCE)


def _differing(got: torch.Tensor, expected: torch.Tensor, relative: float, absolute: float) -> NDArray[np.intp]:
    """Most rows are exactly equal, and NumPy is several times faster than torch on a short one."""
    first, second = got.numpy(), expected.numpy()
    unequal: NDArray[np.intp] = (first != second).nonzero()[0]
    if len(unequal):
        first, second = first[unequal], second[unequal]
        unequal = unequal[np.isinf(second) | (abs(first - second) > absolute + relative * abs(second))]
    return unequal


def _in_row(noun: str, got: torch.Tensor, expected: torch.Tensor, relative: float, absolute: float) -> str | None:
    if not len(differing := _differing(got, expected, relative, absolute)):
        return None
    token = int(differing[0])
    others = f" (one of {len(differing)} that differ)" if len(differing) > 1 else ""
    return f"the {noun} of token {token}{others} is {got[token]:.5g}, against {expected[token]:.5g}"


def _in_draw(seen: Seen, solo: Seen) -> str | None:
    if seen.token is None:
        return None
    if seen.token != solo.token:
        return f"it got token {seen.token}, against {solo.token}"
    if seen.stop != solo.stop:
        got, expected = ("no stop" if each.stop is None else f"the stop {brief(each.stop)}" for each in (seen, solo))
        return f"it got token {seen.token} with {got}, against {expected}"
    for noun, own, alone in (("notes", seen.notes, solo.notes), ("records", seen.records, solo.records)):
        if own is not None and in_data(own, alone, noun):
            return f"it got token {seen.token} with the {noun} {brief(own)}, against {brief(alone)}"
    return None


def in_data(got: Any, expected: Any, where: str) -> str | None:
    """For nested lists and mappings, whose floats may differ by rounding."""
    parts: list[Any]
    if isinstance(got, list) and isinstance(expected, list):
        if len(got) != len(expected):
            return f"{where} has the length {len(got)}, against {len(expected)}"
        parts = list(range(len(got)))
    elif isinstance(got, Mapping) and isinstance(expected, Mapping) and got.keys() == expected.keys():
        parts = list(got)
    else:
        return None if _is_same(got, expected) else f"{where} is {brief(got)}, against {brief(expected)}"
    return next(filter(None, (in_data(got[key], expected[key], f"{where}[{brief(key)}]") for key in parts)), None)


def _is_same(got: Any, expected: Any) -> bool:
    if isinstance(got, float) and isinstance(expected, float):
        is_close = math.isclose(got, expected, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
        return is_close or (math.isnan(got) and math.isnan(expected))
    return bool(got == expected)
