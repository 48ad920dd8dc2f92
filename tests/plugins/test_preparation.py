import gc
import threading
import weakref
from concurrent.futures import wait

import numpy as np
import pydantic
import pytest
import torch

from logitsmith import ByteTokenizer, InvalidRequest, Processor, Sampler
from logitsmith.params import limits
from logitsmith.params.errors import Overloaded
from logitsmith.params.turns import give_way
from logitsmith.sampler.admission import lanes, preparation
from tests.plugins.parts import GREEDY, loaded, tokens

PATIENCE = 30  # seconds; never reached by a test that passes
LARGE = "x" * lanes.SMALL_BYTES


def asking(key, **config):
    return GREEDY.replace(processors={"slow": {"key": key, **config}})


@pytest.fixture
def slow():
    class Slow(Processor):
        """Keys from 100 wait for the gate, and negative ones fail."""

        name = "slow"
        gate, started, calls, threads = threading.Event(), threading.Semaphore(0), list[int](), set[int]()

        class Config(pydantic.BaseModel):
            key: int
            size: int = 0
            padding: str = ""
            secret: pydantic.SecretStr | None = None

        @classmethod
        def prepare(cls, config, vocabulary):
            cls.calls.append(config.key)
            cls.threads.add(threading.get_ident())
            if config.key >= 100:
                cls.started.release()
                cls.gate.wait(PATIENCE)
            if config.key < 0:
                raise ValueError("the key is negative")
            return {"token": config.key % vocabulary.size, "table": np.zeros(config.size, np.uint8)}

        def edit(self, history, edits):
            edits.force(self.prepared["token"])

    yield Slow
    Slow.gate.set()


def prepare_in_turn(sampler, *requests):
    for params in requests:
        sampler.prepare(params).result(PATIENCE)


def test_others_are_stepped_and_admitted_while_one_is_prepared(slow):
    sampler, params = loaded([slow], a=GREEDY), asking(103)
    future = sampler.prepare(params)
    assert slow.started.acquire(timeout=PATIENCE)
    sampler.add("b", asking(2))  # `add` prepares what was not prepared
    assert tokens(sampler, "ab") == [0, 2] and not future.done()
    slow.gate.set()
    future.result(PATIENCE)
    sampler.add("c", params)
    assert tokens(sampler, "abc") == [0, 2, 3]
    assert slow.calls == [103, 2] and threading.get_ident() not in slow.threads


def test_equal_configs_share_one_run_even_if_one_waiter_gives_up(slow):
    sampler = loaded([slow])
    first, second = sampler.prepare(asking(101)), sampler.prepare(asking(101).replace(seed=3))
    first.cancel()
    slow.gate.set()
    second.result(PATIENCE)
    assert sampler.prepare(asking(101)).done() and slow.calls == [101]


def test_configs_that_differ_only_in_a_secret_share_nothing(slow):
    prepare_in_turn(loaded([slow]), asking(1, secret="a"), asking(1, secret="b"), asking(1, secret="a"))
    assert slow.calls == [1, 1]


def test_a_lane_and_its_queue_are_bounded_and_a_full_one_blames_no_field(slow, monkeypatch):
    monkeypatch.setattr(limits, "MAX_QUEUE", 3)
    sampler = loaded([slow])
    *futures, extra = [
        sampler.prepare(asking(100 + number, padding=LARGE)) for number in range(preparation.WORKERS + 4)
    ]
    assert all(slow.started.acquire(timeout=PATIENCE) for _ in range(preparation.WORKERS))
    refusal = extra.exception(0)
    assert isinstance(refusal, Overloaded) and refusal.field is None and "3 are waiting already" in str(refusal)
    prepare_in_turn(sampler, asking(1))
    assert len(slow.calls) == preparation.WORKERS + 1
    slow.gate.set()
    assert {future.result(PATIENCE) for future in futures} == {None}


def test_eight_hung_preparations_hold_up_no_other(slow, monkeypatch):
    monkeypatch.setattr(lanes, "QUICK_SECONDS", 0.01)
    sampler = loaded([slow])
    hung = [sampler.prepare(asking(100 + number)) for number in range(8)]
    assert all(slow.started.acquire(timeout=PATIENCE) for _ in hung)
    prepare_in_turn(sampler, GREEDY.replace(dry_multiplier=1), GREEDY.replace(no_repeat_ngram_size=2), asking(1))
    assert not slow.gate.is_set() and len(slow.calls) == 9


def test_a_request_that_spent_its_time_waiting_is_refused_as_overload(slow):
    sampler = loaded([slow])
    for number in range(preparation.WORKERS):
        sampler.prepare(asking(100 + number, padding=LARGE))
    sampler._admission.preparer._seconds = 0.05
    with pytest.raises(Overloaded, match="too many requests are preparing slow"):
        sampler.add("a", asking(1, padding=LARGE))


def test_waiting_work_that_nobody_wants_is_never_begun(slow):
    sampler, params = loaded([slow]), asking(1, padding=LARGE)
    running = [sampler.prepare(asking(100 + number, padding=LARGE)) for number in range(preparation.WORKERS)]
    assert all(future.cancel() for future in [sampler.prepare(params), sampler.prepare(params)])
    slow.gate.set()
    prepare_in_turn(sampler, asking(2, padding=LARGE))
    assert not wait(running, PATIENCE).not_done and 1 not in slow.calls
    sampler.add("a", params)
    assert tokens(sampler, "a") == [1]


