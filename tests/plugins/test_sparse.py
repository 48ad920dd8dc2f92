import math

import numpy as np
import pydantic
import pytest
import torch

from logitsmith import InvalidRequest, Processor, Sampler, SamplingParams
from tests.leaks import live_slots
from tests.plugins.parts import FALLING, GREEDY, drawn_from, loaded, softmax, sparse, step, tokens, using

INF = math.inf
WARM = SamplingParams(seed=1)


class BanAfter(Processor):
    name = "ban_after"

    class Config(pydantic.BaseModel):
        trigger: int
        banned: int = 0

    def edit(self, history, edits):
        if history.output_ids and history.output_ids[-1] == self.config.trigger:
            edits.ban([self.config.banned])


class Once(Processor):
    """Forces token 3 until the output holds it. It has no `rollback`."""

    name = "once"

    def __init__(self):
        self.fired = False

    def accept(self, token_id):
        self.fired |= token_id == 3

    def edit(self, history, edits):
        if not self.fired:
            edits.force(3)


def edited(edit, row=FALLING, **fields):
    """The distribution after one processor, on a row between two others that it also edits."""
    processors = [sparse("mine", lambda _, edits: edit(edits)), sparse("other", lambda _, edits: edits.ban(0))]
    others = using("other", base=WARM)
    sampler = loaded(processors, len(row), a=others, b=using("mine", base=WARM, **fields), c=others)
    before, own, after = sampler.probabilities(torch.tensor([row] * 3), list("abc")).tolist()
    assert before == after == pytest.approx(softmax([-INF, *row[1:]]), abs=1e-6)
    return own


@pytest.mark.parametrize(
    "ids",
    [
        [0, 2],
        (2, 0, 2),
        {0, 2},
        range(0, 4, 2),
        [np.int64(0), torch.tensor(2)],
        np.array([0, 2], np.uint8),
        np.arange(4)[::2],
        torch.tensor([0, 2]),
        [True, False, True, False],
        torch.tensor([True, False, True, False]),
        [0, 2] * 200,
    ],
    ids=lambda ids: type(ids).__name__,
)
def test_token_ids_come_in_any_ordinary_form(ids):
    assert edited(lambda edits: edits.ban(ids)) == pytest.approx(softmax([-INF, 2, -INF, 0]))
    assert edited(lambda edits: edits.allow(ids)) == pytest.approx(softmax([3, -INF, 1, -INF]))


@pytest.mark.parametrize(
    ("edit", "logits"),
    [
        (lambda edits: edits.bias({1: 0.5, 3: 2.0}), [3, 2.5, 1, 2]),
        (lambda edits: edits.bias({np.int32(1): np.float32(0.5), 3: 2}), [3, 2.5, 1, 2]),
        (lambda edits: edits.bias([1, 1, 3], 1), [3, 4, 1, 1]),
        (lambda edits: edits.bias(torch.tensor([3, 1]), torch.tensor([2, 0.5]).bfloat16()), [3, 2.5, 1, 2]),
        (lambda edits: edits.bias([3] * 300, 0.01), [3, 2, 1, 3]),
        (lambda edits: edits.bias({0: -INF}), [-INF, 2, 1, 0]),
        (lambda edits: edits.bias({2: 1e300}), [-INF, -INF, 0, -INF]),
        (lambda edits: (edits.bias({2: -1e300}), edits.allow([2])), [-INF, -INF, 0, -INF]),
        (lambda edits: (edits.bias({}), edits.ban([]), edits.bias([], 1.0)), FALLING),
        (lambda edits: (edits.ban(0), edits.bias({0: 1e9})), [-INF, 2, 1, 0]),
        (lambda edits: (edits.allow([0, 1, 2]), edits.allow_mask(np.array([0b1110], np.int32))), [-INF, 2, 1, -INF]),
        (lambda edits: (edits.force(2), edits.prefer(1)), [-INF, -INF, 0, -INF]),
        (lambda edits: (edits.prefer(1), edits.ban(1)), [3, -INF, 1, 0]),
    ],
)
def test_what_each_edit_does(edit, logits):
    assert edited(edit) == pytest.approx(softmax(logits), abs=1e-5)


def test_a_processors_bias_is_not_clamped_and_comes_after_the_penalties():
    assert edited(lambda edits: edits.bias({0: 200.0}), [0.0, 150.0, 150.0]) == pytest.approx([1, 0, 0])
    sampler = loaded([sparse("mine", lambda _, edits: edits.bias({0: 1.0}))])
    sampler.add("a", using("mine", base=WARM, repetition_penalty=2), prompt_ids=[0])
    assert drawn_from(sampler, "a") == pytest.approx(softmax([2.5, 2, 1, 0]))


def test_the_edits_of_several_processors_combine():
    first = sparse("first", lambda _, edits: (edits.bias({1: 1.0}), edits.allow([0, 1, 2])))
    second = sparse("second", lambda _, edits: (edits.bias({1: 0.5}), edits.ban([0])))
    sampler = loaded([first, second], a=using("first", "second", base=WARM))
    assert drawn_from(sampler, "a") == pytest.approx(softmax([-INF, 3.5, 1, -INF]))


def test_min_tokens_yields_to_a_processor_that_leaves_nothing_else():
    sampler = loaded([sparse("end", lambda _, edits: edits.force(3))], eos=[3], a=using("end", min_tokens=5))
    assert tokens(sampler, "a") == [3]


