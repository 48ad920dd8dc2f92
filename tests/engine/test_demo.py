import runpy
from pathlib import Path

import pytest

import logitsmith


@pytest.mark.parametrize("terminal", [False, True])
def test_the_demo_runs_its_settings_in_one_batch(terminal, llm, monkeypatch, capsys):
    monkeypatch.setattr("rich.console.Console.is_terminal", terminal)
    monkeypatch.setattr(logitsmith, "LLM", lambda name: llm, raising=False)
    sizes, step = [], llm._engine.sampler.step
    monkeypatch.setattr(llm._engine.sampler, "step", lambda logits, ids: sizes.append(len(ids)) or step(logits, ids))
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "demo.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert max(sizes) == 6
    assert f"6 requests in one batch: {sum(sizes) - 1} tokens" in printed
    assert ("\x1b" in printed) == terminal
