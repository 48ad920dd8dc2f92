"""A processor's fault ends its own request, and is named."""

import math

import numpy as np
import pytest
import torch

from logitsmith import InvalidRequest, Processor
from tests.leaks import live_slots
from tests.plugins.parts import FALLING, GREEDY, dense, loaded, sparse, step, tokens, using

Ban = sparse("ban", lambda _, edits: edits.ban([0]))


def fail(message="broken"):
    raise KeyError(message)


def cause_of_failure(processor, **fields):
    """Run it between sound requests, and check that it harms neither them nor the next user of its slot."""
    sampler = loaded([Ban, processor], a=using("ban"), x=using("bad", **fields), b=using("ban"), c=GREEDY)
    first, second = step(sampler, "axbc"), step(sampler, "axbc")
    assert first.token_ids.tolist() == second.token_ids.tolist() == [1, -1, 1, 0]
    assert first.errors == second.errors and list(first.errors) == ["x"]
    sampler.remove("x")
    sampler.add("x", GREEDY)
    assert tokens(sampler, "xa") == [0, 1]
    assert "bad" in first.errors["x"]
    return first.errors["x"]


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda edits: fail(), "KeyError: 'broken'"),
        (lambda edits: (edits.bias({3: 50.0}), edits.allow([3]), edits.force(3), edits.prefer(3), fail()), "broken"),
        (lambda edits: edits.ban([4]), "token id 4 is outside the vocabulary [0, 4)"),
        (lambda edits: edits.ban([-1]), "token id -1 is outside"),
        (lambda edits: edits.ban(np.array([1, 2**32 + 1])), "is outside"),
        (lambda edits: edits.ban([1] * 300 + [4]), "token id 4 is outside"),
        (lambda edits: edits.ban([1.5]), "TypeError"),
        (lambda edits: edits.ban(True), "token id True"),
        (lambda edits: edits.ban(torch.tensor([1.0])), "must be integers"),
        (lambda edits: edits.allow([9]), "token id 9 is outside"),
        (lambda edits: edits.force(4), "token id 4 is outside"),
        (lambda edits: edits.bias({4: 1.0}), "token id 4 is outside"),
        (lambda edits: edits.bias({1: math.nan}), "NaN"),
        (lambda edits: edits.bias([1], math.inf), "plus infinity"),
        (lambda edits: edits.bias([1, 2], torch.tensor([0, math.nan])), "NaN"),
        (lambda edits: edits.bias([1, 2], [1.0]), "2 token ids but 1 biases"),
        (lambda edits: edits.bias([1]), "bias takes {id: value}"),
        (lambda edits: edits.allow_mask(np.ones(2, np.int32)), "must be 1 int32 words"),
        (lambda edits: edits.allow([]), "no token is left"),
        (lambda edits: edits.ban(range(4)), "no token is left"),
        (lambda edits: (edits.force(1), edits.force(2)), "forces token 1, but 'bad' forces token 2"),
    ],
)
def test_a_sparse_fault(edit, words):
    assert words in cause_of_failure(sparse("bad", lambda _, edits: edit(edits)))


def test_an_edit_that_is_refused_and_caught_leaves_nothing_behind():
    def edit(_, edits):
        for biases in ({3: 9.0, 4: 1.0}, {3: 9.0, 2: math.nan}):
            with pytest.raises(ValueError):
                edits.bias(biases)

    assert tokens(loaded([Ban, sparse("tries", edit)], a=using("tries"), b=using("ban")), "ab") == [0, 1]


def test_a_conflict_names_both_sides_and_no_neighbour():
    force = sparse("bad", lambda _, edits: edits.force(0))
    assert "which allowed_token_ids masks" in cause_of_failure(force, allowed_token_ids=[1])
    assert "'ban'" in step(loaded([Ban, force], a=using("ban", "bad")), "a").errors["a"]
    assert cause_of_failure(sparse("bad", lambda _, edits: edits.ban(range(4)))).endswith("the masks of bad")


@pytest.mark.parametrize(
    ("apply", "words"),
    [
        (lambda logits: (logits.fill_(9), fail()), "KeyError"),
        (lambda logits: logits.index_fill_(1, torch.tensor([2]), math.nan), "NaN or plus infinity"),
        (lambda logits: logits + math.inf, "NaN or plus infinity"),
        (lambda logits: logits - math.inf, "no token is left after processor 'bad'"),
        (lambda logits: logits[0], "must return logits of shape (1, 4), got (4,)"),
        (lambda logits: logits.tolist(), "got list"),
    ],
)
@pytest.mark.parametrize("invariant", [False, True])
def test_a_dense_fault(apply, words, invariant):
    processor = dense("bad", lambda logits, _: apply(logits), argmax_invariant=invariant)
    assert words in cause_of_failure(processor, temperature=1)


def test_a_dense_exception_spares_the_other_users_of_that_processor():
    def apply(logits, rows):
        logits.neg_()
        if any(row.history.prompt_ids for row in rows):
            fail()

    sampler = loaded([dense("shift", lambda logits, _: logits + 1), dense("bad", apply)], a=using("shift", "bad"))
    sampler.add("x", using("bad"), prompt_ids=[1])
    sampler.add("b", using("bad"))
    assert tokens(sampler, "axb") == [3, -1, 3]


def test_an_exception_in_accept_voids_the_token():
    assert "broken" in cause_of_failure(sparse("bad", lambda *_: None, accept=lambda *_: fail()))


def test_a_note_that_is_not_json_is_a_fault():
    class Noting(Processor):
        name = "bad"

        def edit(self, history, edits):
            self.note(math.nan)

    assert "JSON" in cause_of_failure(Noting)


def test_an_exception_in_rollback_ends_that_request():
    processor = sparse("bad", lambda *_: None, accept=lambda *_: None, rollback=lambda *_: fail())
    sampler = loaded([processor], x=using("bad"), a=GREEDY)
    step(sampler, "xa")
    sampler.rewind("x", 1)
    assert step(sampler, "xa").errors == {"x": "processor 'bad' failed: KeyError: 'broken'"}


def test_a_draft_that_a_processor_refuses_fails_only_the_rows_after_it():
    processor = sparse("picky", lambda *_: None, accept=lambda _, token: token == 2 and fail())
    sampler = loaded([processor], a=using("picky"))
    assert sampler.step(torch.tensor([FALLING] * 3), ["a"], drafts={"a": [1, 2]}).token_ids.tolist() == [0, 0, -1]
    assert tokens(sampler, "a") == [0]


def test_an_exception_in_init_is_a_refusal():
    sampler = loaded([sparse("bad", lambda *_: None, __init__=lambda _: fail())])
    with pytest.raises(InvalidRequest, match=r"processors\.bad: KeyError"):
        sampler.add("x", using("bad"))
    assert len(sampler) == live_slots(sampler) == 0


def test_the_text_of_an_exception_is_one_short_printable_line():
    def edit(*_):
        raise ValueError("one\ntwo\x1b[2J" + "x" * 100_000)

    cause = cause_of_failure(sparse("bad", edit))
    assert cause.isprintable() and len(cause) < 1100 and r"one two\x1b[2J" in cause
