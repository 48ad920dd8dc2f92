"""A `logitsmith serve` process for a benchmark, and a client light enough to share its cores."""

import http.client
import json
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any


def encoded(body: Any) -> bytes:
    return json.dumps(body, separators=(",", ":")).encode()


class Client:
    """Opens a connection for each request."""

    def __init__(self, address: str, pid: int | None = None) -> None:
        self.address, self.pid = address, pid

    @contextmanager
    def send(self, path: str, body: Any = None) -> Iterator[http.client.HTTPConnection]:
        """The request is cancelled if the block ends before the reply does."""
        with closing(http.client.HTTPConnection(self.address, timeout=600)) as connection:
            data = body if body is None or isinstance(body, bytes) else encoded(body)
            connection.request("POST" if data else "GET", path, data, {"Content-Type": "application/json"})
            yield connection

    def replies(self, path: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """The one reply, or a stream's chunks as they come."""
        with self.send(path, body) as connection, connection.getresponse() as response:
            if response.status != 200:
                raise RuntimeError(f"status {response.status}: {response.read().decode()}")
            for line in response:
                if (data := line.removeprefix(b"data: ")).startswith(b"{"):
                    yield json.loads(data)

    def metrics(self) -> dict[str, float]:
        with self.send("/metrics") as connection:
            lines = connection.getresponse().read().decode().splitlines()
        return {name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines if line[0] != "#")}


@contextmanager
def serving(model: str, *flags: str) -> Iterator[Client]:
    command = [sys.executable, "-m", "logitsmith", "serve", model, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not (line := process.stderr.readline()).startswith("Serving "):
                sys.stderr.write(line or sys.exit("the server did not start"))
            threading.Thread(target=sys.stderr.writelines, args=[process.stderr], daemon=True).start()
            yield Client(line.strip().rpartition("http://")[2], process.pid)
        finally:
            process.terminate()
            process.wait()
