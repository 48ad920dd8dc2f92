"""Odd tensors, results that the caller changes, and calls that are interrupted."""

from typing import ClassVar
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from logitsmith import DenseProcessor, Processor, Sampler, SamplingParams
from logitsmith.batch import BatchProcessor, RowTracker

GREEDY = SamplingParams(temperature=0)
ROWS = torch.tensor([[1.0, 3, 2], [5, 4, 6]])
BACKENDS = pytest.mark.parametrize("backend", ["cpu", "portable"])


def sampler_of(vocab_size, requests, **options):
    sampler = Sampler(vocab_size, **options)
    for name, params in requests.items():
        sampler.add(name, params)
    return sampler


@pytest.mark.parametrize(
    "make",
    [
        lambda: ROWS[:1].expand(2, 3),
        lambda: ROWS[:, :1].expand(2, 3),
        lambda: torch._neg_view(ROWS),
        lambda: torch.complex(ROWS, ROWS).conj().imag,
        lambda: torch.nn.Parameter(ROWS),
        torch.inference_mode()(ROWS.clone),
    ],
    ids=["one row", "one column", "negated", "conjugate", "parameter", "inference"],
)
def test_a_view_is_read_as_its_values(make):
    logits = make()
    sampler = sampler_of(3, dict.fromkeys("ab", SamplingParams()))
    torch.testing.assert_close(sampler.probabilities(logits, ["a", "b"]), torch.tensor(logits.tolist()).softmax(-1))


class Wrapper(torch.Tensor):
    """As a DTensor, it has a shape and a device but no memory of its own."""

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError


def freed():
    logits = torch.zeros(3, 3)[1:]
    logits.untyped_storage().resize_(0)
    return logits


@pytest.mark.parametrize(
    "make",
    [lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (2, 3)), freed, lambda: torch._efficientzerotensor(2, 3)],
    ids=["wrapper", "freed", "zero"],
)
def test_logits_with_no_memory_are_refused(make):
    with pytest.raises(TypeError, match="memory of their own"):
        sampler_of(3, dict.fromkeys("ab", GREEDY)).step(make(), ["a", "b"])


@BACKENDS
@pytest.mark.parametrize("commit", [True, False])
def test_changing_a_steps_tensors_leaves_its_errors_and_details(backend, commit):
    sampler = sampler_of(3, dict.fromkeys("ab", GREEDY.replace(logprobs=1)), backend=backend)
    step = sampler.step(torch.tensor([[0, torch.nan, 0], [0, 1, 0]]), ["a", "b"], commit=commit)
    for tensor in (step.token_ids, step.logprobs, step.top_token_ids, step.top_logprobs):
        tensor.zero_()
    detail, logprob = step.detail(1), pytest.approx(1 - np.log(2 + np.e), abs=1e-5)
    assert (list(step.errors), detail.token_id, detail.logprob, detail.top) == (["a"], 1, logprob, {1: logprob})


class Fussy(Processor):
    name = "fussy"

    def accept(self, token_id):
        raise ValueError("no")


@BACKENDS
def test_a_row_that_fails_after_its_draw_has_no_values(backend):
    params = GREEDY.replace(logprobs=1, processors={"fussy": {}})
    step = sampler_of(3, {"a": params}, backend=backend, processors=[Fussy]).step(ROWS[:1], ["a"])
    assert (step.token_ids.item(), step.top_token_ids.item(), step.top_logprobs.item()) == (-1, -1, -np.inf)
    assert step.logprobs.isnan().all()


def test_committing_a_failed_rows_token_fails_that_request_alone():
    sampler = sampler_of(3, dict.fromkeys("ab", GREEDY.replace(presence_penalty=2)))
    logits = torch.tensor([[0, torch.nan, 0], [0, 1, 0]])
    assert list(sampler.commit(["a", "b"], sampler.step(logits, ["a", "b"], commit=False).token_ids)) == ["a"]
    assert sampler.step(logits.nan_to_num(), ["a", "b"]).token_ids.tolist() == [-1, 0]


def needs_gradients(logits):
    logits.requires_grad_()


def swaps_its_data(logits):
    logits.data = logits.flip(-1).half()


def transposes_its_data(logits):
    logits.data = logits.flip(-1).T.contiguous().T


def flattens(logits):
    logits.resize_(logits.numel())


MEDDLING = [(needs_gradients, [1, 2]), (swaps_its_data, [1, 0]), (transposes_its_data, [1, 0]), (flattens, [-1, -1])]


@pytest.mark.parametrize(("meddle", "wanted"), MEDDLING)
def test_a_dense_processor_that_changes_the_tensor_itself(meddle, wanted):
    class Meddler(DenseProcessor):
        name = "meddler"
        apply = classmethod(lambda cls, logits, rows: meddle(logits))

    asking = GREEDY.replace(processors={"meddler": {}})
    sampler = sampler_of(3, {"a": asking, "b": asking, "c": GREEDY}, processors=[Meddler])
    assert sampler.step(ROWS[[0, 1, 0]], ["a", "b", "c"]).token_ids.tolist() == [*wanted, 1]


