"""Runs a compiled function on several threads at once, with the GIL released.

Where torch has an OpenMP runtime, its threads do the work. They spin for a while after each of the model's operations,
so a second pool would compete with them for the cores, and would be slower to wake.
"""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any

import torch

_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def available() -> int:
    """One thread after `fork`, where a pool inherited from the parent would hang."""
    return 1 if _forked else torch.get_num_threads()


def run(function: Any, argument: int, threads: int) -> None:
    """Call the `numba.cfunc` once on each of `threads` threads, and wait for them all."""
    if threads == 1:
        function.ctypes(argument)
    elif parallel := _openmp():
        parallel(function.address, argument, threads, 0)
    else:
        others = [_pool().submit(function.ctypes, argument) for _ in range(threads - 1)]
        try:
            function.ctypes(argument)
        finally:  # even on Ctrl-C: they write to the caller's memory
            wait(others)


@cache
def _openmp() -> Any:
    try:
        library = ctypes.CDLL(torch._C.__file__)  # noqa: SLF001
        parallel = library.GOMP_parallel  # the look-up covers the libraries that torch links
    except (OSError, AttributeError):
        return None
    parallel.argtypes, parallel.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return parallel


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "logitsmith-kernel")
