"""A damaged kernel cache costs one compilation. The functions here are tiny, and are cached as the kernels are."""

import ctypes
import pickle

import numba
import pytest
from numba import int64

from logitsmith.kernels.cpu.compiler import entry_point

DAMAGE = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "zeros": lambda data: bytes(len(data)),
    "zeros in the middle": lambda data: data[: len(data) // 4] + bytes(64) + data[len(data) // 4 + 64 :],
    "another pickle": lambda data: pickle.dumps(numba.__version__) + pickle.dumps(7),
}


@pytest.fixture(params=[numba.njit, numba.cfunc], ids=["njit", "cfunc"])
def load(request, tmp_path, monkeypatch, caplog):
    """Loads a function that adds `amount`, as a new process would. Returns whether it had to be compiled."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def run(amount=1):
        def add(number):
            return number + amount

        caplog.clear()
        compiled = entry_point(request.param, int64(int64), add, notice="compiling")
        if request.param is numba.cfunc:
            assert ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(compiled.address)(10) == 10 + amount
        else:
            assert compiled(10) == 10 + amount
        return "compiling" in caplog.messages

    return run


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_file_is_mended_once(load, tmp_path, suffix):
    assert [load(), load()] == [True, False]
    (path,) = tmp_path.rglob(f"*.{suffix}")
    for name, damage in DAMAGE.items():
        path.write_bytes(damage(path.read_bytes()))
        assert [load(), load()] == [True, False], name


def test_an_index_that_names_the_file_of_other_code_does_not_run_it(load, tmp_path):
    assert [load(1), load(2)] == [True, True]
    first, second = sorted(tmp_path.rglob("*.nbc"))
    second.write_bytes(first.read_bytes())
    assert [load(2), load(2), load(1)] == [True, False, False]


def test_a_cache_that_cannot_be_mended_is_named(load, tmp_path, caplog):
    load()
    (index,) = tmp_path.rglob("*.nbi")
    index.unlink()
    index.mkdir()
    assert load()
    assert "set NUMBA_CACHE_DIR" in caplog.text
