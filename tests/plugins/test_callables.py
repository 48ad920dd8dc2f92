import functools
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from logitsmith import InvalidRequest, Sampler
from logitsmith.batch import from_callable
from logitsmith.testing import check_processor
from tests.plugins.native import Native
from tests.plugins.parts import GREEDY, drawn_from, loaded, softmax, step, tokens, using

ON = object()
WHOLE = torch.zeros(2, 1)


def by_length(output_ids, logits):
    logits[len(output_ids) % len(logits)] += 100
    return logits


def echo(prompt_ids, output_ids, logits):
    return logits.index_fill(0, torch.tensor(prompt_ids[len(output_ids)]), 100)


class Say:
    """Counts its calls, as many old callables do."""

    def __init__(self, tokenizer, phrase: str, boost: float = 100.0):
        self.left, self.boost = tokenizer.encode(phrase), boost

    def __call__(self, output_ids, logits):
        if self.left:
            logits[self.left.pop(0)] += self.boost
        return logits


def test_both_signatures_run_on_their_own_requests_rows():
    sampler = loaded([from_callable(by_length, name="length"), from_callable(echo, name="echo")], b=GREEDY)
    sampler.add("a", using("length"), output_ids=[0])
    sampler.add("c", using("echo"), prompt_ids=[3, 1])
    assert [tokens(sampler, "abc"), tokens(sampler, "cba")] == [[1, 0, 3], [1, 0, 2]]
    assert step(sampler, "ac").errors == {"c": "processor 'echo' failed: IndexError: list index out of range"}


def test_a_function_of_the_tokens_passes_the_kit():
    assert check_processor(from_callable(by_length, name="length"), schedules=2).changed


@pytest.fixture
def saying(tokenizer):
    sampler = Sampler(len(tokenizer), tokenizer=tokenizer, processors=[from_callable(Say, name="say", boost=50)])

    def say(names, **options):
        ids = sampler.step(torch.zeros(len(names), len(tokenizer)), list(names), **options).token_ids
        return tokenizer.batch_decode(ids[:, None])

    return sampler, say


def test_a_class_takes_its_arguments_from_the_request_and_its_count_of_calls_stays_right(saying):
    sampler, say = saying
    for name in "ab":
        sampler.add(name, GREEDY.replace(processors={"say": {"phrase": "one two three"}}))
    assert say("a", commit=False) == say("a") == ["one"]
    assert say("ab") == [" two", "one"]
    sampler.rewind("a", 1)
    assert [say("ab"), say("a")] == [[" two", " two"], [" three"]]


@pytest.mark.parametrize("config", [{}, {"phrase": 1}, {"phrase": "a", "boost": 1}, {"phrase": "a", "tokenizer": "b"}])
def test_a_request_sets_neither_the_tokenizer_nor_what_the_operator_fixed(saying, config):
    with pytest.raises(InvalidRequest, match=r"processors\.say\.(phrase|boost|tokenizer)"):
        saying[0].add("a", GREEDY.replace(processors={"say": config}))


class Counter:
    """Picks the token that is the number of its calls, which it keeps in `box`."""

    def __init__(self, box, bump):
        self.box, self.bump = box, bump

    def __call__(self, output_ids, logits):
        logits[int(self.bump(self.box)) % len(logits)] += 100
        return logits


def bump_item(box, key=0):
    box[key] += 1
    return box[key]


def bump_member(box):
    box.count, box.last = box.count + 1, (1, 2)
    return box.count


def bump_grown(box):
    if not box:
        box |= {key: [0] for key in range(400)}
    return bump_item(box[0])


def bump_while_on(box):
    return bump_member(box) if vars(box).setdefault("mode", ON) is ON else 0


class Cloned(Counter):
    def clone(self):
        return Cloned(Native(), bump_member)


