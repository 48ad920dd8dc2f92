import enum
import itertools
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from logitsmith.batch import BatchUpdate, MoveDirectionality, PersistentBatch, RowTracker, process_dict_updates

ONE_WAY, SWAP = MoveDirectionality.UNIDIRECTIONAL, MoveDirectionality.SWAP


def batch_of(names):
    batch = PersistentBatch()
    for name in names:
        batch.add(name, name, [], [])
    batch.take_update()
    return batch


def tracker_of(names):
    """Capitals are tracked, and other requests are not."""
    tracker = RowTracker(lambda name, prompt_ids, output_ids: name if name.isupper() else None)
    tracker.update(BatchUpdate(len(names), [], [(row, name, None, []) for row, name in enumerate(names)], []))
    return tracker


def test_refill_condense_and_swap_make_one_update():
    batch, output = batch_of("ABCD"), []
    batch.remove("C")
    batch.remove("A")
    assert batch.add("E", "params", [7], output) == 0
    assert batch.request_ids == ["E", "B", None, "D"]
    assert batch.condense() == [(3, 2)]
    batch.swap(0, 1)
    update = batch.take_update()
    assert update == BatchUpdate(3, [], [(0, "params", [7], [])], [(3, 2, ONE_WAY), (0, 1, SWAP)])
    assert update.added[0][3] is output
    assert batch.request_ids == ["B", "E", "D"]
    assert batch.take_update() is None


def test_a_request_that_comes_and_goes_within_a_step_is_never_mentioned():
    batch = batch_of("A")
    batch.add("B", None, [], [])
    batch.remove("B")
    assert batch.take_update() is None


def test_misuse_is_refused_and_changes_nothing():
    batch = batch_of("AB")
    for misuse, cause in [
        (lambda: batch.add("A", None, [], []), "must be new"),
        (lambda: batch.add(None, None, [], []), "not None"),
        (lambda: batch.remove("Z"), "'Z' is not in the batch"),
        (lambda: batch.swap(0, 2), "row 2 holds no request"),
        (lambda: batch.swap(-1, 0), "row -1 holds no request"),
    ]:
        with pytest.raises(ValueError, match=cause):
            misuse()
    assert (batch.take_update(), batch.request_ids) == (None, ["A", "B"])


CALLS = st.tuples(st.sampled_from(["add", "add", "remove", "swap", "condense"]), st.integers(0, 9), st.integers(0, 9))


@given(st.lists(st.lists(CALLS, max_size=12), max_size=12))
def test_calls_in_any_order_are_described_exactly(steps):
    batch, numbers, live = PersistentBatch(), itertools.count(), []
    tracker = RowTracker(lambda number, prompt_ids, output_ids: number)
    for calls in steps:
        before = set(live)
        for call, first, second in calls:
            if call == "add":
                live.append(next(numbers))
                free = [*batch.request_ids, None].index(None)
                assert batch.add(live[-1], live[-1], [], []) == free
            elif call == "remove" and live:
                batch.remove(live.pop(first % len(live)))
            elif call == "swap" and live:
                batch.swap(batch.row_of(live[first % len(live)]), batch.row_of(live[second % len(live)]))
            else:
                batch.condense()
        update = batch.take_update()
        assert sorted(tracker.update(update)) == sorted(before - set(live))
        assert tracker.rows == dict(enumerate(batch.request_ids))
        assert sorted(batch.request_ids) == live
        if update:  # vLLM's own helper applies additions before removals
            assert not set(update.removed) & {added[0] for added in update.added}


@pytest.mark.parametrize(
    ("names", "update", "rows", "left"),
    [
        ("AB", BatchUpdate(2, [], [(0, "c", None, [])], []), {1: "B"}, ["A"]),
        ("ABc", BatchUpdate(2, [], [], [(2, 0, ONE_WAY)]), {1: "B"}, ["A"]),
        ("Ab", BatchUpdate(2, [], [], [(0, 1, SWAP)]), {1: "A"}, []),
        ("aB", BatchUpdate(2, [], [], [(0, 1, SWAP)]), {0: "B"}, []),
        ("AB", BatchUpdate(2, [], [], [(1, 1, SWAP)]), {0: "A", 1: "B"}, []),
        ("ABC", BatchUpdate(1, [1], [(2, "D", None, [])], [(2, 0, ONE_WAY)]), {0: "D"}, ["B", "C", "A"]),
        ("AB", BatchUpdate(1, [], [], []), {0: "A"}, ["B"]),
    ],
)
def test_the_tracker_sees_every_way_of_leaving(names, update, rows, left):
    tracker = tracker_of(names)
    assert tracker.update(update) == left
    assert tracker.rows == rows


def test_the_tracker_reads_another_engines_updates():
    direction = enum.Enum("MoveDirectionality", ["UNIDIRECTIONAL", "SWAP"])
    tracker = tracker_of("AB")
    tracker.update(SimpleNamespace(batch_size=2, removed=(), added=(), moved=[(0, 1, direction.SWAP)]))
    assert tracker.rows == {0: "B", 1: "A"}


def test_process_dict_updates_says_whether_the_dict_changed():
    entries = {0: 0}
    assert not process_dict_updates(entries, None, lambda *_: None)
    assert not process_dict_updates(entries, BatchUpdate(2, [], [(1, None, [], [])], []), lambda *_: None)
    assert process_dict_updates(entries, BatchUpdate(2, [], [], [(0, 1, SWAP)]), lambda *_: None)
    assert entries == {1: 0}
    assert process_dict_updates(entries, BatchUpdate(1, [1], [], []), lambda *_: None)
    assert entries == {}
