import pytest
import torch

from logitsmith import InvalidRequest, Sampler
from logitsmith.batch import from_callable
from logitsmith.testing import ConformanceError, check_processor
from tests.plugins.parts import GREEDY, loaded, step, tokens, using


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


def test_the_kit_shows_that_a_count_of_calls_is_lost_at_preemption():
    class Counter:
        calls = 0

        def __call__(self, output_ids, logits):
            self.calls += 1
            return by_length(range(self.calls), logits)

    with pytest.raises(ConformanceError, match="resumes with the output"):
        check_processor(from_callable(Counter(), name="counter"))


@pytest.mark.parametrize("function", [lambda logits: logits, lambda a, b, c, d: d])
def test_another_signature_is_refused_at_once(function):
    with pytest.raises(TypeError, match=r"must take \(output_ids, logits\) or"):
        from_callable(function, name="odd")
