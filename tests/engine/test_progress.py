"""The line that a long call shows. Each test waits for what is drawn, so none depends on the machine's speed."""

import io
import sys
import threading
from concurrent.futures import Future
from contextlib import ExitStack

import pytest
from rich.console import Console
from rich.live import Live

from logitsmith import SamplingParams
from logitsmith.engine import Delta, Request, progress
from logitsmith.engine.progress import CallProgress

SHOW_CURSOR = "\x1b[?25h"


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.written = threading.Condition()

    def isatty(self):
        return True

    def write(self, text):
        with self.written:
            self.written.notify_all()
            return super().write(text)

    def shows(self, text):
        with self.written:
            return self.written.wait_for(lambda: text in self.getvalue(), timeout=30)


@pytest.fixture
def open_terminal(monkeypatch):
    """A function, since pytest replaces standard error again between a fixture and its test."""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "REFRESH_SECONDS", 0.005)
    return lambda: monkeypatch.setattr(sys, "stderr", Terminal()) or sys.stderr


def requests(count, **params):
    return [Request(at, [1], [], SamplingParams(**params), 8, Future()) for at in range(count)]


def drawers():
    return [thread for thread in threading.enumerate() if thread.name == "logitsmith-progress"]


def test_a_long_call_shows_its_counts_and_an_interrupt_leaves_the_terminal_clean(open_terminal):
    terminal, stdout = open_terminal(), sys.stdout
    with pytest.raises(KeyboardInterrupt), CallProgress(requests(2, n=2)) as shown:
        assert terminal.shows("0 of 4 done, 0 tokens generated")
        shown.count(Delta(0, 0, token_ids=[1, 2]))
        shown.count(Delta(1, 1, token_ids=[3], finish_reason="stop"))
        assert terminal.shows("1 of 4 done, 3 tokens generated")
        assert (sys.stdout, sys.stderr) == (stdout, terminal)
        raise KeyboardInterrupt
    after = terminal.getvalue().rpartition("generated")[2]
    assert (SHOW_CURSOR in after, after.endswith("\x1b[2K"), drawers()) == (True, True, [])


def test_a_search_is_followed_though_it_gives_no_delta(open_terminal):
    terminal, (search,) = open_terminal(), requests(1, search={"method": "beam"})
    with CallProgress([search]):
        search.progress.search_length, search.progress.search_tokens = 3, 11
        assert terminal.shows("length 3 of 8, 11 tokens generated")


def test_a_short_call_shows_nothing(open_terminal, monkeypatch):
    terminal = open_terminal()
    monkeypatch.setattr(progress, "DELAY_SECONDS", 600)
    with CallProgress(requests(1)):
        assert drawers()
    assert terminal.getvalue() == ""


@pytest.mark.parametrize("stream", [io.StringIO(), None, object()])
def test_what_is_no_terminal_gets_no_thread(open_terminal, monkeypatch, stream):
    monkeypatch.setattr(sys, "stderr", stream)
    with CallProgress(requests(1)):
        assert not drawers()


def test_the_variable_turns_it_off(open_terminal, monkeypatch):
    open_terminal()
    monkeypatch.setenv("LOGITSMITH_PROGRESS", "0")
    with CallProgress(requests(1)):
        assert not drawers()


def test_calls_take_turns_on_one_line(open_terminal):
    terminal = open_terminal()
    with ExitStack() as later:
        with CallProgress(requests(1)) as first:
            assert terminal.shows("0 of 1 done")
            later.enter_context(CallProgress(requests(7)))
            for count in range(1, 4):
                first.count(Delta(0, 0, token_ids=[1]))
                assert terminal.shows(f"0 of 1 done, {count} tokens")
            assert "of 7" not in terminal.getvalue()
        assert terminal.shows("0 of 7 done")


def test_it_gives_way_to_another_live_display(open_terminal):
    terminal = open_terminal()
    with CallProgress(requests(1)):
        assert terminal.shows("0 of 1 done")
        with Live("theirs", console=Console(stderr=True), auto_refresh=False):
            assert terminal.shows(SHOW_CURSOR)
            with CallProgress(requests(7)):
                assert len(drawers()) == 1
    assert sys.stderr is terminal


def test_generate_shows_its_progress(llm, open_terminal, monkeypatch):
    terminal, count = open_terminal(), CallProgress.count

    def count_and_wait(self, delta):
        count(self, delta)
        assert terminal.shows("0 of 1 done, 1 tokens")

    monkeypatch.setattr(CallProgress, "count", count_and_wait)
    llm.generate("a", SamplingParams(max_tokens=2, ignore_eos=True))
    assert "Generating" in terminal.getvalue()
