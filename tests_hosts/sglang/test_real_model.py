"""The manual's command and client, with SmolLM2."""

import shlex

import huggingface_hub
import openai
import pytest

from tests import manual
from tests_hosts.expected import MODEL
from tests_hosts.sglang.server import running

PAGE = "docs/sglang.md"


@pytest.fixture(scope="module")
def server():
    variables, _ = manual.blocks(PAGE, "sh")[0].split("\\\n")
    folder = huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with running(folder, dict(each.split("=") for each in shlex.split(variables)), "--enable-mixed-chunk") as server:
        yield server


def test_the_manuals_client_runs(server, capsys):
    exec("\n".join(manual.blocks(PAGE)).replace("http://127.0.0.1:30000", server.url), {})
    assert "Paris" in capsys.readouterr().out


def test_an_openai_stream_has_our_grammar_and_a_bad_one_is_a_400(server):
    def stream(regex):
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        body = {"custom_params": {"logitsmith": f'{{"structured_outputs": {{"regex": "{regex}"}}}}'}}
        chunks = client.completions.create(model=MODEL, prompt="Coffee:", stream=True, seed=1, extra_body=body)
        return "".join(chunk.choices[0].text for chunk in chunks)

    assert stream(" café (noir|crème)") in (" café noir", " café crème")
    with pytest.raises(openai.BadRequestError, match="structured_outputs"):
        stream("(")
