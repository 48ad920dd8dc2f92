"""docs/server.md against the server."""

import inspect
import re

from logitsmith.cli.serve import command
from logitsmith.server.openai.chat_request import ChatRequest
from logitsmith.server.openai.protocol import CompletionRequest
from logitsmith.server.openai.unsupported import HARMLESS, UNSUPPORTED
from tests import manual

PAGE, CLIENTS = "docs/server.md", "docs/clients.md"


def test_the_examples_run(real_server, capsys):
    code = "\n".join(manual.blocks(PAGE))
    exec(code.replace("http://127.0.0.1:8000", real_server.url), {})
    *entropies, score = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert min(entropies) >= 0
    assert -25 < score < -5


def test_every_field_flag_and_metric_is_described(server):
    flags = {"--" + name.replace("_", "-") for name in inspect.signature(command).parameters} - {"--context", "--model"}
    metrics = re.findall(r"# TYPE logitsmith_(\w+)(?<!_created) ", server.http.get("/metrics").text)
    names = {*flags, *metrics, *CompletionRequest.model_fields, *ChatRequest.model_fields}
    assert len(metrics) > 5
    assert names - set(re.findall(r"`([\w-]+)`", manual.page(PAGE) + manual.page(CLIENTS))) == set()


def test_every_field_that_is_refused_or_has_no_effect_is_listed():
    assert {*HARMLESS, *UNSUPPORTED} - set(re.findall(r"`(\w+)`", manual.page(PAGE) + manual.page(CLIENTS))) == set()
