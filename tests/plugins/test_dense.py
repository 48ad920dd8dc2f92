import math

import pytest
import torch

from logitsmith import Sampler, SamplingParams
from logitsmith.batch import BatchProcessor
from tests.plugins.parts import FALLING, GREEDY, dense, drawn_from, loaded, softmax, sparse, step, tokens, using

INF = math.inf
Negate = dense("negate", lambda logits, _: -logits)


def recorder(name, calls, **members):
    def apply(logits, rows):
        calls.append((logits.tolist(), [row.history.prompt_ids[:] for row in rows]))

    return dense(name, apply, **members)


def test_one_call_gets_its_own_requests_rows_and_no_others_leave_the_kernel(monkeypatch):
    calls, exported = [], []
    sampler = loaded([recorder("see", calls)], 2)
    for number in range(4):
        sampler.add(number, using("see") if number % 2 else GREEDY, prompt_ids=[0] * number)
    backend, export = sampler._backend, sampler._backend.export_with_masks
    monkeypatch.setattr(backend, "export_with_masks", lambda *args: exported.append(args[3].tolist()) or export(*args))
    sampler.step(torch.arange(8.0).reshape(4, 2).bfloat16(), [3, 2, 1, 0])
    sampler.step(torch.zeros(2, 2), [0, 2])
    assert calls == [([[0, 1], [4, 5]], [[0, 0, 0], [0]])]
    assert exported == [[0, 2]]


def test_the_callers_logits_and_raw_logprobs_are_untouched():
    sampler = loaded([dense("negate", lambda logits, _: logits.neg_())], a=using("negate", logprobs=0), b=GREEDY)
    logits = torch.tensor([FALLING] * 2)
    result = sampler.step(logits, ["a", "b"])
    assert result.token_ids.tolist() == [3, 0] and logits.tolist() == [FALLING] * 2
    assert result.detail(0).logprob == pytest.approx(math.log(softmax(FALLING)[3]))


def test_it_runs_after_the_sparse_edits_and_in_the_order_registered():
    calls = []
    double, add = dense("double", lambda logits, _: logits * 2), dense("add", lambda logits, _: logits + 1)
    processors = [double, add, recorder("see", calls), sparse("nudge", lambda _, edits: edits.bias({3: 0.5}))]
    sampler = loaded(processors, a=using("see", "add", "nudge", "double", logit_bias={0: 1}), b=using("add", "see"))
    step(sampler, "ab")
    assert calls[0][0] == [[9, 5, 3, 2], [4, 3, 2, 1]]


def test_a_masked_token_never_comes_back():
    flatten = dense("flatten", lambda logits, _: torch.zeros_like(logits))
    sampler = loaded([flatten], a=using("flatten", temperature=1, allowed_token_ids=[1, 3]))
    assert drawn_from(sampler, "a") == [0, 0.5, 0, 0.5]
    assert tokens(loaded([Negate], a=using("negate", bad_words_ids=[[3]])), "a") == [2]


def test_an_invariant_one_runs_after_temperature_and_min_p_and_skips_greedy_rows():
    calls = []
    warm = using("see", temperature=0.5, min_p=0.01, top_k=2)
    sampler = loaded([recorder("see", calls, argmax_invariant=True)], a=using("see"), b=warm)
    step(sampler, "a")
    step(sampler, "ab")
    assert [logits for logits, _ in calls] == [[[6, 4, 2, -INF]]]
    assert drawn_from(sampler, "b") == pytest.approx(softmax([6, 4, -INF, -INF]))


def test_both_stages_serve_one_step():
    sharpen = dense("sharpen", lambda logits, _: logits * 2, argmax_invariant=True)
    choices = {"a": ["negate"], "b": ["sharpen", "negate"], "c": [], "d": ["sharpen"]}
    sampler = loaded([sharpen, Negate], **{key: using(*names, temperature=2) for key, names in choices.items()})
    got = sampler.probabilities(torch.tensor([FALLING] * 4), list("abcd"))
    expected = (torch.tensor([[-0.5], [-1], [0.5], [1]]) * torch.tensor(FALLING)).softmax(-1)
    torch.testing.assert_close(got, expected)


