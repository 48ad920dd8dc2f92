"""`generate` with a search, a prediction and the engine's switches."""

import json
import re
import sys
import time
from pathlib import Path

import pytest

from logitsmith.engine import Engine, assembly

BEAM = ("--search", '{"method": "beam"}')
LINES = [
    {"id": "plain", "prompt": "a", "prediction": "bc", "cache_salt": "x"},
    {"id": "beam", "prompt": "a", "search": {"method": "beam"}},
    {"id": "smc", "prompt": "a", "search": {"method": "smc", "particles": 2}},
]
NOT_LOGGED = "warning: searches are not logged; `stats` gives the numbers of their outputs"


@pytest.fixture
def on_terminal(generate, monkeypatch):
    """Runs the command as if standard error were a terminal."""

    def run(*args):
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
        status, out, err = generate(*args)
        return status, out, "\n".join(err)

    return run


def by_id():
    return {each["id"]: each for each in map(json.loads, Path("out.jsonl").read_text("utf-8").splitlines())}


def test_only_a_searchs_choices_have_scores(generate):
    choices = json.loads(generate("--prompt", "a", "--n", "2", "--json", *BEAM)[1])["choices"]
    status, out, err = generate("--prompt", "a", "--n", "2", *BEAM)
    assert (status, err) == (0, [f"score: {choice['score']:.4f}" for choice in choices])
    assert "--- 2 of 2 ---" in out
    assert "score" not in json.loads(generate("--prompt", "a", "--json")[1])["choices"][0]


def test_a_file_mixes_searches_with_requests_that_are_logged(run_file):
    status, err = run_file(list(map(json.dumps, LINES)), "--telemetry-file", "log.jsonl")
    assert (status, err) == (0, [NOT_LOGGED, "3 of 3 requests done"])
    found = {name: ("score" in each["choices"][0], "req_id" in each) for name, each in by_id().items()}
    assert found == {"plain": (False, True), "beam": (True, False), "smc": (True, False)}


def test_prompts_with_a_search_are_not_logged(generate):
    status, _, err = generate("--prompt", "a", "--prompt", "b", "--json", "--telemetry-file", "log.jsonl", *BEAM)
    assert (status, err) == (0, [NOT_LOGGED])


def test_a_search_is_not_explained(generate):
    status, _, (line,) = generate("--prompt", "a", "--explain", *BEAM, model="./no/such/model")
    assert status == 1 and "cannot explain a search" in line


def test_the_switches_and_a_prediction_reach_the_engine_and_change_no_text(generate, monkeypatch):
    options, load = [], assembly.load_engine
    monkeypatch.setattr(assembly, "load_engine", lambda model, **given: options.append(given) or load(model, **given))
    seeded = ("--prompt", "a", "--seed", "1")
    plain = generate(*seeded, "--no-speculation", "--no-prefix-cache")
    assert generate(*seeded, "--prediction", plain[1]) == plain
    assert [(each["speculation"], each["prefix_cache"]) for each in options] == [(False, False), (True, True)]


@pytest.mark.parametrize("source", [("--prompt", "a"), ("--input", "in.jsonl", "--output", "out.jsonl")])
def test_a_terminal_shows_progress_until_an_interrupt(on_terminal, monkeypatch, source):
    Path("in.jsonl").write_text('{"prompt": "a"}')
    step, steps = Engine.step, iter(range(2))

    def interrupted(engine):
        if next(steps, None) is None:
            time.sleep(0.5)  # for the bar to be drawn
            raise KeyboardInterrupt
        return step(engine)

    monkeypatch.setattr(Engine, "step", interrupted)
    status, out, err = on_terminal(*source, *BEAM)
    assert (status, out) == (130, "")
    assert re.search(r"Searching .* length 2 of 4, 5 tokens generated", err)
    assert "\x1b[?25h" in err  # the cursor is shown again