def test_work_goes_on_while_any_caller_with_the_same_parameters_waits(slow):
    sampler, params = loaded([slow]), asking(101)
    first, second = sampler.prepare(params), sampler.prepare(params)
    first.cancel()
    slow.gate.set()
    assert second.result(PATIENCE) is None and slow.calls == [101]


def test_work_that_cannot_be_ended_serves_a_caller_who_comes_back(slow):
    sampler = loaded([slow])
    sampler.prepare(asking(101)).cancel()
    again = sampler.prepare(asking(101))
    slow.gate.set()
    assert again.result(PATIENCE) is None and slow.calls == [101]


def test_running_work_that_nobody_wants_ends_where_it_gives_way():
    started, ended = threading.Event(), threading.Event()

    class Endless(Processor):
        name = "endless"

        @classmethod
        def prepare(cls, config, vocabulary):
            started.set()
            try:
                while True:
                    give_way()
            finally:
                ended.set()

    sampler = loaded([Endless])
    sampler._admission.preparer._seconds = 2 * PATIENCE
    future = sampler.prepare(GREEDY.replace(processors={"endless": {}}))
    assert started.wait(PATIENCE) and future.cancel() and ended.wait(PATIENCE)


def test_many_bad_words_are_spelled_off_the_callers_thread_and_hold_up_no_other():
    gate, caller = threading.Event(), threading.get_ident()

    def encode(text):
        assert len(text) < 100 or (threading.get_ident() != caller and gate.wait(PATIENCE))
        return [ord(text[-2]), ord(text[-1])]

    sampler = Sampler(128, tokenizer=ByteTokenizer([bytes([byte]) for byte in range(128)], encode=encode))
    heavy = [GREEDY.replace(bad_words=[f"{number:0100}" for number in range(4096)]) for _ in range(6)]
    first, *others = map(sampler.prepare, heavy)
    prepare_in_turn(sampler, GREEDY, GREEDY.replace(bad_words=["ab"]), GREEDY.replace(dry_multiplier=1))
    assert not first.done() and all(future.cancel() for future in others)
    gate.set()
    first.result(PATIENCE)
    sampler.add("a", heavy[0], output_ids=[ord("4")])
    logits = sampler.process(torch.zeros(1, 128), ["a"]).logits[0]
    assert bytes(logits.isinf().nonzero().flatten().tolist()) == b"0123456789"


def test_a_refusal_of_many_bad_words_comes_through_the_future():
    future = Sampler(8).prepare(GREEDY.replace(bad_words=["word" * 25] * 4096))
    with pytest.raises(InvalidRequest, match=r"^bad_words: needs a tokenizer"):
        future.result(PATIENCE)


def test_a_request_fails_at_the_deadline_and_stuck_workers_are_replaced(slow):
    sampler = loaded([slow])
    preparer = sampler._admission.preparer
    preparer._seconds = 0.3
    stuck = [sampler.prepare(asking(100 + number)) for number in range(preparation.WORKERS)]
    for future in stuck:
        with pytest.raises(InvalidRequest, match=r"processors\.slow: preparation took longer than the limit of 0\.3 s"):
            future.result(PATIENCE)
    with pytest.raises(InvalidRequest, match="took longer"):
        sampler.add("x", asking(100))
    preparer._seconds = PATIENCE
    sampler.add("a", asking(2))
    assert tokens(sampler, "a") == [2] and len(sampler) == 1


def test_work_that_never_ends_cannot_take_unbounded_threads(slow):
    sampler = loaded([slow])
    sampler._admission.preparer._seconds = 0.02
    for number in range(lanes.MAX_THREADS + 6):
        assert wait([sampler.prepare(asking(100 + number))], PATIENCE).done
    assert len(slow.calls) <= lanes.MAX_THREADS


def test_a_failure_is_a_refusal_and_is_not_cached(slow):
    sampler, params = loaded([slow]), asking(-1)
    for _ in range(2):
        with pytest.raises(InvalidRequest, match=r"processors\.slow: the key is negative"):
            sampler.add("x", params)
    assert slow.calls == [-1, -1] and len(sampler) == 0


def test_refused_parameters_are_not_kept_alive(slow, monkeypatch):
    workers = []
    monkeypatch.setattr(lanes, "_spawn", lambda work: workers.append(work))
    sampler, params = loaded([slow]), asking(-1)
    future = sampler.prepare(params)
    workers.pop(0)()

    def refused(params):
        with pytest.raises(InvalidRequest):
            future.result(0)
        return weakref.ref(params)

    kept = refused(params)  # the refusal's traceback now holds the parameters
    params = future = None
    gc.collect()
    assert kept() is None


def test_the_cache_drops_the_least_recently_used(slow, monkeypatch):
    monkeypatch.setattr(preparation, "CACHE_SIZE", 2)
    prepare_in_turn(loaded([slow]), *map(asking, [1, 2, 1, 3, 1, 2]))
    assert slow.calls == [1, 2, 3, 2]


def test_the_cache_is_bounded_in_bytes_and_a_running_request_keeps_its_result(slow, monkeypatch):
    monkeypatch.setattr(preparation, "CACHE_BYTES", 100_000)
    sampler = loaded([slow], a=asking(1, size=60_000))
    sizes = [(2, 60_000), (3, 200_000), (3, 200_000), (2, 60_000), (1, 60_000)]
    prepare_in_turn(sampler, *(asking(key, size=size) for key, size in sizes))
    assert slow.calls == [1, 2, 3, 3, 1] and tokens(sampler, "a") == [1]
