"""Drafts change how many passes a request takes, and nothing else."""

import json

import pytest
import torch

from logitsmith import InvalidRequest, SamplingParams
from logitsmith.batch import BatchProcessor
from logitsmith.engine.speculation.budget import draft_counts, pass_cost
from logitsmith.engine.speculation.drafter import Drafter
from logitsmith.engine.speculation.lookup import Lookup
from logitsmith.telemetry import JsonLinesSink, Telemetry
from tests.engine.tiny import CONTEXT, EOS, counting_passes, make_tokenizer, random_prompts
from tests.verify.parts import Dice, Echo, Sum

ENDLESS = SamplingParams(ignore_eos=True, max_tokens=40, seed=3)
SAMPLERS = {
    "greedy": {"temperature": 0},
    "top_p": {"top_p": 0.9, "logprobs": 2, "stats": True, "n": 3},
    "twins": {"top_k": 2, "temperature": 0.1, "n": 3},
    "penalties": {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "penalty_last_n": 8, "dry_multiplier": 0.8},
    "feedback": {"mirostat": 2, "xtc_probability": 0.5, "return_sampling_mask": True},
    "grammar": {"structured_outputs": {"regex": "([a-f]{2}, and then )+"}},
    "processors": {"processors": {"dice": {}, "sum": {}, "echo": {}}},
    "a processor's stop": {"confidence_stop": {"threshold": 99, "window": 17}},
    "a fault": {"processors": {"script": {"tokens": list(range(20))}}},
}


def with_slips(token_ids):
    return [(token + 1) % 256 if at % 17 == 16 else token for at, token in enumerate(token_ids)]


def summary(deltas):
    """All of each delta but its floats, whose last bits change with the shape of the batch."""
    rows = []
    for delta in sorted(deltas, key=lambda delta: (delta.request_id, delta.index)):
        details = [(each.rank, list(each.top or ()), each.notes, each.sampling_mask) for each in delta.details]
        rows.append((delta.text, delta.token_ids, details, delta.finish_reason, delta.stop_reason, delta.error))
    return rows


@pytest.mark.parametrize("options", [{}, {"kv_cache_tokens": 128, "prefill_tokens": 16}], ids=["roomy", "cramped"])
@pytest.mark.parametrize("fields", SAMPLERS.values(), ids=SAMPLERS)
def test_every_delta_is_the_same_with_and_without_drafts_and_the_cache(make_llm, fields, options):
    plain = make_llm([Dice, Sum, Echo], speculation=False, prefix_cache=False)
    fast = make_llm([Dice, Sum, Echo], **options)
    prompts, params = random_prompts(25, 30, 28, 31), ENDLESS.replace(**fields)
    expected = list(plain.stream(prompts, params))
    outputs = [result.choices[0].token_ids for result in plain.generate(prompts, params)]
    each = [params.replace(prediction=with_slips(output)) for output in outputs]
    for _ in range(2):  # the second time, from the prefix cache
        deltas = list(fast.stream(prompts, each))
        assert summary(deltas) == summary(expected)
    ours, theirs = (
        [d.logprob for delta in sorted(run, key=lambda delta: (delta.request_id, delta.index)) for d in delta.details]
        for run in (deltas, expected)
    )
    assert ours == pytest.approx(theirs, abs=1e-3)
    counts = fast._engine.counts()
    assert 0 < counts.accepted_draft_tokens < counts.draft_tokens
    assert bool(counts.preemptions) == bool(options)
    assert not plain._engine.counts().draft_tokens


def scripted(text, **fields):
    tokens = [*make_tokenizer().encode(text), EOS]
    return SamplingParams(processors={"script": {"tokens": tokens}}, **fields)


TEXT = "Pack my box with five dozen liquor jugs, 0123456789."


@pytest.mark.parametrize(
    ("prompt", "fields"),
    [
        (f"Copy: {TEXT} Go:", {}),
        ("?", {"prediction": TEXT}),
        ("?", {"prediction": {"type": "content", "content": [{"type": "text", "text": TEXT + "\ud800"}]}}),
        ("?", {"structured_outputs": {"choice": [TEXT, "no"]}}),
    ],
    ids=["prompt", "prediction", "OpenAI's prediction", "grammar"],
)
def test_each_source_of_drafts_saves_passes(llm, prompt, fields):
    with counting_passes(llm) as sizes:
        assert llm.generate(prompt, scripted(TEXT, **fields))[0].choices[0].text == TEXT
    assert len(sizes) < len(TEXT) / 4


