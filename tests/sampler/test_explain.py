import json
import math
from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings

from logitsmith import DenseProcessor, Processor, Sampler, SamplingParams
from logitsmith.batch import BatchProcessor
from logitsmith.kernels.portable.stages import RULES
from logitsmith.sampler.observers import explain
from logitsmith.sampler.observers.explained import NOTE, Explained
from tests.engine.tiny import EOS, VOCAB, Script, make_tokenizer
from tests.kernels.harness import Target
from tests.kernels.strategies import cases

SIZE = VOCAB + 8  # a model's logits are padded past its tokenizer
TOKENIZER = make_tokenizer()
A, B, C, D, E, F, G = range(64, 71)  # "a" to "g"
LOGITS = torch.randn(1, SIZE, generator=torch.Generator().manual_seed(0))
LOGITS[0, [A, B, C, D, E, F, G, EOS, VOCAB]] = torch.tensor([5, 4.8, 4.6, 4.4, 4.2, 4, 3.8, 3.6, 3.4])
CALLS = Counter()


class Sparse(Processor):
    name = "sparse"

    class Config(Processor.Config):
        bias: dict[int, float] = {}  # noqa: RUF012
        ban: list[int] = []  # noqa: RUF012
        prefer: int | None = None

    def edit(self, history, edits):
        CALLS[self.name] += 1
        edits.bias(self.config.bias)
        edits.ban(self.config.ban)
        if self.config.prefer is not None:
            edits.prefer(self.config.prefer)

    def accept(self, token_id):
        CALLS["accept"] += 1


class Second(Sparse):
    name = "second"


class Dense(DenseProcessor):
    name = "dense"

    class Config(Processor.Config):
        only: int | None = None

    @classmethod
    def apply(cls, logits, rows):
        CALLS[cls.name] += 1
        logits[:, 10] += 4
        for values, row in zip(logits, rows, strict=True):
            if (only := row.processor.config.only) is not None:
                values[torch.arange(SIZE) != only] = -math.inf


class Late(DenseProcessor):
    name = "late"
    argmax_invariant = True

    @classmethod
    def apply(cls, logits, rows):
        CALLS[cls.name] += 1
        logits[:, F] -= 0.5


class Whole(BatchProcessor):
    """Its result depends on how often it has run."""

    def __init__(self, config, device, is_pin_memory):
        self.runs, self.rows = 0, []

    def is_argmax_invariant(self):
        return False

    def update_state(self, batch_update):
        self.rows += [row for row, params, *_ in (batch_update.added if batch_update else ()) if params.extra_args]

    def apply(self, logits):
        CALLS["Whole"] += 1
        self.runs += 1
        for row in self.rows:
            logits[row, 11] += self.runs
        return logits


# Every stage that one request can have, in order, with the parameters that turn it on.
STAGES = {
    "vocabulary": {},
    "allowed_token_ids": {"allowed_token_ids": [*range(5, SIZE)]},
    "bad_words_ids": {"bad_words_ids": [[20]]},
    "bad_words": {"bad_words": ["z", "ab"]},
    "banned_phrases": {"banned_phrases": ["ax"]},
    "no_repeat_ngram_size": {"no_repeat_ngram_size": 4},
    "structured_outputs": {"structured_outputs": {"regex": "[^y]*"}},
    "logit_bias": {"logit_bias": {G: 0.5}},
    "repetition_penalty": {"repetition_penalty": 1.1},
    "frequency_penalty": {"frequency_penalty": 0.1},
    "presence_penalty": {"presence_penalty": 0.2},
    "dry_multiplier": {"dry_multiplier": 0.3},
    "sparse": {"processors": {"sparse": {"bias": {12: 3}, "ban": [13]}}},
    "second": {"processors": {"second": {"bias": {12: 1}}}},
    "min_tokens": {"min_tokens": 50},
    "dense": {"processors": {"dense": {}}},
    "Whole": {"extra_args": {"on": 1}},
    "temperature": {"temperature": 1.5},
    "top_n_sigma": {"top_n_sigma": 5},
    "min_p": {"min_p": 0.03},
    "late": {"processors": {"late": {}}},
    "top_k": {"top_k": 60},
    "top_p": {"top_p": 0.95},
    "typical_p": {"typical_p": 0.9},
    "epsilon_cutoff": {"epsilon_cutoff": 0.012},
    "eta_cutoff": {"eta_cutoff": 0.2},
    "xtc": {"xtc_probability": 1, "xtc_threshold": 0.08},
}
OUTPUT = [C, D, A, E, G, D, A, F, C, D, A]