def test_a_step_with_sparse_edits_is_one_pass_of_the_kernel(monkeypatch):
    sampler = loaded([Once, sparse("ban", lambda _, edits: edits.ban(0))], a=using("once"), b=using("ban"), c=GREEDY)
    monkeypatch.setattr(type(sampler._backend), "export_with_masks", None)
    assert tokens(sampler, "abc") == [3, 1, 0]


def test_state_follows_its_request_through_moves_and_reuse():
    sampler = loaded([BanAfter], a=GREEDY.replace(processors={"ban_after": {"trigger": 0}}), b=GREEDY)
    assert [tokens(sampler, order) for order in ("ab", "ba", "b", "a")] == [[0, 0], [0, 1], [0], [0]]
    sampler.remove("a")
    sampler.add("c", GREEDY, output_ids=[0])
    assert tokens(sampler, "cb") == [0, 0]


def test_one_config_sent_twice_gives_two_states():
    params = using("once")
    sampler = loaded([Once], a=params, b=params)
    assert [tokens(sampler, "a"), tokens(sampler, "ab"), tokens(sampler, "ab")] == [[3], [0, 3], [0, 0]]


def test_state_is_that_of_the_committed_tokens():
    sampler = loaded([Once], a=using("once"))
    assert tokens(sampler, "a", commit=False) == [3]
    assert sampler.step(torch.tensor([FALLING] * 2), ["a"], drafts={"a": [3]}).token_ids.tolist() == [3, 0]
    assert [tokens(sampler, "a"), tokens(sampler, "a")] == [[3], [0]]
    sampler.rewind("a", 2)
    sampler.add("b", using("once"), output_ids=[3])
    assert tokens(sampler, "ab") == [3, 0]


def test_only_a_requests_own_draft_rows_are_edited():
    sampler = loaded([sparse("ban", lambda _, edits: edits.ban(0))], a=GREEDY, b=using("ban"))
    result = sampler.step(torch.tensor([FALLING] * 5), ["a", "b"], drafts={"a": [1, 1], "b": [1]})
    assert result.token_ids.tolist() == [0, 0, 0, 1, 1]


def test_a_processor_sees_the_tokens_and_the_vocabulary(tokenizer):
    class Echo(Processor):
        name = "echo"

        def edit(self, history, edits):
            self.note([self.vocabulary.decode(history.prompt_ids + history.output_ids), self.vocabulary.eos_token_ids])

    sampler = Sampler(len(tokenizer), eos_token_ids=[2], tokenizer=tokenizer, processors=[Echo])
    sampler.add("a", using("echo"), prompt_ids=tokenizer.encode("Hello"), output_ids=tokenizer.encode(" there"))
    assert sampler.step(torch.zeros(1, len(tokenizer)), ["a"]).detail(0).notes == {"echo": ["Hello there", [2]]}


def test_random_numbers_depend_on_the_seed_the_position_and_the_processor_alone():
    class Dice(Processor):
        name = "dice"

        def edit(self, history, edits):
            self.note([history.random(0), history.random()])

    def rolls(*names, seed=1):
        sampler = loaded([sparse("other", lambda history, _: history.random()), Dice], a=using(*names, seed=seed))
        return [step(sampler, "a").detail(0).notes["dice"] for _ in range(2)]

    (lasting, first), (still, second) = rolls("dice")
    assert lasting == still and len({lasting, first, second}) == 3
    assert rolls("dice") == rolls("dice", "other") != rolls("dice", seed=2)


@pytest.mark.parametrize(
    "fields",
    [
        {"processors": {"ban_after": {"trigger": 0}}},
        {"extra_args": {"ban_after": {"trigger": 0}, "not_ours": 1}},
        {"extra_args": {"ban_after": '{"trigger": 0}'}},
        {"extra_args": {"logitsmith": '{"processors": {"ban_after": {"trigger": 0}}}'}},
    ],
)
def test_every_route_turns_a_processor_on(fields):
    sampler = loaded([BanAfter], a=GREEDY.replace(**fields))
    assert [tokens(sampler, "a"), tokens(sampler, "a")] == [[0], [1]]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"processors": {"nope": {}}}, r"must name a registered processor \(ban_after, golden_token_injector\)"),
        ({"processors": {"os:system": {}}}, "must name a registered processor"),
        ({"processors": {"ban_after": {}}}, r"processors\.ban_after\.trigger"),
        ({"processors": {"ban_after": {"trigger": "x"}}}, r"processors\.ban_after\.trigger"),
        ({"processors": {"ban_after": {"trigger": 1, "typo": 2}}}, r"processors\.ban_after\.typo"),
        ({"extra_args": {"ban_after": "{"}}, r"extra_args\.ban_after"),
        ({"extra_args": {"ban_after": [1]}}, "must be an object"),
        ({"extra_args": {"ban_after": {"trigger": 1}}, "processors": {"ban_after": {"trigger": 1}}}, "names too"),
    ],
)
def test_a_bad_choice_is_refused_at_admission(fields, words):
    sampler = loaded([BanAfter])
    with pytest.raises(InvalidRequest, match=words):
        sampler.add("a", SamplingParams(**fields))
    assert len(sampler) == live_slots(sampler) == 0
