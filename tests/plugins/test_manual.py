"""Follows the tutorial as a reader would, and runs the reference page's code."""

import json
import os
import re
import runpy
import shlex
import subprocess
import sys

import pytest

from logitsmith import Sampler
from tests import manual

TUTORIAL = "docs/writing-a-processor.md"


def command(start):
    lines = "".join(manual.blocks(TUTORIAL, "sh")).replace("\\\n", "").splitlines()
    (line,) = [line for line in lines if line.startswith(start)]
    return shlex.split(line)[1:]


def is_one_sentence(text):
    return len(text.split()) > 3 and re.findall(r"[.!?].*", text.strip(), re.DOTALL) == ["."]


@pytest.fixture
def project(folder):
    for name, text in re.findall(r"Save this as\s`(.+?)`:\n\n```\w+\n(.*?)```", manual.page(TUTORIAL), re.DOTALL):
        (folder / name).write_text(text)
    return folder


def test_run_it(project, capsys, monkeypatch):
    monkeypatch.syspath_prepend(project)
    runpy.run_path(*command("python"))
    assert is_one_sentence(capsys.readouterr().out)


def test_check_it(project, cli):
    status, out, err = cli(*command("logitsmith check sentence_limit"))
    assert status == 0 and out.startswith("Passed") and "changed no logits" not in err
    assert cli(*command("logitsmith check hasty"))[:2] == (1, *manual.blocks(TUTORIAL, "text"))
    runpy.run_path("test_sentence_limit.py")["test_conformance"]()


def test_it_remembers(project, cli):
    assert len((project / "patience.py").read_text().splitlines()) < 15
    status, out, _ = cli(*command("logitsmith generate HuggingFaceTB/SmolLM2-135M-Instruct --processor patience"))
    (choice,) = json.loads(out)["choices"]
    assert status == 0 and choice["stop_reason"] == "too_unsure" and 3 < len(choice["token_ids"]) < 40
    assert cli(*command("logitsmith check patience"))[0] == 0


def test_install_it(project, cli, monkeypatch):
    site, offline = project / "site", ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    subprocess.run([sys.executable, "-m", "pip", *command("pip"), *offline, "--target", site], check=True)
    os.remove("sentence_limit.py")
    assert "sentence_limit" not in Sampler(4).processors
    monkeypatch.syspath_prepend(site)
    assert "- sentences: integer = 1  How many to allow." in cli(*command("logitsmith processors"))[1]
    assert is_one_sentence(cli(*command("logitsmith generate HuggingFaceTB/SmolLM2-135M-Instruct --prompt"))[1])


def test_the_reference_pages_code_runs():
    assert len(manual.blocks("docs/processors.md")) == 4
    manual.run("docs/processors.md")
