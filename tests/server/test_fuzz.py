"""No request gets a 5xx: schemathesis on the server's own OpenAPI document, and odd values one at a time."""

import os
import subprocess
import sys

import pytest

from logitsmith.server.openai.chat_request import ChatRequest
from logitsmith.server.openai.protocol import CompletionRequest

EXAMPLES = os.environ.get("LOGITSMITH_FUZZ_EXAMPLES", "10")
ODD = [True, 1, -1, 10**30, 0.5, "", "\x00é", [], [None], [[]], [{}], ["a", 1], {}, {"": []}]
TEMPLATE_ARGUMENTS = ["continue_final_message", "tools", "documents", "messages", "tokenizer_kwargs", "self", "speaker"]
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def test_no_request_gets_a_5xx(server, tmp_path):
    before = server.metrics()
    command = [sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()", "run"]
    command += [f"{server.url}/openapi.json", "--checks", CHECKS, "--phases", "fuzzing", "--max-examples", EXAMPLES]
    command += ["--seed", "1", "--suppress-health-check", "all", "--request-timeout", "120", "--no-color"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert server.metrics()["requests_total 200"] > before.get("requests_total 200", 0)  # some reached the engine


@pytest.mark.parametrize(("path", "body_type"), [("completions", CompletionRequest), ("chat/completions", ChatRequest)])
def test_one_odd_value_in_a_sound_request(server, path, body_type):
    """Most of what schemathesis makes has several faults, and the first hides the rest."""
    message = {"role": "user", "content": "hi"}
    sound = {"max_tokens": 1} | ({"messages": [message]} if body_type is ChatRequest else {"prompt": "hi"})
    for value in ODD:
        changes = [{name: value} for name in body_type.model_fields]
        changes += [{"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}]
        if body_type is ChatRequest:
            changes += [{"messages": [message | {key: value}]} for key in ("role", "content", "name", "refusal")]
            changes += [{"messages": [message | {"content": [{"type": value, "text": value}]}]}]
            changes += [{"chat_template_kwargs": {key: value}} for key in TEMPLATE_ARGUMENTS]
        for change in changes:
            assert server.http.post(f"/v1/{path}", json=sound | change).status_code < 500, change