def test_doing_nothing_changes_no_seeded_token():
    params = SamplingParams(seed=4, temperature=0.9, top_p=0.9, frequency_penalty=0.5)
    nothing = [dense("early", lambda *_: None), dense("late", lambda *_: None, argmax_invariant=True)]
    sampler = loaded(nothing, 300, a=params, b=using("early", "late", base=params))
    rows = torch.randn(30, 300, generator=torch.Generator().manual_seed(0)).tolist()
    plain, processed = zip(*(tokens(sampler, "ab", row) for row in rows), strict=True)
    assert plain == processed and len(set(plain)) > 20


def test_min_tokens_yields_to_a_dense_processor_that_leaves_nothing_else():
    only_eos = dense("end", lambda logits, _: logits.index_fill(1, torch.tensor([0, 1, 2]), -INF))
    sampler = loaded([only_eos, Negate], eos=[3], a=using("end", min_tokens=5), b=using("negate", min_tokens=5))
    assert tokens(sampler, "ab") == [3, 2]


def test_a_tensor_that_the_processor_keeps_is_not_written_to():
    kept = torch.tensor([[0.0, 0.0, 5.0, 9.0]])
    sampler = loaded([dense("fixed", lambda *_: kept)], a=using("fixed", allowed_token_ids=[0, 2]))
    assert tokens(sampler, "a") == [2] and kept.tolist() == [[0, 0, 5, 9]]


@pytest.mark.parametrize("backend", ["cpu", "portable"])
@pytest.mark.parametrize(
    ("value", "cause"), [(math.nan, "'spoil' gave a logit of NaN"), (-INF, "after processor 'spoil'")]
)
@pytest.mark.parametrize("order", [["spoil"], ["negate", "spoil"], ["spoil", "negate"], ["spoil", "late"]], ids=str)
def test_a_fault_is_laid_at_the_processor_that_made_it(backend, value, cause, order):
    spoil, late = (
        dense("spoil", lambda logits, _: logits.fill_(value)),
        dense("late", lambda *_: None, after_truncation=True),
    )
    classes = {each.name: each for each in (spoil, late, Negate)}
    sampler = Sampler(4, backend=backend, processors=[classes[name] for name in dict.fromkeys([*order, "negate"])])
    sampler.add("a", using(*order))
    sampler.add("b", using("negate"))
    drawn = step(sampler, "ab")
    assert drawn.token_ids.tolist() == [-1, 3] and cause in drawn.errors["a"]


def batch_processor(apply):
    members = {"__init__": lambda *_: None, "is_argmax_invariant": lambda _: False, "update_state": lambda *_: None}
    return type("Whole", (BatchProcessor,), {"apply": staticmethod(apply), **members})


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_a_batch_processor_is_not_shown_a_step_with_no_row_left(backend):
    only_eos, seen = dense("end", lambda logits, _: logits.index_fill(1, torch.tensor([0, 1, 2]), -INF)), []
    looking = batch_processor(lambda logits: seen.append(logits.tolist()))
    sampler = Sampler(4, eos_token_ids=[3], backend=backend, processors=[only_eos, looking])
    sampler.add("a", using("end", min_tokens=5))
    assert tokens(sampler, "a") == [3] and seen == [[[-INF, -INF, -INF, 0]]]


@pytest.mark.parametrize("backend", ["cpu", "portable"])
@pytest.mark.parametrize("value", [math.nan, -INF])
def test_a_row_keeps_its_first_fault_when_a_batch_processor_raises(backend, value):
    spoil = dense("spoil", lambda logits, _: logits.fill_(value))
    sampler = Sampler(4, backend=backend, processors=[spoil, batch_processor(lambda _: 1 / 0)])
    sampler.add("a", using("spoil"))
    sampler.add("b", GREEDY)
    errors = step(sampler, "ab").errors
    assert "'spoil'" in errors["a"] and "ZeroDivisionError" in errors["b"]
