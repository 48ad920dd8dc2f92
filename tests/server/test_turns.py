"""Slow work beside the engine rests between its turns, and waits for a step that is late."""

import asyncio
import threading
from unittest import mock

import pytest

from logitsmith.params import late_steps as module
from logitsmith.params.late_steps import LONGEST_WAIT_SECONDS, SLACK_SECONDS, late_steps
from logitsmith.params.turns import give_way
from logitsmith.processors import work
from logitsmith.server.runtime import threads, transport
from logitsmith.server.runtime.threads import LARGE_BODY_BYTES, Threads


@pytest.fixture
def clocks(monkeypatch):
    """The clocks of `late_steps` stand still until a test moves them. `waits` lists the waits for a step's end."""
    clocks = mock.Mock(wall=0.0, cpu=0.0, waits=[])
    clocks.monotonic, clocks.thread_time = lambda: clocks.wall, lambda: clocks.cpu
    monkeypatch.setattr(module, "time", clocks)
    monkeypatch.setattr(module, "threading", mock.Mock(Event=lambda: mock.Mock(wait=clocks.waits.append)))
    monkeypatch.setattr(late_steps, "_cpu_seconds", 0.0)
    return clocks


@pytest.mark.parametrize("last_step", [0.0, 1.5])
@pytest.mark.parametrize(("overdue", "waits"), [(-0.01, []), (0.05, [LONGEST_WAIT_SECONDS - 0.05]), (0.21, [])])
def test_a_step_is_late_beside_the_last_one_and_is_not_awaited_for_ever(clocks, last_step, overdue, waits):
    with late_steps.stepping():
        clocks.cpu += last_step
    with late_steps.stepping():
        clocks.wall += last_step + SLACK_SECONDS + overdue
        late_steps.wait()
    late_steps.wait()
    assert clocks.waits == pytest.approx(waits)


def test_the_end_of_a_step_that_fails_frees_those_who_wait(monkeypatch):
    monkeypatch.setattr(module, "SLACK_SECONDS", -1)
    monkeypatch.setattr(module, "LONGEST_WAIT_SECONDS", 600)
    steps = module.LateSteps()
    waiter = threading.Thread(target=steps.wait, daemon=True)
    with pytest.raises(MemoryError), steps.stepping():
        waiter.start()
        waiter.join(0.05)
        assert waiter.is_alive()
        raise MemoryError
    waiter.join(60)
    assert not waiter.is_alive()


def busy_threads():
    return Threads(lambda: True, mock.Mock())


async def read(body_bytes):
    await busy_threads().read(give_way, body_bytes, threading.Event())


async def write():
    assert [block async for block in busy_threads().write(iter(["a"]))] == ["a"]


async def prepare(first_turn):
    with mock.patch.object(work, "_FIRST_TURN_SECONDS", first_turn):
        work.Work(0).run(give_way)


@pytest.mark.parametrize(
    ("task", "is_slow"),
    [
        (lambda: read(LARGE_BODY_BYTES + 1), True),
        (lambda: read(LARGE_BODY_BYTES), False),
        (write, True),
        (lambda: prepare(first_turn=0), True),
        (lambda: prepare(first_turn=600), False),
    ],
    ids=["large body", "small body", "long reply", "long preparation", "short preparation"],
)
def test_only_slow_work_waits_for_a_late_step(clocks, task, is_slow):
    with late_steps.stepping():
        clocks.wall += 2 * SLACK_SECONDS
        asyncio.run(task())
    assert bool(clocks.waits) == is_slow


@pytest.mark.parametrize(("count", "rests"), [(2, 0), (5, 3)])
def test_a_large_body_rests_between_its_pieces_and_that_is_no_stall(monkeypatch, count, rests):
    piece, due = b" " * (LARGE_BODY_BYTES // 2), mock.Mock(return_value=0.02)
    monkeypatch.setattr(threads.Threads, "_rest_due", due)

    async def pieces():
        for _ in range(count):
            yield piece

    request = mock.Mock(headers={}, stream=pieces)
    body = asyncio.run(transport.read_body(request, mock.Mock(), busy_threads(), stall_seconds=0.01))
    assert (body, due.call_count) == (piece * count, rests)