COUNTERS = {
    "tensor": Counter(torch.zeros(1), lambda box: box.add_(1)),
    "array": Counter(np.zeros(1), bump_item),
    "nested": Counter({"a": [[0]]}, lambda box: bump_item(box["a"][0])),
    "long list": Counter([0] * 5000, bump_item),
    "member": Counter(SimpleNamespace(count=0, table=[[0]] * 5000), bump_member),
    "set": Counter(SimpleNamespace(count=0, ids={*range(0, 50_000, 97)}, pair=(1, 2)), bump_member),
    "grown": Counter({}, bump_grown),
    "wide": Counter(
        SimpleNamespace(**{f"count{index}": [0] for index in range(40)}), lambda box: bump_item(box.count0)
    ),
    "table": Counter([[0] for _ in range(300)], lambda box: bump_item(box[7])),
    "large array": Counter(np.zeros(2**20 + 1, np.int8), bump_item),
    "view": Counter((WHOLE, WHOLE[0]), lambda box: (box[1].add_(1), box[0].sum())[1]),
    "sparse": Counter(torch.ones(1).to_sparse(), lambda box: box.values().add_(1) - 1),
    "sentinel": Counter(SimpleNamespace(count=0), bump_while_on),
    "method": Counter([0], bump_item).__call__,
    "partial": functools.partial(Counter.__call__, Counter([0], bump_item)),
    "native": Cloned(Native(), bump_member),
}


@pytest.mark.parametrize("kind", COUNTERS)
def test_a_count_of_calls_is_one_for_each_token_whatever_the_sampler_does(kind):
    sampler, row = loaded([from_callable(COUNTERS[kind], name="count")], 128, a=using("count")), [0.0] * 128
    assert [tokens(sampler, "a", row, commit=False) for _ in range(3)] == [[1]] * 3
    assert tokens(sampler, "a", row) == [1]
    assert sampler.step(torch.zeros(3, 128), ["a"], drafts={"a": [2, 9]}).token_ids.tolist() == [2, 3, 4]
    sampler.commit(["a"], [[2] * 80])
    sampler.restore("b", sampler.snapshot("a"))
    assert tokens(sampler, "ab", row) == [82, 82]
    sampler.rewind("a", 3)
    sampler.rewind("b", 75)
    assert tokens(sampler, "ab", row) == [80, 8]


def test_a_count_of_calls_passes_the_kit():
    assert check_processor(from_callable(COUNTERS["tensor"], name="count"), schedules=1).changed


class WalksATrie:
    """Compares its nodes by identity, and counts how often they are copied."""

    copies = 0

    class Node(dict):
        def __reduce_ex__(self, protocol):
            WalksATrie.copies += 1
            return super().__reduce_ex__(protocol)

    def __init__(self):
        self.root = self.node = [self.Node() for _ in range(300)]
        for node in self.root:
            node["back"] = self.root

    def __call__(self, output_ids, logits):
        self.node = self.root[0] if self.node is self.root else self.node["back"]
        logits[2 if self.node is self.root else 1] += 100
        return logits


def test_a_constant_table_is_not_copied_at_any_step():
    sampler = loaded([from_callable(WalksATrie, name="it")], a=using("it"))
    copies = WalksATrie.copies
    assert [tokens(sampler, "a", commit=commit) for commit in (True, False, True, True)] == [[1], [2], [2], [1]]
    sampler.commit(["a"], [[2, 1]])
    assert tokens(sampler, "a") == [2] and WalksATrie.copies == copies


class KeepsStatistics:
    def __init__(self):
        self.scratch, self.hits, self.seconds = None, 0, 0.0

    def __call__(self, output_ids, logits):
        start, self.scratch = time.perf_counter(), logits.softmax(0)
        self.hits += int(logits.argmax() == 3)
        logits[self.scratch < 0.05 * self.scratch.max()] = -torch.inf
        self.seconds += time.perf_counter() - start


def test_what_a_callable_keeps_of_the_logits_is_no_obstacle_if_it_changes_no_result():
    assert check_processor(from_callable(KeepsStatistics, name="it"), schedules=1).changed


class Triggered:
    """Says token 3 for good, once `is_trigger` has held for the logits or the tokens."""

    def __init__(self, is_trigger, trigger=None):
        self.is_trigger, self.trigger, self.has_fired = is_trigger, trigger, False

    def __call__(self, output_ids, logits):
        self.has_fired = self.has_fired or bool(self.is_trigger(self, output_ids, logits))
        logits[3] += 100 * self.has_fired
        return logits


