"""A line on a terminal's standard error that shows how far a long call has come."""

import os
import sys
import threading
from collections.abc import Sequence
from typing import Any, Self

from rich.console import Console
from rich.file_proxy import FileProxy
from rich.live import Live
from rich.progress import BarColumn, Progress, TextColumn

from logitsmith.engine.results import Delta, Request

DELAY_SECONDS = 2.0  # a call that ends sooner shows nothing
REFRESH_SECONDS = 0.25

_terminal_lock = threading.Lock()  # held by the call whose line is shown; calls on other threads wait their turn


class CallProgress:
    """Counts the deltas of one call. A thread draws the line, since a search or a prefill gives no delta for long."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self._searches = [request for request in requests if request.params.search]
        self._search_ids = {request.id for request in self._searches}
        self._only_searches = 0 < len(self._searches) == len(requests)
        self._outputs = sum(request.params.n for request in requests)
        self._finished = self._tokens = 0
        self._ended = threading.Event()
        self._thread: threading.Thread | None = None

    def __enter__(self) -> Self:
        if os.environ.get("LOGITSMITH_PROGRESS") != "0" and _is_terminal_free():
            self._thread = threading.Thread(target=self._watch, name="logitsmith-progress", daemon=True)
            self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._ended.set()
        if self._thread:
            self._thread.join()  # the line must be gone before the caller prints

    def count(self, delta: Delta) -> None:
        self._finished += delta.finish_reason is not None
        if delta.request_id not in self._search_ids:  # a search counts its own tokens, kept or not
            self._tokens += len(delta.token_ids)

    def _watch(self) -> None:
        pause = DELAY_SECONDS
        while not self._ended.wait(pause):
            pause = REFRESH_SECONDS
            if _is_terminal_free() and _terminal_lock.acquire(blocking=False):
                try:
                    self._draw()
                finally:
                    _terminal_lock.release()

    def _draw(self) -> None:
        """Until the call ends or another display starts. A library must not replace the program's standard streams."""
        console = Console(stderr=True, force_jupyter=False)
        bar = labelled_bar("Searching" if self._only_searches else "Generating", console)
        task = bar.add_task(**self._status())
        live = Live(
            bar, console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )
        with live:
            while not self._ended.wait(REFRESH_SECONDS) and _is_terminal_free():
                bar.update(task, **self._status())
                live.refresh()

    def _status(self) -> dict[str, Any]:
        if self._only_searches:
            return search_status(self._searches)
        tokens = self._tokens + sum(request.progress.search_tokens for request in self._searches)
        text = f"{self._finished:,} of {self._outputs:,} done, {tokens:,} tokens generated"
        return {"description": text, "completed": self._finished, "total": self._outputs}


def labelled_bar(label: str, console: Console) -> Progress:
    """An output may end at any length, so no share or time is given beside the bar."""
    return Progress(TextColumn(label), BarColumn(20), TextColumn("{task.description}"), console=console)


def search_status(searches: Sequence[Request]) -> dict[str, Any]:
    """The fields of a `labelled_bar`'s task. Of several searches, the mean length is shown, and all their tokens."""
    count = max(len(searches), 1)
    length = sum(request.progress.search_length for request in searches) // count
    most = sum(request.max_tokens for request in searches) // count
    tokens = sum(request.progress.search_tokens for request in searches)
    text = f"length {length:,} of {most:,}, {tokens:,} tokens generated"
    return {"description": text, "completed": length, "total": most}


def _is_terminal_free() -> bool:
    """While a live display of rich's is on the terminal, standard error is a `FileProxy`."""
    try:
        return not isinstance(sys.stderr, FileProxy) and sys.stderr.isatty()
    except (AttributeError, ValueError):  # a program may have removed, wrapped or closed the stream
        return False
