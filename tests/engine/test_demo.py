import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from numba.core import event

from logitsmith import ByteTokenizer, Sampler, SamplingParams

DEMO = Path(__file__).parents[2] / "examples" / "demo.py"


@pytest.fixture
def demo():
    """The demo's global names, which its functions go on reading."""
    return runpy.run_path(str(DEMO))["main"].__globals__


@pytest.fixture
def llm(demo, make_llm):
    """The tiny model, in place of the one that the demo loads."""
    llm = make_llm([demo["Alliteration"]])

    def load(name, processors):
        assert processors == [demo["Alliteration"]]
        return llm

    demo["LLM"] = load
    return llm


@pytest.mark.parametrize("terminal", [False, True])
def test_the_demo_runs_its_settings_in_one_batch(terminal, demo, llm, monkeypatch, capsys):
    monkeypatch.setattr("rich.console.Console.is_terminal", terminal)
    monkeypatch.setenv("COLUMNS", "110")  # the least width for two columns, where a panel's title has least room
    monkeypatch.setenv("TERM", "xterm")
    sizes, verify = [], llm._engine.sampler.verify
    monkeypatch.setattr(llm._engine.sampler, "verify", lambda *given: sizes.append(len(given[1])) or verify(*given))
    demo["main"]()
    printed = capsys.readouterr().out
    warm_up_tokens = 6
    assert max(sizes) == 6
    assert f"6 requests in one batch: {llm._engine.counts().generated_tokens - warm_up_tokens} tokens" in printed
    assert "custom processor: alliteration, temperature=0.8" in printed
    assert "the first run compiles" in printed
    assert ("\x1b" in printed) == terminal


def test_nothing_is_compiled_or_prepared_while_the_demo_is_timed(demo, llm, monkeypatch):
    """An earlier test may have loaded the kernels, so this also checks that every setting runs before the timing."""
    prepare = mock.Mock(wraps=demo["Alliteration"].prepare)
    monkeypatch.setattr(demo["Alliteration"], "prepare", prepare)
    submit = mock.Mock(wraps=llm._engine.submit)
    monkeypatch.setattr(llm._engine, "submit", submit)
    readings = []

    def read_clock():
        settings = {call.args[0].params.replace(max_tokens=1).model_dump_json() for call in submit.call_args_list}
        modules = {name for name in sys.modules if name.startswith(("logitsmith", "numba"))}
        readings.append((prepare.call_count, len(settings), len(compiles.buffer), modules))
        return 0

    demo["time"] = SimpleNamespace(perf_counter=read_clock)
    with event.install_recorder("numba:compiler_lock") as compiles:  # Numba also takes it to load from its cache
        demo["main"]()
    start, end = readings
    assert start[:2] == (1, 6)
    assert end == start


def test_the_demos_processor_allows_each_w_word_once(demo):
    tokens = [b" the", b" wind", b"w", b" waves", b",", b""]
    sampler = Sampler(6, tokenizer=ByteTokenizer(tokens), eos_token_ids=[5], processors=[demo["Alliteration"]])
    sampler.add(0, SamplingParams(temperature=0, processors={"alliteration": {}}))
    lower_ids_first = -torch.arange(6.0)[None]
    assert [sampler.step(lower_ids_first, [0]).token_ids.item() for _ in range(4)] == [1, 3, 4, 5]
