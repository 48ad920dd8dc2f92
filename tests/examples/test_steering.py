import runpy
from pathlib import Path

import pytest
import torch

from examples.closing_phrase import ClosingPhrase
from examples.fallback_phrase import FallbackPhrase
from examples.length_control import LengthControl
from examples.prompt_boost import PromptBoost
from logitsmith import InvalidRequest, Sampler, SamplingParams
from logitsmith.testing import check_processor
from tests.processors.repeats import edited_zeros, tokenizer_of

WORDS = ["a", "b", "so", "long", "</s>", "<end>"]
A, B, SO, LONG, EOS, OTHER_EOS = range(len(WORDS))
PHRASE = {"phrase": "so long so"}


@pytest.fixture(scope="module")
def words():
    from tokenizers.pre_tokenizers import WhitespaceSplit

    tokenizer = tokenizer_of(WORDS)
    tokenizer.pre_tokenizer = WhitespaceSplit()
    return tokenizer


@pytest.fixture
def start(words):
    def start(processor, config, *, prompt=(), output=(), eos=(EOS, OTHER_EOS), **fields):
        sampler = Sampler(len(WORDS), eos_token_ids=eos, tokenizer=words, processors=[processor])
        params = SamplingParams(processors={processor.name: config}, **fields)
        sampler.add("a", params, prompt_ids=prompt, output_ids=output)
        return sampler

    return start


def greedy(sampler, rows):
    return [sampler.step(torch.tensor([row], dtype=torch.float32), ["a"]).token_ids.item() for row in rows]


def sure_of(token):
    return [9 * (other == token) for other in range(len(WORDS))]


@pytest.mark.parametrize(("length", "bias"), [(0, 0), (2, 0), (3, 1.5), (6, 6)])
def test_the_bias_on_every_eos_grows(start, length, bias):
    sampler = start(LengthControl, {"start": 2, "slope": 1.5}, output=[A] * length)
    assert edited_zeros(sampler, ["a"])[0].tolist() == [0, 0, 0, 0, bias, bias]


@pytest.mark.parametrize(
    ("context", "output", "boosted"), [(1, [], []), (1, [A], [B, SO]), (2, [A], []), (2, [B, A], [SO]), (1, [SO], [A])]
)
def test_continuations_from_the_prompt_are_boosted_once(start, context, output, boosted):
    sampler = start(PromptBoost, {"context": context}, prompt=[A, B, A, SO, A, B, LONG, A, EOS], output=output)
    assert edited_zeros(sampler, ["a"])[0].tolist() == [3 * (token in boosted) for token in range(len(WORDS))]


def test_the_closing_phrase_takes_the_probability_of_every_eos(start):
    probabilities = start(ClosingPhrase, PHRASE).probabilities(torch.zeros(1, len(WORDS)), ["a"])
    assert probabilities[0].tolist() == pytest.approx([1 / 6, 1 / 6, 3 / 6, 1 / 6, 0, 0])


def test_the_closing_phrase_comes_whole_and_then_eos(start):
    rows = [sure_of(token) for token in (B, SO, OTHER_EOS, B, EOS, B)]
    assert greedy(start(ClosingPhrase, PHRASE, temperature=0), rows) == [
        B,
        SO,
        SO,
        LONG,
        SO,
        EOS,
    ]  # one `so` is its own


def test_the_closing_phrase_waits_for_min_tokens(start):
    assert greedy(start(ClosingPhrase, PHRASE, temperature=0, min_tokens=2), [sure_of(EOS)] * 3) == [A, A, SO]


def test_the_fallback_phrase_comes_once_at_the_first_doubt(start):
    doubt = [0] * len(WORDS)
    rows = [sure_of(B), sure_of(SO), doubt, sure_of(B), sure_of(B), doubt, sure_of(SO)]
    assert greedy(start(FallbackPhrase, PHRASE, temperature=0), rows) == [B, SO, SO, LONG, SO, A, SO]


@pytest.mark.parametrize(("processor", "config"), [(LengthControl, {"start": 2}), (ClosingPhrase, PHRASE)])
def test_a_model_without_eos_is_refused(start, processor, config):
    with pytest.raises(InvalidRequest, match="EOS token"):
        start(processor, config, eos=())


@pytest.mark.parametrize(
    ("processor", "config"),
    [
        (LengthControl, {"start": 1}),
        (PromptBoost, [{}, {"context": 2}]),
        (ClosingPhrase, PHRASE),
        (FallbackPhrase, PHRASE | {"threshold": 0.6}),
    ],
)
def test_conformance(words, processor, config):
    assert check_processor(processor, config, tokenizer=words, eos_token_ids=[EOS], schedules=4).changed > 0


@pytest.fixture(scope="module")
def llm(model_name):
    from logitsmith import LLM

    return LLM(model_name, processors=[ClosingPhrase, FallbackPhrase, LengthControl, PromptBoost])


@pytest.fixture
def printed_by(llm, monkeypatch, capsys):
    """Runs an example as a script. All share one copy of the model that each asks for."""
    monkeypatch.setattr("logitsmith.LLM", lambda *_, **__: llm)

    def printed_by(name):
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return printed_by


def test_length_control_on_the_model(printed_by):
    short, long = (int(line.split()[2]) for line in printed_by("length_control"))
    assert short < long < 60


def test_prompt_boost_on_the_model(printed_by):
    plain, boosted = printed_by("prompt_boost")
    assert "north pier at ten past seven" in boosted
    assert "north pier at ten past seven" not in plain


def test_closing_phrase_on_the_model(printed_by):
    assert printed_by("closing_phrase") == ["'The capital of France is Paris. Ask me more!'"]


def test_fallback_phrase_on_the_model(printed_by):
    known, unknown = printed_by("fallback_phrase")
    assert known == "'The capital of France is Paris.'"
    assert unknown.endswith("... I do not know.'")