def up_to(last):
    fields, processors = {"seed": 3}, {}
    for name in list(STAGES)[: list(STAGES).index(last) + 1]:
        fields |= STAGES[name]
        processors |= STAGES[name].get("processors", {})
    return fields | {"processors": processors}


def sampler_of(*params, output=OUTPUT, **options):
    options = {"processors": [Sparse, Second, Dense, Whole, Late, Script], "tokenizer": TOKENIZER, **options}
    sampler = Sampler(SIZE, eos_token_ids=[EOS], **options)
    for index, own in enumerate(params):
        sampler.add(index, own, output_ids=output)
    return sampler


def explained(logits=LOGITS, **fields):
    """One step's stages by name, each with its candidates' numbers by token id."""
    explanation = sampler_of(Explained(**fields)).step(logits, [0]).detail(0).notes[NOTE]
    json.dumps(explanation, allow_nan=False)
    ids = [candidate["id"] for candidate in explanation["candidates"]]
    by_id = ("probabilities", "shifts")
    return {
        stage["name"]: stage | {key: dict(zip(ids, stage[key], strict=True)) for key in by_id}
        for stage in explanation["stages"]
    }


def test_each_stage_is_what_a_request_that_ends_there_would_draw_from():
    stages, model = explained(**up_to("xtc")), LOGITS[0].double().softmax(0)
    assert list(stages) == ["model", *STAGES]
    left = SIZE
    for name in STAGES:
        stage, expected = stages[name], sampler_of(SamplingParams(**up_to(name))).probabilities(LOGITS, [0])[0].double()
        assert stage["removed"] or stage["moved"] or stage["temperature"], f"{name} must do something here"
        assert (stage["left"], stage["removed"]) == (expected.count_nonzero(), left - stage["left"]), name
        assert stage["mass"] == pytest.approx(float(model[expected > 0].sum())), name
        assert stage["entropy"] == pytest.approx(float(torch.special.entr(expected).sum()), rel=1e-4), name
        shown = {token: value for token, value in stage["probabilities"].items() if value is not None}
        wanted = {token: float(expected[token]) for token in stage["probabilities"] if expected[token]}
        assert shown == pytest.approx(wanted, rel=1e-4), name
        left = stage["left"]


@settings(max_examples=30)
@given(case=cases(further=True, edited=True))
def test_any_request_ends_at_the_distribution_that_it_draws_from(case):
    requests = [replace(request, params=Explained.of(request.params)) for request in case.requests]
    step = Target("portable").step(case.logits, requests)
    for row, expected in enumerate(Target("portable").probabilities(case.logits, case.requests)):
        if row not in step.errors:
            explanation = json.loads(json.dumps(step.detail(row).notes[NOTE], allow_nan=False))
            ids = [candidate["id"] for candidate in explanation["candidates"]]
            final = [probability or 0 for probability in explanation["stages"][-1]["probabilities"]]
            assert final == pytest.approx(expected[ids].tolist(), rel=1e-4) and final[explanation["drawn"]] > 0


def test_every_rule_of_the_kernel_is_shown():
    shown = {*STAGES, *explained(temperature=0), *explained(dynatemp_range=0.5)}
    assert {rule.name for rule in RULES} - shown == {"masks", "edits"}  # these two go by their sources' names


def test_a_move_is_put_down_to_the_stage_that_made_it():
    stages = explained(**up_to("xtc"))
    moves = {name: {t: shift for t, shift in stage["shifts"].items() if shift} for name, stage in stages.items()}
    expected = {"logit_bias": {G: 0.5}, "sparse": {12: 3}, "second": {12: 1}, "dense": {10: 4}, "Whole": {11: 1}}
    for name, shifts in (expected | {"late": {F: -0.5}, "temperature": {}, "top_p": {}}).items():
        assert moves[name] == pytest.approx(shifts, rel=1e-5), name
    assert moves["frequency_penalty"][A] == pytest.approx(-0.3, rel=1e-5)


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_explaining_changes_no_token_and_runs_no_processor_more_often(backend):
    runs = []
    for kind in (SamplingParams, Explained):
        sampler = sampler_of(SamplingParams(seed=1), kind(**up_to("xtc")), backend=backend)
        CALLS.clear()
        logits = LOGITS.repeat(2, 1)
        steps = [sampler.step(logits, [0, 1]) for _ in range(6)]
        runs.append(([step.token_ids.tolist() for step in steps], dict(CALLS)))
        assert torch.equal(logits, LOGITS.repeat(2, 1)) and not steps[0].errors
        assert [NOTE in steps[-1].detail(row).notes for row in (0, 1)] == [False, kind is Explained]
    assert runs[0] == runs[1] and CALLS["Whole"] == CALLS["late"] == 6


