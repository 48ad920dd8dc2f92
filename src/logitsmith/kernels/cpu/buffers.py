"""Memory for exported rows, used again once no tensor looks at it. New pages take longer to fault in than to fill."""

import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

_KEPT = 2  # a row is exported from one buffer to another when it has several dense processors


class Buffers:
    def __init__(self) -> None:
        self._lent: list[tuple[NDArray[np.float32], weakref.ref[Any]]] = []  # each buffer, and its latest array

    def take(self, rows: int, columns: int) -> NDArray[np.float32]:
        """An array that is the caller's own for as long as the caller keeps it, or any view or tensor of it."""
        size = rows * columns
        for at, (buffer, user) in enumerate(self._lent):
            if user() is None and size <= len(buffer) <= 2 * size:  # a small array must not pin a large buffer
                del self._lent[at]
                break
        else:
            buffer = np.empty(size + 16, np.float32)  # NumPy asks for huge pages, and torch does not
            buffer = buffer[-buffer.ctypes.data % 64 // 4 :][:size]  # from the start of a cache line
        # Through a memoryview, since a view of a plain slice would refer to the buffer and let the slice die.
        owner = np.frombuffer(buffer.data, np.float32, size)
        self._lent = [(buffer, weakref.ref(owner)), *self._lent[: _KEPT - 1]]
        return owner.reshape(rows, columns)
