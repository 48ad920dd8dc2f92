from contextlib import ExitStack

import pytest

from logitsmith import Sampler
from logitsmith.telemetry import JsonLinesSink, Telemetry
from tests.telemetry.parts import VOCAB


@pytest.fixture
def path(tmp_path):
    return tmp_path / "telemetry.jsonl"


@pytest.fixture
def make_telemetry():
    """The deadline is too long for a busy machine to miss, unless a test shortens it."""
    with ExitStack() as stack:
        yield lambda *sinks, **options: stack.enter_context(Telemetry(*sinks, **{"deadline": 30, **options}))


@pytest.fixture
def make_sampler(make_telemetry):
    def make(*sinks, processors=(), backend=None, **options):
        return Sampler(VOCAB, processors=processors, backend=backend, telemetry=make_telemetry(*sinks, **options))

    return make


@pytest.fixture
def sampler(make_sampler, path):
    return make_sampler(JsonLinesSink(path))