def test_nothing_of_it_runs_once_no_request_asks(monkeypatch):
    sampler = sampler_of(SamplingParams(**up_to("xtc")), Explained())
    sampler.remove(1)
    monkeypatch.delattr(explain, "Replay")
    assert not sampler.step(LOGITS, [0]).errors


@pytest.mark.parametrize(
    ("processors", "winner", "token"),
    [
        ({"sparse": {"prefer": B}, "second": {"prefer": C}}, "sparse", B),
        ({"sparse": {"prefer": B}, "second": {"prefer": C, "ban": [B]}}, "second", C),
        ({"sparse": {"prefer": B}, "script": {"tokens": [30] * 20}}, "script", 30),
    ],
)
def test_a_forced_token_is_put_down_to_the_claim_that_won(processors, winner, token):
    stages = explained(processors=processors)
    assert next(name for name, stage in stages.items() if stage["left"] == 1) == winner
    assert stages[winner]["probabilities"][token] == 1


def test_min_tokens_is_not_shown_where_it_yields_to_a_dense_processor():
    stages = explained(min_tokens=50, processors={"dense": {"only": EOS}})
    assert list(stages) == ["model", "vocabulary", "dense"] and stages["dense"]["probabilities"][EOS] == 1


def test_the_temperature_is_shown_where_it_is_applied_and_as_it_is_applied():
    stages = explained(temperature=1, dynatemp_range=0.5, temperature_last=True, top_k=2)
    entropy = stages["top_k"]["entropy"]
    assert list(stages)[-2:] == ["top_k", "dynatemp"]
    assert stages["dynatemp"]["temperature"] == pytest.approx(0.5 + entropy / math.log(2))


@pytest.mark.parametrize("temperature", [0, 1e-300, 1e300])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_extreme_rows_give_strict_json(temperature, dtype):
    logits = LOGITS.to(dtype, copy=True)
    logits[0, :3] = torch.tensor([-math.inf, -3e38, 3e38])
    processors = {"sparse": {"bias": {1: -3e38, 2: 3e38}}, "late": {}}
    stages = list(explained(logits, temperature=temperature, processors=processors).values())
    assert stages[0]["left"] == SIZE - 1 and stages[-1]["probabilities"][2] > 0


def test_a_row_that_fails_has_no_explanation_and_spares_its_neighbour():
    logits = torch.cat([LOGITS * math.nan, LOGITS])
    step = sampler_of(Explained(), Explained()).step(logits, [0, 1])
    assert list(step.errors) == [0] and not step.detail(0).notes and NOTE in step.detail(1).notes


def test_each_draft_row_is_explained_after_its_own_drafts():
    sampler = sampler_of(Explained(frequency_penalty=1), output=[], processors=[], tokenizer=None)
    step = sampler.step(LOGITS.repeat(3, 1), [0], drafts={0: [A, A]})
    shifts = [step.detail(row).notes[NOTE]["stages"][-1]["shifts"][0] for row in range(3)]
    assert shifts == [0, -1, -2]


def test_pieces_are_whole_characters_and_candidates_spell_out_their_bytes():
    tokens = TOKENIZER.encode("é😀!")
    sampler = sampler_of(Explained(processors={"script": {"tokens": tokens}}), output=[])
    notes = [sampler.step(LOGITS, [0]).detail(0).notes[NOTE] for _ in tokens]
    assert [note["piece"] for note in notes] == ["", "é", "", "", "", "😀", "!"]
    assert notes[0]["candidates"][notes[0]["drawn"]] == {"id": tokens[0], "text": "\\xc3"}