class Tripwire:
    """Interrupts the call that brings `left` to zero."""

    left: ClassVar[int] = -1

    @classmethod
    def touch(cls):
        cls.left -= 1
        if cls.left == 0:
            raise KeyboardInterrupt


class Adder(Processor):
    name = "adder"

    def __init__(self):
        self.tokens = []

    def edit(self, history, edits):
        edits.bias({(sum(self.tokens) + len(self.tokens)) % 50: 2.0})

    def accept(self, token_id):
        Tripwire.touch()
        self.tokens.append(token_id)

    def rollback(self, count):
        Tripwire.touch()
        del self.tokens[-count:]


class Booster(BatchProcessor):
    def __init__(self, *_):
        self.tracker = RowTracker(lambda params, prompt_ids, output_ids: params.seed)

    def is_argmax_invariant(self):
        return False

    def update_state(self, batch_update):
        Tripwire.touch()
        self.tracker.update(batch_update)

    def apply(self, logits):
        Tripwire.touch()
        for row, seed in self.tracker.rows.items():
            logits[row, seed] += 3
        return logits


@pytest.mark.parametrize("after", [1, 2])
@pytest.mark.parametrize(
    ("processors", "call"),
    [
        ([], lambda sampler: sampler.step(torch.zeros(3, 50), [0, 1, 2])),
        ([], lambda sampler: sampler.step(torch.zeros(5, 50), [0, 1, 2], drafts={1: [4, 5]})),
        ([], lambda sampler: sampler.commit([0, 1], [[7], [8, 9]])),
        ([], lambda sampler: (Tripwire.touch() if Tripwire.left == 2 else None, sampler.rewind(1, 2))),
        ([], lambda sampler: sampler.sync(1, [*sampler.snapshot(1).output_ids[:2], 48, 49])),
        ([Booster], lambda sampler: sampler.step(torch.zeros(3, 50), [2, 0, 1])),
    ],
    ids=["step", "drafts", "commit", "rewind", "sync", "batch processor"],
)
def test_an_interrupted_call_changes_nothing(processors, call, after, monkeypatch):
    def started():
        params = SamplingParams(frequency_penalty=1, penalty_last_n=3, processors={"adder": {}})
        sampler = sampler_of(50, {n: params.replace(seed=n) for n in range(3)}, processors=[Adder, *processors])
        for _ in range(4):
            sampler.step(torch.zeros(3, 50), range(3))
        return sampler

    def future(sampler):
        logits, names = torch.zeros(3, 50), [2, 0, 1]
        return sampler.probabilities(logits, names).tolist(), sampler.step(logits, names).token_ids.tolist()

    sampler = started()
    monkeypatch.setattr(Tripwire, "left", after)
    with pytest.raises(KeyboardInterrupt):
        call(sampler)
    assert future(sampler) == future(started())


def test_an_interrupt_in_a_devices_late_commit_fails_that_steps_sequences(monkeypatch):
    sampler = sampler_of(3, dict.fromkeys("abc", GREEDY.replace(processors={"adder": {}})), processors=[Adder])
    sampler._state.mirror = Mock()  # commits now wait for the next call, as they do on a device
    sampler.step(ROWS, ["a", "b"])
    monkeypatch.setattr(Tripwire, "left", 1)
    with pytest.raises(KeyboardInterrupt):
        sampler.step(ROWS[:1], ["c"])
    errors = sampler.step(ROWS[[0, 1, 0]], ["a", "b", "c"], commit=False).errors
    assert errors == dict.fromkeys("ab", "the commit of a token was ended by KeyboardInterrupt")


def test_a_processors_randomness_takes_any_kind_of_integer():
    class Chance(Processor):
        name = "chance"

        def edit(self, history, edits):
            self.note(history.random(np.int64(3)))

    sampler = sampler_of(3, {"a": GREEDY.replace(processors={"chance": {}})}, processors=[Chance])
    assert 0 <= sampler.step(ROWS[:1], ["a"]).detail(0).notes["chance"] < 1


@BACKENDS
@pytest.mark.parametrize(
    "logits",
    [
        *(ROWS.numpy().astype(dtype) for dtype in ("float16", "float32", "float64", ">f4")),
        ROWS.flip(1).numpy()[:, ::-1],
        np.frombuffer(ROWS.numpy().tobytes(), np.float32).reshape(2, 3),  # which cannot be written to
    ],
)
@pytest.mark.filterwarnings("error")
def test_numpy_logits_are_taken(backend, logits):
    sampler = sampler_of(3, {"a": GREEDY, "b": GREEDY}, backend=backend)
    assert sampler.step(logits, ["a", "b"]).token_ids.tolist() == [1, 2]
    assert sampler.verify(logits, ["a", "b"], {}).token_ids == [[1], [2]]
    assert torch.equal(sampler.process(logits, ["a", "b"]).logits, ROWS)
    assert sampler.score(logits, [1, 2])[0].logprob == pytest.approx(ROWS.log_softmax(1)[0, 1].item())
