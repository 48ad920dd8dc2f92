import re

import pytest

from logitsmith.params import limits
from tests import manual
from tests.params.reference_page import PAGE, last_column, refreshed

TEXT = PAGE.read_text("utf-8")


def test_the_tables_are_in_step_with_the_code():
    assert refreshed(TEXT) == TEXT, "run: python -m tests.params.reference_page"


def test_a_change_in_the_code_would_be_noticed(monkeypatch):
    monkeypatch.setattr(limits, "MAX_CHOICES", 7)
    assert "| `MAX_CHOICES` | 7 |" in refreshed(TEXT)


@pytest.mark.parametrize("heading", ["Parameter", "Limit"])
def test_every_row_has_its_sentence(heading):
    assert [name for name, sentence in last_column(TEXT, heading).items() if not sentence] == []


@pytest.mark.parametrize("code", manual.blocks("docs/parameters.md"), ids=lambda _: "example")
def test_the_examples_print_what_they_say(code, capsys):
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"^# (.*)", code, re.MULTILINE)
