"""Reads what a host knows but leaves out of its call to a plug-in."""

import inspect
from collections.abc import Iterator
from types import FrameType


def host_frames(*packages: str) -> Iterator[FrameType]:
    """The frames of this thread's stack that run code of these packages, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").partition(".")[0] in packages:
            yield frame
        frame = frame.f_back
