"""A real `logitsmith serve` process on a loopback port, and what tests ask of it."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time
import warnings
from functools import cached_property

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.manual import ROOT

KEY = "s3cret key"


def until(condition, seconds=120):
    """The first true value of `condition()`. The limit only keeps a broken server from hanging the tests."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
    return value


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def events(lines):
    """The JSON values of a stream of server-sent events, which must end with [DONE]."""
    *data, last = [line for line in lines if line]
    assert last == "data: [DONE]"
    return [strict_json(line.removeprefix("data: ")) for line in data]


def slow(release):
    """Fields for 250 tokens, which take a minute until the file `release` exists."""
    return {"processors": {"slow": {"until": str(release)}}, "max_tokens": 250, "ignore_eos": True}


@contextlib.contextmanager
def sent(server, unsent=0, **fields):
    """The socket of a request that is sent but for some last bytes. Its client hangs up at the end of the block."""
    body = json.dumps({"prompt": "hi", **fields})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {server.api_key}\r\n"
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=120) as connection:
        connection.sendall(f"{head}Content-Length: {len(body) + unsent}\r\n\r\n{body}".encode())
        yield connection


class LiveServer:
    """Starts at once, and is waited for when first used, so that several can start side by side."""

    def __init__(self, model, log, *flags, api_key=None):
        self.model, self.log, self.api_key = str(model), log, api_key
        command = [sys.executable, "-m", "logitsmith", "serve", self.model, "--port", "0", *map(str, flags)]
        environment = os.environ | ({"LOGITSMITH_API_KEY": api_key} if api_key else {})
        with log.open("wb") as output:
            self.process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=output)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()

    @cached_property
    def url(self):
        def announced():
            assert self.process.poll() is None, self.log.read_text()
            return re.search(r"^Serving .* at (http://\S+)\n", self.log.read_text(), re.MULTILINE)

        return until(announced, 600)[1]

    @cached_property
    def http(self):
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        return httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)

    @cached_property
    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.api_key or "none", max_retries=0, timeout=120)

    def complete(self, prompt="hi", **fields):
        """Through the official client, as the JSON that was sent: one reply, or with `stream` a list of chunks."""
        return self._create(self.client.completions, {"prompt": prompt}, fields)

    def chat(self, messages=({"role": "user", "content": "hi"},), **fields):
        return self._create(self.client.chat.completions, {"messages": messages}, fields)

    def _create(self, route, prompt, fields):
        stream = fields.pop("stream", False)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of /v1/completions itself
            reply = route.create(model=self.name, stream=stream, **prompt, extra_body=fields)
        return [chunk.to_dict(warnings=False) for chunk in reply] if stream else reply.to_dict(warnings=False)

    @cached_property
    def name(self):
        return self.client.models.list().data[0].id

    def metrics(self):
        """Each sample by its name, less the `logitsmith_` prefix, followed by any label values."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return {" ".join([s.name.removeprefix("logitsmith_"), *s.labels.values()]): s.value for s in samples}

    def wait_for(self, **wanted):
        until(lambda: wanted.items() <= self.metrics().items())

    def wait_until_idle(self):
        held = ("sequences_running", "sequences_waiting", "sampler_slots", "queue_usage_ratio", "kv_cache_usage_ratio")
        self.wait_for(**dict.fromkeys((*held, "sequences_unwritten", "request_memory_bytes"), 0))