@pytest.mark.parametrize(
    "fields", [{"stop": "five d"}, {"stop_token_ids": make_tokenizer().encode("z")}, {"max_tokens": 9}]
)
def test_nothing_is_logged_past_a_stop(make_llm, tmp_path, fields):
    logs = []
    for speculation in (False, True):
        path = tmp_path / f"{speculation}.jsonl"
        with Telemetry(JsonLinesSink(path)) as telemetry:
            llm = make_llm(speculation=speculation, telemetry=telemetry)
            params = scripted(TEXT, prediction=TEXT, extra_args={"req_id": "a"}, **fields)
            (choice,) = llm.generate("?", params)[0].choices
        assert bool(llm._engine.counts().accepted_draft_tokens) == speculation
        logs.append([json.loads(line).get("token_id") for line in path.read_text().splitlines()])
        assert [token for token in logs[-1] if token is not None] == choice.token_ids
    assert logs[0] == logs[1]


def test_drafts_end_with_the_context(llm):
    (choice,) = llm.generate([7] * (CONTEXT - 9), SamplingParams(allowed_token_ids=[7]))[0].choices
    assert (len(choice.token_ids), choice.finish_reason) == (9, "length")
    assert llm._engine.counts().accepted_draft_tokens


def test_an_engine_with_a_batch_processor_takes_no_drafts(make_llm):
    class Idle(BatchProcessor):
        def is_argmax_invariant(self):
            return False

        def update_state(self, batch_update):
            pass

        def apply(self, logits):
            return logits

    llm = make_llm([Idle])
    assert llm.generate("?", scripted(TEXT, prediction=TEXT))[0].choices[0].text == TEXT
    assert not llm._engine.counts().draft_tokens


def test_a_prediction_is_checked_and_cut_to_the_context(llm):
    assert len(llm._engine.request("a", SamplingParams(prediction="x" * 10**6)).params.prediction) == CONTEXT
    with pytest.raises(InvalidRequest, match="prediction: must be token ids"):
        llm.generate("a", SamplingParams(prediction=[10**6]))
    with pytest.raises(InvalidRequest, match="prediction: must be text"):
        SamplingParams(prediction={"type": "content"})


@pytest.mark.parametrize(
    ("tokens", "prediction", "expected"),
    [
        ([1, 2, 3], [], ([], 0)),
        ([1, 2, 3, 4, 9, 2, 5, 1, 2], [], ([3, 4, 9], 2)),  # the longest match, and not the latest
        ([2, 3, 2, 4, 9, 2], [], ([4, 9, 2], 1)),  # of equal ones, the latest
        ([5, 1, 2, 1, 2], [], ([1, 2, 1], 2)),  # a loop goes on
        ([1, 2], [7, 8], ([7, 8], 2)),
    ],
)
def test_lookup(tokens, prediction, expected):
    assert Lookup(tokens, prediction).guess(3) == expected


@pytest.mark.parametrize("edit", [[99, 17], [99, 98, 18], [19]], ids=["put in", "replaced", "left out"])
def test_a_copy_goes_on_after_a_small_edit(edit):
    lookup = Lookup([*range(10, 30), 17, 0, 18, 0, 19, 0], ())
    for new in (list(range(10, 17)), edit):
        lookup.extend(new)
        guessed, _ = lookup.guess(2)
    assert guessed == [edit[-1] + 1, edit[-1] + 2]


def test_the_chances_follow_what_the_sequence_has_accepted():
    def chance_after(continuation):
        tokens = [1, 2, 3, 4]
        drafter = Drafter(tokens, ())
        for token in continuation:
            drafter.guess(tokens, [])
            tokens = [*tokens, token]
        return drafter.guess([*tokens, 99, 1, 2, 3, 4], []).chances[0]

    misled = [token for other in range(10, 40) for token in (1, 2, 3, 4, other)]
    confirmed = [token for other in range(10, 40) for token in (1, 2, 3, 4, 5, 6, other)]
    assert chance_after(misled) < 0.2 < 0.75 < chance_after(confirmed)


def test_the_number_of_drafts_falls_with_acceptance_and_load_down_to_none():
    cost = pass_cost(torch.device("cpu"), torch.float32)

    def count(rate, batch):
        return draft_counts([[rate**at for at in range(1, 25)]], batch, cost)[0]

    assert count(0.95, 1) > count(0.8, 1) > count(0.8, 8) > count(0.8, 64) == count(0.1, 1) == 0
