"""A child process's loop: read a command, run it and reply. It ends when the host's end of the channel closes."""

import gc
import os
import socket
import sys
import threading
from typing import Any

from logitsmith.processors.grammar.child import resources
from logitsmith.processors.grammar.child.channel import Channel
from logitsmith.processors.grammar.child.mark import new_mark
from logitsmith.processors.grammar.child.matchers import Matchers


def main() -> None:
    channel = Channel(os.dup(0), os.dup(1))
    nowhere = os.open(os.devnull, os.O_RDWR)
    for standard in (0, 1, 2):  # Rust prints its panics, which are already in the replies
        os.dup2(nowhere, standard)
    resources.set_up()
    # llguidance's compiler recurses once for each rule or `$ref` that leads on to another.
    threading.stack_size(resources.STACK_BYTES)
    server = threading.Thread(target=_serve_until_closed, args=[channel])
    server.start()
    server.join()  # Python 3.12.0 to 3.12.2 refuse to fork once the main thread has ended


def _serve_until_closed(channel: Channel) -> None:
    matchers = Matchers()
    try:
        channel.send(os.getpid())
        while True:
            if forked := _serve_one(channel, matchers):
                channel = forked
                matchers.start_measuring()
                channel.send(os.getpid())
    except BaseException:  # the host takes the closed channel as the report
        channel.close()
        resources.wait_for_forks()
    finally:
        os._exit(0)


def _serve_one(channel: Channel, matchers: Matchers) -> Channel | None:
    """Run one command. In a process that it has just made, return that process's channel."""
    command, seconds, *arguments = channel.receive()
    if command == "fork":
        return _fork(channel)
    resources.limit_time(seconds)
    if command == "masks":
        for replies in matchers.masks(channel.mark, *arguments):
            channel.send(replies)
    else:
        channel.send(_outcome(getattr(matchers, command), arguments))
    resources.limit_time(0)
    return None


def _outcome(method: Any, arguments: list[Any]) -> Any:
    """The result, or a ValueError for the host to raise."""
    try:
        return method(*arguments)
    except MemoryError:
        raise
    except ValueError as error:
        return ValueError(str(error))
    except BaseException as error:  # a Rust panic is not an Exception
        return ValueError(f"{type(error).__name__}: {error}")


def _fork(channel: Channel) -> Channel | None:
    """Copy this process, and send the host a channel to the copy. Returns the copy's end of it, in the copy."""
    assert sys.platform != "win32"
    hosts_end, own_end = socket.socketpair()
    mark = new_mark()
    with hosts_end, own_end:
        gc.freeze()  # a collection would write to every object, and so copy the pages that the two share
        try:
            is_copy = os.fork() == 0
        except OSError:  # no room for a process: the host finds the new channel closed
            is_copy = False
        if not is_copy:
            channel.send_socket(hosts_end, mark)
            if mark is not None:
                os.close(mark)
            return None
        channel.close()
        descriptor = own_end.detach()
    return Channel(descriptor, descriptor, mark)
