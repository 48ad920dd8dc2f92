"""Where a request's tokens end: at a rejection, a stop, a failure or an interrupt. And calls that are refused."""

import numpy as np
import pytest
import torch

from logitsmith import DenseProcessor, Processor, Sampler, SamplingParams
from logitsmith.batch import AdapterLogitsProcessor
from logitsmith.kernels.cpu.backend import CpuBackend
from logitsmith.telemetry import JsonLinesSink, Telemetry, read_jsonl
from tests.verify.parts import output_of, records_of

SIZE, EOS = 10, 0
GREEDY = SamplingParams(temperature=0)


def favouring(*tokens):
    """Greedy rows give these tokens, or 9 where the token is masked."""
    logits = torch.zeros(len(tokens), SIZE)
    logits[:, 9] = 1
    logits[range(len(tokens)), tokens] = 50
    return logits


def loaded(*processors, backend=None, telemetry=None, **requests):
    sampler = Sampler(SIZE, eos_token_ids=EOS, processors=processors, backend=backend, telemetry=telemetry)
    for request_id, params in requests.items():
        sampler.add(request_id, params)
    return sampler


def spy(calls, hook=None, error=None):
    """Lists each call with its output position. `hook` raises `error` once, at position 2."""
    errors = [error]

    def call(name, position):
        calls.append((name, position))
        if (name, position) == (hook, 2) and errors:
            raise errors.pop()

    class Spy(DenseProcessor):
        name = "spy"

        def __init__(self):
            self.length = 0

        def edit(self, history, edits):
            assert self.length == len(history.output_ids)
            call("edit", self.length)

        @classmethod
        def apply(cls, logits, rows):
            for row in rows:
                call("apply", len(row.history.output_ids))

        def observe_token(self, history, token):
            call("observe_token", len(history.output_ids))
            token.keep(token.token_id)

        def accept(self, token_id):
            call("accept", self.length)
            self.length += 1

        def rollback(self, count):
            call("rollback", self.length)

    return Spy


HOOKS = ["edit", "apply", "observe_token", "accept"]
SPIED = GREEDY.replace(processors={"spy": {}})


@pytest.mark.parametrize("drafts", [None, {}, {"a": []}, {"b": ()}])
def test_a_request_with_no_drafts_gets_one_token(drafts):
    done = loaded(a=GREEDY.replace(logprobs=0), b=GREEDY).verify(favouring(3, 4), ["a", "b"], drafts)
    assert (done.token_ids, done.errors, done.stopped) == ([[3], [4]], {}, {})
    assert [[each.rank for each in own] for own in done.details] == [[1], [None]]


def test_no_requests():
    done = loaded().verify(torch.zeros(0, SIZE), [], {}, torch.zeros(0, SIZE))
    assert (done.token_ids, done.details) == ([], [])


@pytest.mark.parametrize("form", [list, tuple, np.array, torch.tensor, lambda ids: list(np.array(ids))])
def test_rows_go_by_the_ids_and_not_by_the_drafts(form):
    sampler = loaded(a=GREEDY, b=GREEDY, c=GREEDY)
    done = sampler.verify(favouring(1, 2, 3, 4, 5, 6, 7), ["c", "a", "b"], {"b": form([5, 8]), "c": form([1, 2])})
    assert done.token_ids == [[1, 2, 3], [4], [5, 6]] == [output_of(sampler, each) for each in "cab"]


def test_rows_after_a_rejection_reach_no_processor_and_no_kernel(monkeypatch):
    calls, read, launch = [], set(), CpuBackend.sample

    def sample(backend, logits, state, rows):
        assert logits.data_ptr() == given.data_ptr()
        read.update(np.flatnonzero(rows.slots >= 0).tolist())
        return launch(backend, logits, state, rows)

    monkeypatch.setattr(CpuBackend, "sample", sample)
    given = favouring(1, 2, 3, 4, 5, 6, 7)
    given[[2, 3, 5, 6]] = torch.nan
    done = loaded(spy(calls), a=SPIED, b=GREEDY).verify(given, ["a", "b"], {"a": [1, 8, 3], "b": [8, 6]})
    assert (done.token_ids, done.errors, read) == ([[1, 2], [5]], {}, {0, 1, 4})
    assert calls == [(hook, position) for position in range(2) for hook in HOOKS]


