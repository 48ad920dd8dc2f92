import runpy
from pathlib import Path

import pytest

import logitsmith


@pytest.mark.parametrize("terminal", [False, True])
def test_the_demo_runs_its_settings_in_one_batch(terminal, llm, monkeypatch, capsys):
    monkeypatch.setattr("rich.console.Console.is_terminal", terminal)
    monkeypatch.setattr(logitsmith, "LLM", lambda name: llm, raising=False)
    sizes, verify = [], llm._engine.sampler.verify
    monkeypatch.setattr(llm._engine.sampler, "verify", lambda *given: sizes.append(len(given[1])) or verify(*given))
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "demo.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert max(sizes) == 6
    assert f"6 requests in one batch: {llm._engine.counts().generated_tokens - 1} tokens" in printed
    assert ("\x1b" in printed) == terminal
