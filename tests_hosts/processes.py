"""A host's HTTP server, as a group of processes on loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

from tests.manual import ROOT


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextlib.contextmanager
def serving(arguments, environment, log):
    """Runs Python with these arguments, and yields the process once uvicorn has started in it."""
    with log.open("w") as output:
        options = {"cwd": ROOT, "env": environment, "stdout": output, "stderr": output, "process_group": 0}
        process = subprocess.Popen([sys.executable, *arguments], **options)
    try:
        due = time.monotonic() + 900
        while "Application startup complete" not in log.read_text():
            assert process.poll() is None and time.monotonic() < due, log.read_text()[-9000:]
            time.sleep(0.5)
        yield process
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(20)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