@pytest.mark.parametrize("with_probs", [False, True])
@pytest.mark.parametrize(
    ("fields", "drawn", "expected"),
    [
        ({}, [1, EOS, 2, 3], [1, EOS]),
        ({"ignore_eos": True}, [1, EOS, 2, 3], [1, EOS, 2, 3]),
        ({"stop_token_ids": [2], "ignore_eos": True}, [1, EOS, 2, 3], [1, EOS, 2]),
        ({"min_tokens": 2}, [1, EOS, 2, 3], [1, 9]),
        ({"min_tokens": 2}, [1, 2, EOS, 3], [1, 2, EOS]),
        ({"min_tokens": 3, "allowed_token_ids": [EOS]}, [EOS, EOS, EOS], [EOS]),  # min_tokens gives way
        ({"allowed_token_ids": [1, 3, 9]}, [1, 2, 3], [1, 9]),
        ({"bad_words_ids": [[1, 2]]}, [1, 2, 3], [1, 9]),
    ],
)
def test_stop_tokens_and_masks(fields, drawn, expected, with_probs):
    sampler = loaded(a=SamplingParams(top_k=1, **fields))
    probs = torch.eye(SIZE)[drawn[:-1]] if with_probs else None
    done = sampler.verify(favouring(*drawn), ["a"], {"a": drawn[:-1]}, probs)
    assert (done.token_ids, done.errors, done.stopped) == ([expected], {}, {})


@pytest.mark.parametrize(("min_tokens", "expected"), [(0, [1, 5]), (3, [1, 5, 2, 5])])
def test_a_processors_stop(min_tokens, expected):
    class AtFive(Processor):
        name = "at_five"

        def observe_token(self, history, token):
            if token.token_id == 5:
                token.stop("five")

    sampler = loaded(AtFive, a=GREEDY.replace(processors={"at_five": {}}, min_tokens=min_tokens), b=GREEDY)
    done = sampler.verify(favouring(1, 5, 2, 5, 3, 5, 6), ["a", "b"], {"a": [1, 5, 2, 5], "b": [5]})
    assert (done.token_ids, done.stopped, sampler.stop_reason("a")) == ([expected, [5, 6]], {"a": "five"}, "five")


@pytest.mark.parametrize("backend", ["cpu", "portable"])
@pytest.mark.parametrize("with_probs", [False, True])
@pytest.mark.parametrize("hook", [*HOOKS, "logits"])
def test_a_failure_keeps_the_tokens_before_it_and_spares_neighbours(tmp_path, hook, with_probs, backend):
    logits, drafts = favouring(1, 2, 3, 4, 5, 6, 7, 8), {"a": [1, 2, 3], "b": [5, 6, 7]}
    logits[2, 0] = torch.nan if hook == "logits" else 0
    probs = torch.eye(SIZE)[[1, 2, 3, 5, 6, 7]] if with_probs else None
    params = SPIED.replace(temperature=1, top_k=1, extra_args={"req_id": "a"})
    with Telemetry(JsonLinesSink(tmp_path / "log"), deadline=30) as telemetry:
        sampler = loaded(spy([], hook, KeyError("no")), backend=backend, telemetry=telemetry, a=params, b=GREEDY)
        done = sampler.verify(logits, ["a", "b"], drafts, probs)
        assert done.token_ids == [[1, 2], [5, 6, 7, 8]] and list(map(len, done.details)) == [2, 4]
        assert list(done.errors) == ["a"] and ("NaN" if hook == "logits" else "'spy'") in done.errors["a"]
        assert records_of(sampler, "a") == {"spy": [1, 2]}

        for later in (sampler.verify(logits, ["a", "b"], drafts, probs), sampler.verify(logits[:2], ["a", "b"], {})):
            assert (later.token_ids[0], later.details[0], later.errors) == ([], [], done.errors) and later.token_ids[1]
        assert sampler.finish("a") == 0
    assert read_jsonl(tmp_path / "log")[0].token_ids.tolist() == [1, 2]


