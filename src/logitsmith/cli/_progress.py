"""Progress bars on standard error: one for a file's requests, and one for the searches that are under way."""

from collections.abc import Iterable
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress import MofNCompleteColumn, Progress

from logitsmith.engine import Request
from logitsmith.engine.progress import labelled_bar, search_status


class Bars:
    """Nothing is printed unless they are `shown`. At the end only the bar of `requests` stays."""

    def __init__(self, *, shown: bool, requests: int = 0, done: int = 0) -> None:
        self._shown = shown
        self._searches = labelled_bar("Searching", Console(stderr=True))
        self._requests = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=self._searches.console)
        self._search_task = self._searches.add_task("", visible=False)
        self._request_task = self._requests.add_task("Requests", total=requests, completed=done, visible=requests > 0)
        both = Group(self._requests, self._searches)
        self._live = Live(both, console=self._searches.console, transient=not requests, redirect_stdout=False)

    def __enter__(self) -> Self:
        if self._shown:
            self._live.start(refresh=True)
        return self

    def __exit__(self, *exception: object) -> None:
        self.show_searches(())
        self._live.stop()

    def show_requests(self, done: int) -> None:
        self._requests.update(self._request_task, completed=done)

    def show_searches(self, requests: Iterable[Request]) -> None:
        searches = [request for request in requests if request.params.search] if self._shown else []
        self._searches.update(self._search_task, visible=bool(searches), **search_status(searches))
