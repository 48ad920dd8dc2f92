"""The host's handle on a child process that runs llguidance.

llguidance's work cannot be interrupted, its memory cannot be seen from Python, and a stack overflow in it is fatal. In
a process of its own it can be limited, measured and killed.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from multiprocessing.spawn import get_executable
from pathlib import Path
from typing import Any

from logitsmith.params.errors import Overloaded
from logitsmith.processors.grammar.child.channel import Channel

CAN_FORK = hasattr(os, "fork")

Command = tuple[Any, ...]  # its name, the CPU seconds that it may take or 0 for any, and its arguments


class Ended(Exception):
    """The process ended before it replied: it passed a limit, or was killed."""

    def __init__(self, waited: float, mark: int | None = None) -> None:
        self.waited = waited
        self.mark = mark  # the number that it last left, if it could leave one

    def was_timed_out(self, limit: float) -> bool:
        """The system tells only a process's parent why it ended, so this goes by how long the reply was awaited."""
        return self.waited > limit / 2


class Process:
    """A copy of the `origin` process that has then run `setup`. Hold `lock` to use one that threads share.

    It starts on first use and again after it has ended, and it ends with this object or with the host. Forking a child
    takes milliseconds and shares its memory. The host itself, with its threads, is never forked.
    """

    def __init__(self, origin: "Process | None" = None, setup: Command | None = None) -> None:
        self._origin = origin
        self._setups = [setup] if setup else []
        self.lock = threading.RLock()
        self.starts = 0
        self._channel: Channel | None = None
        self._pid: int | None = None
        _processes.add(self)

    def all_setups(self) -> list[Command]:
        return [*self._origin.all_setups(), *self._setups] if self._origin else self._setups

    @property
    def is_running(self) -> bool:
        return self._channel is not None

    def launch_for_copies(self) -> None:
        """Start the interpreter that other processes will be copied from, and do not wait for it."""
        with self.lock, contextlib.suppress(OSError):  # `start` tries again, and reports a failure
            if CAN_FORK and self._channel is None:
                self._channel = _spawn()

    def start(self) -> None:
        if self._pid is not None:
            return
        try:
            if CAN_FORK and self._origin:
                self._channel, setups = self._origin.fork(), self._setups
            else:
                self._channel, setups = self._channel or _spawn(), self.all_setups()
            self._pid = self.receive()
            self.starts += 1
            for setup in setups:
                self.call(setup)
        except (EOFError, OSError, Ended) as error:
            self.stop()
            cause = str(error) if isinstance(error, OSError) else "it ended at once"
            raise Overloaded(f"a process for the grammar could not be started: {cause}") from error
        except BaseException:
            self.stop()
            raise

    def fork(self) -> Channel:
        with self.lock:
            try:
                return self._fork()
            except (EOFError, OSError, Ended):  # something has killed it since its last use
                return self._fork()

    def _fork(self) -> Channel:
        self.send(("fork", 0))
        assert self._channel is not None
        try:
            return self._channel.receive_socket()
        except BaseException:
            self.stop()
            raise

    def call(self, command: Command) -> Any:
        self.send(command)
        if isinstance(reply := self.receive(), ValueError):
            raise reply
        return reply

    def send(self, command: Command) -> None:
        self.start()
        assert self._channel is not None
        try:
            self._channel.send(command)
        except OSError:
            self.forget()
            raise Ended(0) from None
        except BaseException:  # half a message may have gone
            self.stop()
            raise

    def receive(self) -> Any:
        assert self._channel is not None
        began, mark = time.monotonic(), self._channel.mark
        try:
            return self._channel.receive()
        except (EOFError, OSError):
            self.forget()
            raise Ended(time.monotonic() - began, None if mark is None else mark[0]) from None
        except BaseException:  # the reply would be taken for that of the next command
            self.stop()
            raise

    def kill(self) -> None:
        """Make a `receive` on another thread raise `Ended`."""
        if (pid := self._pid) is not None:
            with contextlib.suppress(OSError):
                os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))

    def stop(self) -> None:
        self.kill()
        self.forget()

    def forget(self) -> None:
        """Close the channel. An idle process then ends by itself."""
        channel, self._channel, self._pid = self._channel, None, None
        if channel:
            channel.close()


def _spawn() -> Channel:
    """multiprocessing would import the host's main module again, and refuses to start from a daemonic process."""
    script = Path(__file__).with_name("child") / "__main__.py"
    search_path = list(map(str, sys.path))
    if (root := str(Path(__file__).parents[3])) not in search_path:  # the host found us through an import hook
        search_path.insert(0, root)
    command = [os.fsdecode(get_executable()), "-S", "-P", str(script), *search_path]
    # With one arena, glibc reserves no address space beyond what it uses, and address space is what is limited.
    environment = os.environ | {"MALLOC_ARENA_MAX": "1", "RUST_BACKTRACE": "0"}
    if CAN_FORK:  # only a socket can carry the channel to a copy
        ours, theirs = socket.socketpair()
        ours.setblocking(True)
        theirs.setblocking(True)
        reading = writing = ours.detach()
        its_input = its_output = theirs.detach()
    else:
        (reading, its_output), (its_input, writing) = os.pipe(), os.pipe()
    channel = Channel(reading, writing)
    try:
        child = subprocess.Popen(
            command,
            stdin=its_input,
            stdout=its_output,
            env=environment,
            process_group=0,  # Ctrl-C is the host's to handle, also while the child starts up
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),  # the same on Windows: a console of its own
        )
    finally:
        for descriptor in {its_input, its_output}:
            os.close(descriptor)
    threading.Thread(target=child.wait, name="logitsmith-grammar-reaper", daemon=True).start()
    return channel


def _forget_all() -> None:
    """A host's fork must not talk to the children of the process that it was copied from."""
    for process in _processes:
        process.lock = threading.RLock()
        process.forget()


_processes: weakref.WeakSet[Process] = weakref.WeakSet()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_all)
