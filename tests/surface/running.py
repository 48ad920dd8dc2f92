"""The part of the surface that shows only when the product runs: replies, metrics and the files that it writes."""

import contextlib
import io
import json
import threading

from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from logitsmith import LLM
from logitsmith.cli import main
from logitsmith.server.app import create_app
from logitsmith.server.runtime.loop import EngineLoop
from logitsmith.server.runtime.service import Service
from logitsmith.telemetry import JsonLinesSink, Telemetry
from tests.engine.tiny import save_model

EVERYTHING = {
    "max_tokens": 2,
    "temperature": 0,
    "prompt_logprobs": 1,
    "stats": True,
    "return_sampling_mask": True,
    "processors": {"golden_token_injector": {"expected_token_ids": [1, 2]}},  # which leaves notes
    "extra_args": {"req_id": "a"},
}
SEARCH = {"max_tokens": 2, "seed": 0, "search": {"method": "best_of", "samples": 2}}  # for `score`
BODIES = {
    "/v1/completions": {"prompt": "hi!", "logprobs": 1},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "hi"}], "logprobs": True, "top_logprobs": 1},
}


@contextlib.contextmanager
def server(folder):
    save_model(folder / "model")
    with Telemetry(JsonLinesSink(folder / "served.jsonl")) as telemetry:
        loop = EngineLoop(LLM(folder / "model", telemetry=telemetry)._engine, capacity=4)
        (thread := threading.Thread(target=loop.run)).start()
        try:
            with TestClient(create_app(Service(loop, "model"))) as client:
                yield client
        finally:
            loop.stop()
            thread.join()


def reply_fields(client):
    for route, own in BODIES.items():
        body = EVERYTHING | own | {"return_token_ids": True, "return_tokens_as_token_ids": True}
        search = SEARCH | {key: value for key, value in own.items() if key in ("prompt", "messages")}
        replies = [client.post(route, json=each).raise_for_status().json() for each in (body, search)]
        yield from _listed(f"reply {route}", replies)
        stream = client.post(route, json=body | {"stream": True, "stream_options": {"include_usage": True}})
        events = [line.removeprefix("data: ") for line in stream.text.splitlines() if line.startswith("data: {")]
        yield from _listed(f"chunk {route}", map(json.loads, events))
    plain = {"prompt": "hi!", "max_tokens": 2}
    ours, llama_cpps = (client.post(route, json=plain).json() for route in ("/v1/completions", "/completion"))
    yield from (f"reply /completion also {name}" for name in sorted(llama_cpps.keys() - ours.keys()))
    for route in ("/health", "/v1/models"):
        yield from _listed(f"reply {route}", [client.get(route).json()])
    yield from _listed("refusal", [client.post("/v1/completions", json={}).json()])


def metrics(client):
    for family in text_string_to_metric_families(client.get("/metrics").text):
        if family.name.startswith("logitsmith_") and not family.name.endswith("_created"):
            labels = sorted({label for sample in family.samples for label in sample.labels})
            yield " ".join(["metric", family.name + "_total" * (family.type == "counter"), family.type, *labels])


def written_fields(folder):
    requests, results, records = (folder / f"{name}.jsonl" for name in ("requests", "results", "records"))
    lines = [EVERYTHING | BODIES["/v1/completions"], SEARCH | {"prompt": ["a", "b"], "custom_id": "c", "label": 1}]
    requests.write_text("\n".join(map(json.dumps, lines)))
    files = "--input", requests, "--output", results, "--telemetry-file", records
    _run("generate", folder / "model", *files, "--keep", "label")
    yield from _listed("result", map(json.loads, results.read_text("utf-8").splitlines()))
    yield from _listed("telemetry", map(json.loads, records.read_text("utf-8").splitlines()))
    yield from _listed(
        "processors --json", [{**entry, "config": {}} for entry in json.loads(_run("processors", "--json"))]
    )


def _run(*args):
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())) as out:
        try:
            main(list(map(str, args)))
        except SystemExit as ended:
            assert ended.code == 0
    return out.buffer.getvalue()


def _listed(label, values):
    paths = {path for value in values for path in _leaves(value)}
    inner = {path for path in paths if any(other.startswith((path + ".", path + "[")) for other in paths)}
    return [f"{label} {path.lstrip('.')}" for path in sorted(paths - inner)]


def _leaves(value, path=""):
    if isinstance(value, dict) and value:
        for key, item in value.items():
            is_field = key.isidentifier() and path != ".kept"  # other keys are tokens, or the user's columns
            yield from _leaves(item, f"{path}.{key if is_field else '*'}")
    elif isinstance(value, list) and value:
        for item in value:
            yield from _leaves(item, path + "[]")
    else:
        yield path
