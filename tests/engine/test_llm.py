from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import logitsmith
from logitsmith import InvalidRequest, SamplingParams
from tests import manual
from tests.engine.tiny import CONTEXT, VOCAB, random_prompts
from tests.leaks import assert_idle

SEEDED = SamplingParams(max_tokens=8, seed=3, ignore_eos=True)
HELLO = [{"role": "user", "content": "hello"}]


def test_every_form_of_a_prompt_gives_the_same_result(llm):
    ids = llm.tokenizer.encode("hello")
    expected = llm.generate(["hello"], SEEDED)
    assert expected[0].prompt_token_ids == ids
    for prompts in ("hello", ids, [ids], np.array([ids]), [np.array(ids)], {"prompt": "hello"}, iter(["hello"])):
        assert llm.generate(prompts, SEEDED) == expected
    assert llm.generate([]) == []


def test_choices_are_independent_and_the_first_is_the_same_for_any_n(llm):
    choices = llm.generate("a", SEEDED.replace(n=3))[0].choices
    assert len({tuple(choice.token_ids) for choice in choices}) == 3
    assert choices[0] == llm.generate("a", SEEDED)[0].choices[0]


def test_the_engines_seed_repeats_unseeded_requests(make_llm):
    first, again, other = (make_llm(seed=seed).generate(["a", "a"], SEEDED.replace(seed=None)) for seed in (1, 1, 2))
    assert first == again != other
    assert first[0] != first[1]


@pytest.mark.parametrize("given", [3, 8])
def test_continuing_gives_the_rest_of_the_same_output(llm, given):
    params = SEEDED.replace(frequency_penalty=1.0)
    whole = llm.generate("a", params)[0].choices[0].token_ids
    rest = llm.generate({"prompt": "a", "output_ids": whole[:given]}, params)[0].choices[0]
    assert (rest.token_ids, rest.finish_reason) == (whole[given:], "length")


def test_chat_uses_the_template(llm):
    (one,) = llm.chat(HELLO, SEEDED, chat_template_kwargs={"speaker": "bot"})
    assert llm.tokenizer.decode(one.prompt_token_ids) == "<turn>user:hello<end><turn>bot"
    assert llm.chat([HELLO, HELLO], SEEDED) == llm.generate(["<turn>user:hello<end><turn>"] * 2, SEEDED)


@pytest.mark.parametrize("length", [1, 2, CONTEXT])
def test_a_prompt_can_be_scored_without_generating(make_llm, length):
    (prompt,) = random_prompts(length)
    (result,) = make_llm(prefill_tokens=100).generate(prompt, SamplingParams(max_tokens=0, prompt_logprobs=2, n=2))
    assert [(choice.token_ids, choice.finish_reason) for choice in result.choices] == [([], "length")] * 2
    assert result.prompt_details[0] is None
    assert [(detail.token_id, len(detail.top)) for detail in result.prompt_details[1:]] == [(t, 2) for t in prompt[1:]]


@pytest.mark.parametrize(
    ("prompt", "field", "message"),
    [
        ("", "prompt", "must not be empty"),
        ([], "prompt", "must not be empty"),
        ([1, VOCAB], "prompt", f"got {VOCAB}"),
        ([-1], "prompt", "got -1"),
        ([1.0], "prompt", "must be token ids"),
        ([True], "prompt", "must be token ids"),
        (b"text", "prompt", "must be text or a list"),
        ("a\ud800", "prompt", "text that UTF-8 can encode"),
        ("a" * CONTEXT, "prompt", "must leave room for output"),
        ("a" * (CONTEXT + 1), "prompt", "context of 256 tokens, got 257 tokens"),
        pytest.param("a" * 10**7, "prompt", "context of 256 tokens, got 10,000,000 characters", id="huge"),
        ({"text": "a"}, "prompt", "each key must be one of"),
        ({"prompt": "a", "messages": HELLO}, "prompt", "either"),
        ({"prompt": "a", "output_ids": [VOCAB]}, "output_ids", "must be token ids"),
        ({"messages": []}, "messages", "at least one"),
        ({"messages": [{"role": "user"}]}, "messages", "a role and a content"),
        ({"messages": [{"role": "User", "content": "a"}]}, "messages", "lower-case"),
        ({"messages": [{"role": "nobody", "content": ""}]}, "messages", "unknown role"),
        ({"messages": HELLO, "chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs", "variables"),
    ],
)
def test_a_bad_prompt_is_refused_before_anything_runs(llm, prompt, field, message):
    with pytest.raises(InvalidRequest, match=rf"{message}.* \(in request 1\)") as refused:
        llm.stream(["fine", prompt], SEEDED)
    assert refused.value.field == field
    assert llm._engine.counts().prompt_tokens == 0


@pytest.mark.parametrize(
    ("params", "field"),
    [
        ({"top_k": 1}, "params"),
        ({}, "params"),
        ([SEEDED] * 2, "params"),
        (SamplingParams(logit_bias={VOCAB: 1}), "logit_bias"),
    ],
)
def test_bad_parameters_are_refused(llm, params, field):
    with pytest.raises(InvalidRequest, match=field):
        llm.generate("a", params)


def test_a_dropped_stream_cancels_its_requests(llm):
    for _ in llm.stream(["a", "b"], SamplingParams(n=2, ignore_eos=True)):
        break
    assert not llm._engine.busy
    assert llm._engine.counts().generated_tokens == 4


def test_an_open_stream_shares_the_batch_with_other_calls(llm):
    expected = llm.generate(["a", "b"], SEEDED)
    stream = llm.stream("a", SEEDED)
    first = next(stream)
    assert llm.generate("b", SEEDED) == expected[1:]
    assert [delta.token_ids[0] for delta in (first, *stream)] == expected[0].choices[0].token_ids


def test_threads_can_share_an_llm(llm):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda prompt: llm.generate(prompt, SEEDED)[0], "abcdefgh"))
    assert results == llm.generate(list("abcdefgh"), SEEDED)


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize(
    "place", ["model.logits", "sampler.add", "sampler.verify", "sampler.finish_later", "_scheduler.blocks.grow"]
)
def test_an_exception_anywhere_in_a_step_leaves_the_engine_clean(make_llm, monkeypatch, error, place):
    llm = make_llm(max_batch_size=2)
    expected = llm.generate(list("abc"), SEEDED)
    *path, name = place.split(".")
    owner = llm._engine
    for part in path:
        owner = getattr(owner, part)
    real = getattr(owner, name)

    def interrupted(*arguments, **options):
        monkeypatch.undo()
        real(*arguments, **options)
        raise error

    monkeypatch.setattr(owner, name, interrupted)
    with pytest.raises(error):
        llm.generate(list("abc"), SEEDED)
    assert_idle(llm._engine)
    assert llm.generate(list("abc"), SEEDED) == expected


@pytest.mark.parametrize("page", ["docs/engine.md", "docs/models.md"])
def test_the_manuals_examples_run(page, make_llm, monkeypatch, capsys):
    monkeypatch.setattr(logitsmith, "LLM", lambda name, **options: make_llm(**options), raising=False)
    manual.run(page)
    assert capsys.readouterr().out
