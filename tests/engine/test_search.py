"""Search in the embedded engine."""

import itertools
import math
import pickle
import statistics
from unittest import mock

import pytest
import torch
import transformers

from logitsmith import LLM, InvalidRequest, Processor, SamplingParams
from logitsmith.processors.grammar.budget import Budget
from logitsmith.text.detokenizer import Detokenizer
from tests.engine.tiny import END, EOS, counting_passes, drain, make_tokenizer, random_prompts, save_model
from tests.leaks import assert_idle
from tests.search.toy import fit
from tests.verify.parts import Echo

A, B, C = make_tokenizer().convert_tokens_to_ids(["a", "b", "c"])
PROMPT = [A, B, C]
METHODS = [
    {"method": "best_of", "samples": 5},
    {"method": "beam", "width": 3},
    {"method": "smc", "particles": 6, "alpha": 2, "block": 4},
    {"method": "mh", "alpha": 2, "block": 8, "moves": 3},
]
every_method = pytest.mark.parametrize("search", METHODS, ids=lambda search: search["method"])


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A model that says only a, b, c and EOS, in transformers and in the engine."""
    folder = tmp_path_factory.mktemp("small")
    model = save_model(folder, "phi", initializer_range=0.15)
    with torch.no_grad():
        model.lm_head.bias.fill_(-30)[[A, B, C, EOS]] = torch.tensor([0, 0, 0, -0.5])
    model.save_pretrained(folder)
    llm = LLM(folder, max_batch_size=256)
    yield model, llm
    assert_idle(llm._engine)


def log_p(model, prompt, output):
    with torch.inference_mode():
        logprobs = model(torch.tensor([[*prompt, *output]])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    return float(logprobs[range(len(output)), list(output)].sum())


def outputs_of(results):
    return [tuple(choice.token_ids) for result in results for choice in result.choices]


@pytest.mark.parametrize(
    ("search", "n", "runs"),
    [
        ({"method": "smc", "particles": 200, "alpha": 1, "block": 1}, 30, 8),
        ({"method": "mh", "alpha": 2, "block": 4, "moves": 20}, 200, 1),
    ],
    ids=["smc", "mh"],
)
def test_under_a_grammar_the_outputs_follow_the_target_and_masking_does_not(small, search, n, runs):
    model, llm = small
    valid = [(*word, C, EOS) for size in range(3) for word in itertools.product([A, B], repeat=size)]
    target = {output: math.exp(search["alpha"] * log_p(model, PROMPT, output)) for output in valid}
    params = SamplingParams(n=n, max_tokens=4, structured_outputs={"regex": "[ab]{0,2}c"})

    def drawn(**fields):
        return outputs_of(llm.generate([PROMPT] * runs, [params.replace(seed=seed, **fields) for seed in range(runs)]))

    assert fit(drawn(search=search, temperature=2), target) > 1e-3
    assert fit(drawn(temperature=1 / search["alpha"]), target) < 1e-9


@pytest.mark.parametrize(
    ("width", "length_penalty", "ours", "theirs"),
    [
        (1, 1, {}, {}),
        (2, 0, {}, {}),
        (4, 1, {}, {}),
        (4, 2, {"min_tokens": 3}, {"min_new_tokens": 3}),
        (3, -1, {"bad_words_ids": [[A, B]]}, {"bad_words_ids": [[A, B]]}),
        (3, 1, {"no_repeat_ngram_size": 3}, {"no_repeat_ngram_size": 3}),
        (5, 0.5, {"repetition_penalty": 1.5}, {"repetition_penalty": 1.5}),
    ],
)
def test_beams_equal_transformers(small, width, length_penalty, ours, theirs):
    model, llm = small
    search = {"method": "beam", "width": width, "length_penalty": length_penalty}
    for prompt in ([C, C], *random_prompts(5, 29, 40)):
        (result,) = llm.generate(prompt, SamplingParams(search=search, n=width, max_tokens=9, **ours))
        config = transformers.GenerationConfig(max_new_tokens=9, eos_token_id=[EOS, END], pad_token_id=0, **theirs)
        if width == 1:  # transformers would decode greedily, and give no score
            assert (
                result.choices[0].token_ids == model.generate(torch.tensor([prompt]), config)[0, len(prompt) :].tolist()
            )
            continue
        config.update(num_beams=width, num_return_sequences=width, length_penalty=length_penalty)
        config.update(return_dict_in_generate=True, output_scores=True)
        found = model.generate(torch.tensor([prompt]), config, attention_mask=torch.ones(1, len(prompt)))
        rows = found.sequences[:, len(prompt) :].tolist()
        expected = [row[: row.index(EOS) + 1] if EOS in row else row for row in rows]
        assert [choice.token_ids for choice in result.choices] == expected
        assert [choice.score for choice in result.choices] == pytest.approx(found.sequences_scores.tolist(), abs=1e-4)


@every_method
def test_a_choice_is_what_an_ordinary_request_would_report_of_those_tokens(make_llm, search):
    llm, (prompt,) = make_llm(), random_prompts(20)
    wanted = {"max_tokens": 20, "logprobs": 2, "stats": True, "prompt_logprobs": 0, "temperature": 0.5}
    (result,) = llm.generate(prompt, SamplingParams(search=search, n=2, seed=1, **wanted))
    for choice in result.choices:
        (forced,) = llm.generate(prompt, SamplingParams(processors={"script": {"tokens": choice.token_ids}}, **wanted))
        expected = forced.choices[0]
        assert (choice.text, choice.finish_reason) == (expected.text, expected.finish_reason)
        for ours, theirs in zip(choice.details, expected.details, strict=True):
            assert (ours.rank, list(ours.top), ours.notes) == (theirs.rank, list(theirs.top), {})
            for name in ("logprob", "logit", "entropy", "log_z", "log_z_temperature"):
                assert getattr(ours, name) == pytest.approx(getattr(theirs, name), abs=1e-3)
        summary = sum if search["method"] in ("smc", "mh") else statistics.fmean
        assert choice.score == pytest.approx(summary(detail.logprob for detail in expected.details), abs=1e-3)
        assert expected.score is None
    assert [detail.rank for detail in result.prompt_details[1:]] == [each.rank for each in forced.prompt_details[1:]]


@pytest.mark.parametrize("score", ["entropy", "confidence"])
def test_best_of_ranks_by_the_mean_of_its_score(llm, score):
    search = {"method": "best_of", "samples": 6, "score": score}
    (result,) = llm.generate("a", SamplingParams(search=search, n=6, max_tokens=5, stats=True, logprobs=20, seed=0))
    value = {"entropy": lambda d: d.entropy, "confidence": lambda d: -statistics.fmean(d.top.values())}[score]
    means = [statistics.fmean(map(value, choice.details)) for choice in result.choices]
    assert [choice.score for choice in result.choices] == pytest.approx(means, abs=1e-4)
    assert means == sorted(means, reverse=score == "confidence")


@every_method
def test_a_seed_repeats_the_search_in_any_batch_and_cache(make_llm, search):
    (prompt,) = random_prompts(28)
    params = SamplingParams(search=search, n=2, seed=5, max_tokens=20, repetition_penalty=1.2, ignore_eos=True)
    if search["method"] != "beam":
        params = params.replace(mirostat=2)  # its records must follow every copy and cut
    expected = outputs_of(make_llm().generate(prompt, params))
    cramped = make_llm(kv_cache_tokens=96, max_batch_size=3, prefill_tokens=16, prefix_cache=False)
    neighbour = SamplingParams(max_tokens=60, ignore_eos=True)
    assert outputs_of(cramped.generate([[1] * 20, prompt], [neighbour, params])[1:]) == expected
    assert cramped._engine.counts().preemptions or search["method"] == "beam"  # whose sequences last one step
    assert not cramped._engine._scheduler.blocks._idle
    if search["method"] != "beam":
        assert outputs_of(cramped.generate(prompt, params.replace(seed=-5))) != expected


def test_the_engines_seed_repeats_a_search_that_has_none(make_llm):
    params = SamplingParams(search=METHODS[2], max_tokens=8)
    first, same, other = (outputs_of(make_llm(seed=seed).generate(["a", "a"], params)) for seed in (1, 1, 2))
    assert first == same != other
    assert first[0] != first[1]


@every_method
def test_no_token_goes_through_the_model_twice(make_llm, search):
    llm, (prompt,) = make_llm(), random_prompts(50)
    request = llm._engine.request(prompt, SamplingParams(search=search, seed=1, max_tokens=40, ignore_eos=True))
    llm._engine.submit(request)
    with counting_passes(llm) as sizes:
        deltas = drain(llm._engine)
    assert sum(sizes) < len(prompt) + request.progress.search_tokens
    assert request.progress.search_length == 40
    assert [(len(delta.token_ids), delta.score is None) for delta in deltas] == [(1, True)] * 39 + [(1, False)]


def test_equal_particles_take_one_row(llm):
    params = SamplingParams(search={"method": "smc", "particles": 32, "block": 4}, top_k=1, max_tokens=40)
    with counting_passes(llm) as sizes:
        (result,) = llm.generate("abc", params)
    assert sizes == [3] + [1] * (len(result.choices[0].token_ids) - 1)


def test_dropped_beams_do_not_fill_the_cache(llm):
    llm.generate("abc", SamplingParams(search={"method": "beam", "width": 8}, max_tokens=28, ignore_eos=True))
    assert len(llm._engine._scheduler.blocks._idle) <= 8


@every_method
def test_stop_strings_and_given_output_count_across_rounds(small, search):
    _, llm = small
    search = search | ({"block": 1} if "block" in search else {})
    params = SamplingParams(search=search, n=3, seed=2, max_tokens=12, stop="ab", bad_words_ids=[[EOS]])
    choices = llm.generate({"prompt": PROMPT, "output_ids": [C, A]}, params)[0].choices
    for choice in choices:
        said = "a" + llm.tokenizer.decode(choice.token_ids)
        assert "ab" not in said[:-1]
        assert (choice.stop_reason == "ab") == said.endswith("ab")
        assert choice.finish_reason == "stop" or len(choice.token_ids) == 10
    assert any(choice.stop_reason for choice in choices)


def test_a_processors_stop_ends_a_particle(llm):
    params = SamplingParams(search=METHODS[3], confidence_stop={"threshold": 99, "window": 3}, ignore_eos=True)
    (choice,) = llm.generate("a", params)[0].choices
    assert (len(choice.token_ids), choice.finish_reason, choice.stop_reason) == (3, "stop", "low_confidence")


@every_method
def test_dead_ends_are_avoided(small, search):
    stuck_after_a = {"allowed_token_ids": [A, B], "bad_words_ids": [[A, A], [A, B]]}
    search = search | {"best_of": {"samples": 64}, "smc": {"particles": 64}, "mh": {"moves": 64}}.get(
        search["method"], {}
    )
    (result,) = small[1].generate(PROMPT, SamplingParams(search=search, seed=0, max_tokens=3, **stuck_after_a))
    assert result.choices[0].token_ids[:2] == [B, B]


@every_method
def test_a_fault_in_one_branch_fails_that_search_alone(make_llm, search):
    class Faulty(Processor):
        name = "faulty"

        def edit(self, history, edits):
            if len(history.output_ids) > 1 and history.output_ids[-1] % 2:
                raise RuntimeError("odd")

    plain = SamplingParams(search=search, n=2, seed=1, max_tokens=12, ignore_eos=True)
    llm = make_llm([Faulty])
    failed, healthy = llm.generate(["a", "b"], [plain.replace(processors={"faulty": {}}), plain])
    assert [choice.error for choice in failed.choices] == ["processor 'faulty' failed: RuntimeError: odd"] * 2
    assert outputs_of([healthy]) == outputs_of(llm.generate("b", plain))


def test_beams_refuse_a_processor_that_needs_a_draw(make_llm):
    (delta,) = make_llm([Echo]).stream("ab", SamplingParams(search=METHODS[1], processors={"echo": {}}))
    assert isinstance(delta.refusal, InvalidRequest)
    assert delta.error.startswith("search: beam search draws no token")


def test_beams_say_when_there_are_fewer_outputs_than_choices(small):
    params = SamplingParams(search={"method": "beam", "width": 4}, n=4, structured_outputs={"choice": ["a"]})
    errors = [choice.error for choice in small[1].generate(PROMPT, params)[0].choices]
    assert errors == [None, None, *["the search found only 2 of 4 outputs"] * 2]  # with either of the two EOS tokens


@every_method
def test_a_search_shares_the_batch_and_can_be_cancelled(llm, search):
    engine = llm._engine
    searching, plain = (
        engine.request("a", SamplingParams(search=own, ignore_eos=True, n=2 if own else 1)) for own in (search, None)
    )
    engine.submit(searching)
    engine.submit(plain)
    assert all({delta.request_id for delta in engine.step()} == {plain.id} for _ in range(6))
    assert searching.progress.search_tokens >= 6
    assert [delta.finish_reason for delta in engine.abort(searching.id)] == ["abort"] * 2
    assert len(engine.sampler) == 1
    engine.abort(plain.id)


@every_method
def test_a_search_keeps_its_turn_between_rounds_in_a_full_batch(make_llm, search):
    engine = make_llm(max_batch_size=4)._engine
    params = SamplingParams(max_tokens=8, ignore_eos=True, seed=1)
    searching = engine.request("a", params.replace(search=search), group="search")
    engine.submit(searching)
    for group in range(40):
        engine.submit(engine.request("b", params, group=group))
    steps = next(count for count in itertools.count(1) if any(d.request_id == searching.id for d in engine.step()))
    assert steps <= searching.progress.search_tokens + 1  # it has had a row in every step
    drain(engine)


@every_method
def test_a_grammars_debt_of_time_lasts_for_the_whole_search(llm, search):
    params = SamplingParams(search=search, max_tokens=12, min_tokens=12, structured_outputs={"regex": "[a-z]+"})
    budgets, charge = [], Budget.charge
    with mock.patch.object(Budget, "charge", lambda own, *given: budgets.append(vars(own)) or charge(own, *given)):
        llm.generate("a", params)
    assert len(set(map(id, budgets))) == 1


def test_beams_decode_each_token_once_for_their_stop_strings(llm):
    params = SamplingParams(search=METHODS[1], max_tokens=100, ignore_eos=True, stop="never said")
    with mock.patch.object(Detokenizer, "push", autospec=True, side_effect=Detokenizer.push) as push:
        llm.generate("a", params)
    assert push.call_count <= 100 * (3 + 1)


def test_a_search_with_nothing_to_generate_ends_at_once(llm):
    (result,) = llm.generate("abc", SamplingParams(search=METHODS[2], max_tokens=0, prompt_logprobs=0))
    assert (result.choices[0].finish_reason, len(result.prompt_details)) == ("length", 3)


def test_results_pickled_before_scores_and_cached_tokens_still_load():
    stored = b"clogitsmith.engine.results\nChoice\n)\x81N}(Vindex\nK\x00Vtext\nVa\nVtoken_ids\n]Vdetails\n]u\x86b."
    choice = pickle.loads(stored)
    assert (choice.text, choice.score) == ("a", None)
