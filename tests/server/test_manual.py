"""docs/server.md, docs/http-api.md and docs/clients.md against the server."""

import inspect
import re

from logitsmith.cli.serve import command
from logitsmith.server.openai.chat_request import ChatRequest
from logitsmith.server.openai.protocol import CompletionRequest
from logitsmith.server.openai.unsupported import HARMLESS, UNSUPPORTED
from tests import manual

SERVER, API, CLIENTS = "docs/server.md", "docs/http-api.md", "docs/clients.md"


def names_in(page):
    return set(re.findall(r"`([\w-]+)`", manual.page(page)))


def test_the_examples_run(real_server, capsys):
    code = "\n".join(manual.blocks(API))
    exec(code.replace("http://127.0.0.1:8000", real_server.url), {})
    *entropies, score = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert min(entropies) >= 0
    assert -25 < score < -5


def test_every_field_flag_and_metric_is_described(server):
    flags = {"--" + name.replace("_", "-") for name in inspect.signature(command).parameters} - {"--context", "--model"}
    metrics = re.findall(r"# TYPE logitsmith_(\w+)(?<!_created) ", server.http.get("/metrics").text)
    fields = {*CompletionRequest.model_fields, *ChatRequest.model_fields}
    assert len(metrics) > 5
    assert {*flags, *metrics} - names_in(SERVER) == set()
    assert fields - names_in(API) - names_in(CLIENTS) == set()


def test_every_field_that_is_refused_or_has_no_effect_is_listed():
    assert {*HARMLESS, *UNSUPPORTED} - names_in(API) - names_in(CLIENTS) == set()
