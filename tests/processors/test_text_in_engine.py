import re

import pytest

import logitsmith
from logitsmith import SamplingParams
from tests import manual


@pytest.fixture(scope="module")
def llm(model_name):
    return logitsmith.LLM(model_name)


def answer(llm, **fields):
    return llm.generate(["Say something: "], SamplingParams(temperature=0, **fields))[0].choices[0]


def test_a_finished_grammar_stops_despite_min_tokens(llm):
    choice = answer(llm, structured_outputs={"choice": ["ok"]}, min_tokens=10)
    assert (choice.text, choice.finish_reason) == ("ok", "stop")


def test_a_value_cut_short_says_length(llm):
    choice = answer(llm, structured_outputs={"json": {"type": "array", "minItems": 9}}, max_tokens=2)
    assert (choice.text[0], choice.finish_reason) == ("[", "length")


def test_ignore_eos_adds_no_text_to_the_value(llm):
    choice = answer(llm, structured_outputs={"regex": "a"}, ignore_eos=True, max_tokens=3)
    assert (choice.text, choice.finish_reason) == ("a", "length")


@pytest.mark.parametrize("page", ["structured-output.md", "grammars.md", "thinking.md", "banned-phrases.md"])
def test_the_examples_in_the_manual(llm, monkeypatch, page):
    monkeypatch.setattr(logitsmith, "LLM", lambda name: llm)  # load the model once
    manual.run(f"docs/{page}")


def test_the_manuals_check_of_a_schema_prints_its_refusal(capsys):
    manual.run("docs/json-schemas.md")
    (shown,) = re.findall(r"# (structured_outputs: .*) \.\.\.", manual.page("docs/json-schemas.md"))
    assert capsys.readouterr().out.startswith(shown)