@pytest.mark.parametrize("backend", ["cpu", "portable"])
@pytest.mark.parametrize("hook", HOOKS)
def test_an_interrupt_undoes_every_depth(tmp_path, hook, backend):
    logits, drafts = favouring(5, 6, 7, 8, 1, 2, 3, 4), {"a": [1, 2, 3], "b": [5, 6, 7]}
    # A token that was still counted would be penalised out of the second attempt.
    penalised = GREEDY.replace(repetition_penalty=100, extra_args={"req_id": "b"})
    with Telemetry(JsonLinesSink(tmp_path / "log"), deadline=30) as telemetry:
        sampler = loaded(spy([], hook, KeyboardInterrupt()), backend=backend, telemetry=telemetry, a=SPIED, b=penalised)
        with pytest.raises(KeyboardInterrupt):
            sampler.verify(logits, ["b", "a"], drafts)
        assert output_of(sampler, "a") == output_of(sampler, "b") == sampler.snapshot("a").uncommitted_ids == []
        assert sampler.flush() and not [each for each in _traces(tmp_path / "log") if len(each.token_ids)]
        assert sampler.verify(logits, ["b", "a"], drafts).token_ids == [[5, 6, 7, 8], [1, 2, 3, 4]]
        assert records_of(sampler, "a") == {"spy": [1, 2, 3, 4]} and sampler.finish("b") == 0
    assert read_jsonl(tmp_path / "log")[0].token_ids.tolist() == [5, 6, 7, 8]


def _traces(path):
    return read_jsonl(path) if path.exists() else []


PROBS = torch.full((2, SIZE), 1 / SIZE)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"request_ids": ["a", "c"]}, ValueError, "'c' is not in the sampler"),
        ({"request_ids": ["a", "a"]}, ValueError, "'a' is named twice"),
        ({"request_ids": ["b"]}, ValueError, "'a' has drafts but is not in the step"),
        ({"drafts": [[1, 2], []]}, TypeError, "drafts must map request ids to lists"),
        ({"drafts": {"a": [1, SIZE]}}, ValueError, "drafts: must be token ids from 0 to 9"),
        ({"drafts": {"a": [1, -1]}}, ValueError, "drafts: must be token ids"),
        ({"drafts": {"a": [1, 2.5]}}, ValueError, "drafts: must be token ids"),
        ({"drafts": {"a": [[1], [2]]}}, ValueError, "drafts: must be token ids"),
        ({"drafts": {"a": None}}, ValueError, "drafts: must be token ids"),
        ({"drafts": {"a": "12"}}, ValueError, "drafts: must be token ids"),
        ({"drafts": {"a": [1]}}, ValueError, r"logits must have the shape \(3, 10\)"),
        ({"drafts": {}}, ValueError, r"logits must have the shape \(2, 10\)"),
        ({"logits": torch.zeros(4, SIZE).double()}, TypeError, "logits must be a dense float32"),
        ({"draft_probs": PROBS.tolist()}, TypeError, "draft_probs must be a dense"),
        ({"draft_probs": PROBS.long()}, TypeError, "draft_probs must be a dense"),
        ({"draft_probs": PROBS[:1]}, ValueError, r"draft_probs must have the shape \(2, 10\)"),
        ({"draft_probs": PROBS.to("meta")}, ValueError, "draft_probs is on meta"),
        ({"draft_probs": PROBS.log()}, ValueError, "not logits or logprobs"),
        ({"draft_probs": PROBS + 3}, ValueError, "not logits or logprobs"),
    ],
)
def test_bad_arguments_change_nothing(changes, error, message):
    sampler = loaded(a=GREEDY, b=GREEDY)
    good = {"logits": favouring(1, 2, 3, 4), "request_ids": ["a", "b"], "drafts": {"a": [1, 2]}}
    with pytest.raises(error, match=message):
        sampler.verify(**good | changes)
    assert output_of(sampler, "a") == output_of(sampler, "b") == []
    assert sampler.verify(**good).token_ids == [[1, 2, 3], [4]]


def test_a_batch_processor_allows_only_calls_with_no_drafts():
    class Idle(AdapterLogitsProcessor):
        def is_argmax_invariant(self):
            return False

        def new_req_logits_processor(self, params):
            return None

    sampler = loaded(Idle, a=GREEDY)
    with pytest.raises(ValueError, match="BatchProcessor"):
        sampler.verify(favouring(1, 2), ["a"], {"a": [1]})
    assert sampler.verify(favouring(1), ["a"], {"a": []}).token_ids == [[1]]