def peaked(*peaks):
    return torch.eye(64)[list(peaks)]


def test_state_from_logits_survives_discarded_samples_drafts_and_rewinds():
    triggered = from_callable(Triggered(lambda self, ids, logits: logits.argmax() == 50), name="it")
    sampler = loaded([triggered], 64, a=using("it"))
    assert sampler.step(peaked(50), ["a"], commit=False).token_ids.tolist() == [3]
    assert sampler.step(peaked(7, 50, 8), ["a"], drafts={"a": [7, 3]}).token_ids.tolist() == [7, 3, 3]
    sampler.commit(["a"], [[7, 3, 3]])
    assert sampler.step(peaked(9), ["a"]).token_ids.tolist() == [3]
    sampler.rewind("a", 3)
    assert sampler.step(peaked(9), ["a"]).token_ids.tolist() == [9]


@pytest.mark.parametrize(
    ("is_trigger", "is_elsewhere"),
    [
        (lambda self, ids, logits: logits.argmax() == self.trigger, True),
        (lambda self, ids, logits: logits.softmax(0).max() < 0.1, True),
        (lambda self, ids, logits: logits[50] == 1, False),  # only the sampler that saw it fire can know of this one
    ],
)
def test_state_from_logits_fails_its_own_request_after_a_restore(is_trigger, is_elsewhere):
    processors = [from_callable(Triggered(is_trigger, 50), name="it")]
    sampler = loaded(processors, 64, a=using("it"))
    sampler.step(peaked(50), ["a"])
    resumed = loaded(processors, 64) if is_elsewhere else sampler
    resumed.restore("b", sampler.snapshot("a"))
    resumed.add("c", using("it"))
    errors = resumed.step(peaked(1, 1), ["b", "c"]).errors
    assert list(errors) == ["b"] and "cannot be rebuilt after preemption" in errors["b"]


def test_reading_the_logits_is_no_obstacle_when_the_state_comes_from_the_tokens():
    triggered = Triggered(lambda self, ids, logits: logits.max().item() < 1e9 and ids[-1:] == [5])
    sampler = loaded([from_callable(triggered, name="it")], 64, a=using("it"))
    assert [sampler.step(peaked(peak), ["a"]).token_ids.item() for peak in (5, 6)] == [5, 3]
    sampler.add("fired", using("it"), output_ids=[1, 5, 3, 3])
    sampler.add("not", using("it"), output_ids=[1, 2, 3, 3])
    assert sampler.step(peaked(9, 9), ["fired", "not"]).token_ids.tolist() == [3, 9]


def test_a_transformers_processor_is_sent_to_from_transformers_unless_it_works_on_one_row():
    penalty, cooler = transformers.RepetitionPenaltyLogitsProcessor, transformers.TemperatureLogitsWarper
    for target in (penalty, penalty(1.5), transformers.TopPLogitsWarper(0.5)):
        with pytest.raises(TypeError, match=r"register it with logitsmith\.batch\.from_transformers"):
            from_callable(target, name="x")
    for processor in (from_callable(cooler(0.5), name="x"), from_callable(cooler, name="x", temperature=0.5)):
        sampler = loaded([processor], a=using("x", temperature=1))
        assert drawn_from(sampler, "a") == pytest.approx(softmax([6, 4, 2, 0]), abs=1e-6)


def test_a_subclass_of_transformers_base_class_gets_its_chance_and_then_the_pointer():
    class Either(transformers.LogitsProcessor):
        def __call__(self, input_ids, scores):
            return scores + torch.tensor([0, 9, 0, 0]) if not input_ids else scores[:, input_ids]

    for target in (Either, Either()):
        sampler = loaded([from_callable(target, name="it")], a=using("it"))
        assert tokens(sampler, "a") == [1] and "from_transformers" in step(sampler, "a").errors["a"]


@pytest.mark.parametrize("function", [lambda logits: logits, lambda a, b, c, d: d])
def test_another_signature_is_refused_at_once(function):
    with pytest.raises(TypeError, match=r"must take \(output_ids, logits\) or"):
        from_callable(function, name="odd")
