"""The functions that only kernels call. Those here are tiny, and are compiled as the kernels' are."""

from typing import Any

import numba
import numpy as np
import pytest
from numba import float32, float64

from logitsmith.kernels.cpu.compiler import entry_point, inlined, kernel


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


@kernel
def square_in_float64(value: float) -> float:
    return value * value


@inlined
def square_as_given(value: Any) -> Any:
    return value * value


@kernel
def both_squares(value: Any) -> tuple[float, float]:
    return square_in_float64(value), np.float64(square_as_given(value))


def test_annotations_give_the_types_and_any_leaves_them_to_the_caller():
    squares = entry_point(numba.njit, numba.types.UniTuple(float64, 2)(float32), lambda value: both_squares(value))
    third = np.float32(1 / 3)
    assert squares(third) == (float(third) ** 2, float(third * third))


def test_only_the_entry_point_becomes_machine_code(monkeypatch):
    """Numba's libraries are reached through private methods, so a new Numba could slow the compile unnoticed."""
    finalised, finalise = [], numba.core.codegen.JITCodeLibrary._finalize_specific

    def record(library):
        finalised.append(library.name)
        finalise(library)

    def fourth_power(value):
        return square_in_float64(square_as_given(value))

    monkeypatch.setattr(numba.core.codegen.JITCodeLibrary, "_finalize_specific", record)
    assert entry_point(numba.njit, float64(float64), fourth_power)(3) == 81
    assert [name for name in finalised if "square" in name or "power" in name] == [fourth_power.__qualname__]
