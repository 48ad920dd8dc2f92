"""Messages between the host and a child process."""

import os
import pickle
import socket
import struct
from io import FileIO
from typing import Any

from logitsmith.processors.grammar.child.mark import open_mark

_HEADER = struct.Struct("<Q")  # the length of the pickle that follows
_READ_BYTES = 2**16


class Channel:
    """Two pipes, or one socket as both. It raises EOFError or OSError once the other process has ended.

    multiprocessing's `Connection` cannot wrap a subprocess's pipes on Windows. A buffered file has a lock, which a host
    that forks could inherit while it is held.
    """

    def __init__(self, reading: int, writing: int, mark: int | None = None) -> None:
        self._reader = FileIO(reading, "r")
        self._writer = FileIO(writing, "w", closefd=writing != reading)
        self._received = bytearray()
        self.mark = None if mark is None else open_mark(mark)  # both ends have one, or neither has

    def __del__(self) -> None:
        self.close()

    def close(self) -> None:
        self._writer.close()
        self._reader.close()
        self.mark = None

    def send(self, message: Any) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        unsent = memoryview(_HEADER.pack(len(data)) + data)
        while unsent:
            unsent = unsent[os.write(self._writer.fileno(), unsent) :]

    def receive(self) -> Any:
        (length,) = _HEADER.unpack(self._take(_HEADER.size))
        return pickle.loads(self._take(length))

    def _take(self, count: int) -> bytearray:
        while len(self._received) < count:
            if not (data := os.read(self._reader.fileno(), _READ_BYTES)):
                raise EOFError
            self._received += data
        taken = self._received[:count]
        del self._received[:count]
        return taken

    def send_socket(self, end: socket.socket, mark: int | None) -> None:
        """Only over a socket, and only while no message is on its way in this direction."""
        with self._as_socket() as carrier:
            socket.send_fds(carrier, [b"."], [end.fileno()] if mark is None else [end.fileno(), mark])

    def receive_socket(self) -> "Channel":
        with self._as_socket() as carrier:
            _, descriptors, flags, _ = socket.recv_fds(carrier, 1, 2)
        if not descriptors or flags & socket.MSG_CTRUNC:  # this process may have had no room for them all
            for descriptor in descriptors:
                os.close(descriptor)
            raise EOFError
        os.set_inheritable(descriptors[0], False)
        return Channel(descriptors[0], *descriptors)

    def _as_socket(self) -> socket.socket:
        carrier = socket.socket(fileno=os.dup(self._reader.fileno()))
        carrier.setblocking(True)  # whatever `socket.setdefaulttimeout` says
        return carrier
