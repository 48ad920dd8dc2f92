"""A number that a child process writes at no cost, and that the host can still read once the child has ended."""

import mmap
import os
import sys

_BYTES = 8


def new_mark() -> int | None:
    """A descriptor for `open_mark`, or None if the system has no shared memory without a name."""
    if sys.platform != "linux" or not hasattr(os, "memfd_create"):
        return None
    try:
        descriptor = os.memfd_create("logitsmith-mark")
    except OSError:
        return None
    try:
        os.write(descriptor, b"\xff" * _BYTES)  # it starts at -1
    except OSError:
        os.close(descriptor)
        return None
    return descriptor


def open_mark(descriptor: int) -> memoryview:
    """A view whose one item is the number. It closes the descriptor."""
    try:
        return memoryview(mmap.mmap(descriptor, _BYTES)).cast("q")
    finally:
        os.close(descriptor)
