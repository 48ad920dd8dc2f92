import re

import pytest

from logitsmith.params import SamplingParams, limits
from tests import manual
from tests.params.reference_page import DOCS, PAGES, last_column, refreshed, tables

EXAMPLES = [code for page in ("parameters", "sampling-rules", "limits") for code in manual.blocks(f"docs/{page}.md")]


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_the_tables_are_in_step_with_the_code(path):
    assert refreshed(path) == path.read_text("utf-8"), "run: python -m tests.params.reference_page"


def test_a_change_in_the_code_would_be_noticed(monkeypatch):
    monkeypatch.setattr(limits, "MAX_CHOICES", 7)
    assert "| `MAX_CHOICES` | 7 |" in refreshed(DOCS / "limits.md")


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_every_row_has_its_sentence(path):
    page = path.read_text("utf-8")
    for heading in tables(path):
        assert [name for name, sentence in last_column(page, heading).items() if not sentence] == []


def test_every_field_has_a_description():
    schema = SamplingParams.model_json_schema()
    for model in (schema, *schema["$defs"].values()):
        assert [name for name, field in model.get("properties", {}).items() if not field.get("description")] == []


@pytest.mark.parametrize("code", EXAMPLES, ids=lambda _: "example")
def test_the_examples_print_what_they_say(code, capsys):
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"^# (.*)", code, re.MULTILINE)
