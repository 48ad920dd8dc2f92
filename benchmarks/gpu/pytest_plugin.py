"""Turns each test's start and end into events."""

import pytest
from hypothesis import Phase, settings

from benchmarks.gpu.events import emit


def pytest_configure() -> None:
    """Shrinking a failing case can take minutes, and the failure would be lost when the part is cut short."""
    settings.register_profile("unshrunk", settings.default, phases=[Phase.explicit, Phase.generate])
    settings.load_profile("unshrunk")


def pytest_collection_finish(session: pytest.Session) -> None:
    emit("planned", count=len(session.items))


def pytest_runtest_logstart(nodeid: str) -> None:
    emit("started", name=nodeid)


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if not report.passed:  # a skip too, since it leaves untested what the report would vouch for
        emit("failed", name=report.nodeid, cause=report.longreprtext)
    elif report.when == "call":
        emit("passed", name=report.nodeid)
