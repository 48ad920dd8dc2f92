"""A real Valkey or Redis server on loopback, which a test can stop, restart and freeze."""

import os
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

_INSTALLED = Path(__file__).parents[1] / ".venv-valkey" / "bin"  # by `make valkey`


def find_server():
    """The program's path. Without one the test skips, or fails where LOGITSMITH_REQUIRE_VALKEY is set."""
    path = os.pathsep.join([os.environ.get("PATH", ""), str(_INSTALLED)])
    if found := shutil.which("valkey-server", path=path) or shutil.which("redis-server", path=path):
        return found
    reason = (
        "no valkey-server or redis-server is on PATH, and `make valkey` has not installed one (it needs micromamba)"
    )
    return (pytest.fail if os.environ.get("LOGITSMITH_REQUIRE_VALKEY") else pytest.skip)(reason)


class ValkeyServer:
    """It keeps nothing on disk, so a restart loses everything."""

    def __init__(self, folder, *options):
        import valkey

        program, self._process = find_server(), None
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"valkey://127.0.0.1:{self.port}/0"
        self.client = valkey.Valkey.from_url(self.url, decode_responses=True, socket_timeout=30)
        self._log = Path(folder) / f"valkey-{self.port}.log"
        self._command = [program, "--bind", "127.0.0.1", "--port", str(self.port), "--save", "", "--dir", str(folder)]
        self._command += options

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.client.connection_pool.disconnect()
        self.stop()

    def start(self):
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(self._command, stdout=log, stderr=subprocess.STDOUT)
        due = time.monotonic() + 60
        while "ready to accept connections" not in self._log.read_text().lower():
            if self._process.poll() is not None or time.monotonic() > due:
                self.stop()
                raise RuntimeError(f"the server did not start:\n{self._log.read_text()}")
            time.sleep(0.005)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)
