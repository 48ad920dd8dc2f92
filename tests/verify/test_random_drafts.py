"""With `draft_probs`, the tokens have an ordinary run's distribution, and each is reported as that run would."""

import dataclasses
import itertools
import math
import pickle

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from logitsmith import Sampler, SamplingParams
from logitsmith.kernels import rng
from logitsmith.sampler.pipeline import rejection
from logitsmith.sampler.random_stream import ACCEPT_LANE, REDRAW_LANE, ProcessorRandom, RandomStream
from logitsmith.telemetry import JsonLinesSink, Telemetry, read_jsonl
from tests.plugins.parts import dense
from tests.verify.parts import LETTERS, SIZE, model, output_of, params_of, records_of, rows_for, sampler_with

# A chain over four tokens, each of which depends on the last. They lie in all three blocks of the redraw.
WIDTH, TOKENS = 1100, np.array([3, 511, 512, 1099])
TARGET = np.array([[0.4, 0.3, 0.2, 0.1], [0.1, 0.2, 0.25, 0.45], [0.3, 0.1, 0.45, 0.15], [0.15, 0.5, 0.1, 0.25]])
DRAFTER = np.array([[0.2, 0.1, 0.4, 0.3], [0.5, 0.3, 0.2, 0.0], [0.15, 0.4, 0.2, 0.25], [0.3, 0.2, 0.35, 0.15]])
RUNS, LEAST_P = 1500, 0.001
PLAIN_KINDS = ["greedy", "temperature", "top_k", "top_p", "dynatemp", "window"]


def widened(table):
    rows = torch.zeros(len(table), WIDTH)
    rows[:, TOKENS] = torch.tensor(table).float()
    return rows


def first_three_tokens(fields):
    """Runs that start with two drafts. The drafter has the request's own seed, as an engine's might."""
    sampler, drafter, outputs = Sampler(WIDTH), Sampler(WIDTH), [[0] for _ in range(RUNS)]
    logits, draft_probs, ids = widened(TARGET).log(), widened(DRAFTER), list(range(RUNS))
    for each in ids:
        sampler.add(each, SamplingParams(seed=each, **fields))
        drafter.add(each, SamplingParams(seed=each))
    chain = [np.zeros(RUNS, int)]
    for _ in range(2):
        chain.append(TOKENS.searchsorted(drafter.step(draft_probs[chain[-1]].log(), ids).token_ids.numpy()))
    paths = np.stack(chain, 1)
    drafts = dict(enumerate(TOKENS[paths[:, 1:]].tolist()))
    done = sampler.verify(logits[paths.ravel()], ids, drafts, draft_probs[paths[:, :2].ravel()])
    lengths = np.array(list(map(len, done.token_ids)))
    while ids:
        for each, tokens in zip(ids, done.token_ids, strict=True):
            outputs[each] += TOKENS.searchsorted(tokens).tolist()
        ids = [each for each in ids if len(outputs[each]) < 4]
        done = sampler.verify(logits[[outputs[each][-1] for each in ids]], ids, {})
    return np.array(outputs)[:, 1:], lengths


def exact(temperature=1.0, top_k=4, frequency_penalty=0.0):
    """The probability of each run of three tokens."""
    joint = np.ones((4, 4, 4))
    for path in itertools.product(range(4), repeat=3):
        for at, token in enumerate(path):
            counts = np.bincount(np.array(path[:at], int), minlength=4)
            weights = (TARGET[(0, *path)[at]] * np.exp(-frequency_penalty * counts)) ** (1 / temperature)
            weights[weights.argsort()[:-top_k]] = 0
            joint[path] *= weights[token] / weights.sum()
    return joint


def p_values(outputs, joint):
    """Of the first token, the first two and all three."""
    counts, values = np.zeros(joint.shape), []
    np.add.at(counts, tuple(outputs.T), 1)
    assert not counts[joint == 0].any()
    for axes in ((1, 2), 2, ()):
        seen, expected = counts.sum(axes).ravel(), RUNS * joint.sum(axes).ravel()
        cells = np.where(expected < 5, expected.argmax(), np.arange(len(expected)))  # the test needs 5 in a cell
        seen, expected = np.bincount(cells, seen), np.bincount(cells, expected)
        values.append(chisquare(seen[expected > 0], expected[expected > 0]).pvalue)
    return values


@pytest.mark.parametrize("fields", [{}, {"top_k": 3, "temperature": 0.7}, {"frequency_penalty": 1.0}], ids=str)
def test_the_tokens_fit_the_distribution_and_as_many_are_accepted_as_can_be(fields):
    outputs, lengths = first_three_tokens(fields)
    joint = exact(**fields)
    assert min(p_values(outputs, joint)) > LEAST_P
    assert set(lengths) == {1, 2, 3}
    assert (lengths > 1).mean() == pytest.approx(np.minimum(joint.sum((1, 2)), DRAFTER[0]).sum(), abs=0.04)


def redraw_from_q(patch, depth=0):
    choose = rejection._choose

    def faulty(sequence, q, draft, draft_probs):
        return choose(sequence, q, draft, torch.zeros(1).expand_as(draft_probs))

    patch.setattr(rejection, "_choose", lambda each, *rest: (faulty, choose)[len(each.output) < depth](each, *rest))


FAULTS = {
    "the redraw is from q": redraw_from_q,
    "only the second draft's redraw is from q": lambda patch: redraw_from_q(patch, depth=1),
    "acceptance and the redraw share a number": lambda patch: patch.setattr(rejection, "REDRAW_LANE", ACCEPT_LANE),
    "acceptance has the drafter's number": lambda patch: patch.setattr(rejection, "ACCEPT_LANE", rng.DRAW_LANE),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_does_not_fit(monkeypatch, fault):
    FAULTS[fault](monkeypatch)
    assert min(p_values(first_three_tokens({})[0], exact())) < LEAST_P


def test_the_lanes_are_out_of_every_processors_reach(monkeypatch):
    monkeypatch.setattr("zlib.crc32", lambda _: 2**32 - 1)
    highest_start = ProcessorRandom(RandomStream(0), "any")._first_lane
    assert highest_start + 2**30 < ACCEPT_LANE < REDRAW_LANE < 2**32


def ordinary_step_to(token, sampler, saved, logits):
    """A fork of the snapshot that draws `token` in an ordinary step: its snapshot, its detail and its stop."""
    for seed in range(5000):
        sampler.restore("fork", saved, seed=seed)
        step = sampler.step(logits[None], ["fork"])
        after = sampler.snapshot("fork")
        sampler.remove("fork")
        if step.token_ids.item() == token:
            return after, step.detail(0), step.stopped.get("fork")
    raise AssertionError(f"no ordinary step draws {token}")


def flattened(value):
    if isinstance(value, dict):
        value = list(value.items())
    return [leaf for part in value for leaf in flattened(part)] if isinstance(value, list | tuple) else [value]


def assert_close(got, expected):
    assert flattened(got) == pytest.approx(flattened(expected), abs=1e-4)


@pytest.mark.parametrize("reports", [True, False])
@pytest.mark.parametrize(
    "kind",
    [
        "greedy",
        "temperature",
        "top_k",
        "top_p",
        "dynatemp",
        "window",
        "grammar",
        "thinking",
        "mirostat",
        "adaptive_p",
        "dense",
        "observing",
    ],
)
def test_details_records_stops_and_telemetry_are_those_of_the_token_committed(tmp_path, kind, reports):
    params = params_of(kind, allowed_token_ids=[*LETTERS, *b"xy"], **{} if reports else {"logprobs": None, "stats": 0})
    oracle, generator = sampler_with({"a": params}), torch.Generator().manual_seed(0)
    saved, details, kept, offered = oracle.snapshot("a"), [], 0, 0
    with Telemetry(JsonLinesSink(tmp_path / "log"), deadline=30) as telemetry:
        sampler = sampler_with(
            {"a": params.replace(extra_args={"req_id": "a"} if reports else None)}, telemetry=telemetry
        )
        while len(output := output_of(sampler, "a")) < 10 and not sampler.stop_reason("a"):
            drafts, probs = [], []
            for _ in range(2):
                probs.append((model([*output, *drafts]) + torch.randn(SIZE, generator=generator)).softmax(0))
                drafts.append(probs[-1].multinomial(1, generator=generator).item())
            logits = rows_for({"a": output}, {"a": drafts})
            done = sampler.verify(logits, ["a"], {"a": drafts}, torch.stack(probs))
            for row, detail in enumerate(done.details[0]):
                saved, expected, stop = ordinary_step_to(detail.token_id, oracle, saved, logits[row])
                assert_close(dataclasses.asdict(detail), dataclasses.asdict(expected))
            assert done.stopped.get("a") == stop and not done.errors
            details, kept, offered = details + done.details[0], kept + len(done.details[0]) - 1, offered + 2
        assert_close(records_of(sampler, "a"), {name: list(records) for name, records in saved.records.items()})
        assert output == saved.output_ids.tolist() and 0 < kept < offered and sampler.finish("a") == 0
    if reports:
        (trace,) = read_jsonl(tmp_path / "log")
        assert trace.token_ids.tolist() == output
        assert_close(trace.logit.tolist(), [each.logit for each in details])
        assert_close(trace.entropy.tolist(), [each.entropy for each in details])


def verified(probs, draft, logits=(0.0, 0.0, -math.inf, 0.0), runs=40):
    """The first tokens of requests that all have this draft. Each is the request's error, if it has one."""
    sampler, ids = Sampler(4), range(runs)
    for each in ids:
        sampler.add(each, SamplingParams(seed=each))
    rows, probs = torch.tensor(logits).expand(2 * runs, -1), torch.tensor(probs).expand(runs, -1)
    done = sampler.verify(rows, ids, dict.fromkeys(ids, (draft,)), probs)
    return {done.errors.get(each) or done.token_ids[each][0] for each in ids}


def test_distributions_at_the_edge():
    assert verified([0.0, 1.0, 0.0, 0.0], draft=0) == {0, 3}  # a draft that its own row could not have given
    assert verified([0.0, 0.0, 0.0, 0.0], draft=0, logits=(-40.0, 0.0, 0.0, 0.0)) == {1, 2, 3}
    assert verified([0.0, 1.0, 0.0, 0.0], draft=2) == {0, 3}  # and one that q forbids too
    assert verified([0.5, 0.5, 0.5, 0.5], draft=2) == {0, 1, 3}  # nothing is left to redraw from
    assert verified([1.0, 1.0, -5.0, 0.0], draft=0) == {0, 3}
    assert verified([math.nan, 0.0, 0.0, 0.0], draft=0) == {"draft_probs holds NaN"}
    assert verified([0.0, math.nan, 1.0, 0.0], draft=2) == {"draft_probs holds NaN"}


def test_nan_among_the_draft_probs_fails_one_request_and_only_if_it_is_reached():
    sampler, probs = Sampler(4), torch.eye(4)[[1, 1, 2, 2, 1, 1]]
    for each in "abc":
        sampler.add(each, SamplingParams(allowed_token_ids=[1]))
    probs[[1, 3]] = math.nan
    done = sampler.verify(torch.zeros(9, 4), list("abc"), {"c": [1, 1], "b": [2, 2], "a": [1, 1]}, probs)
    assert (done.token_ids, done.errors) == ([[1], [1], [1, 1, 1]], {"a": "draft_probs holds NaN"})


def test_a_logprob_is_right_when_the_kernel_drew_a_token_with_a_huge_negative_logit():
    even = dense("even", lambda logits, _: torch.zeros_like(logits))
    rows = torch.tensor([torch.finfo().min, 3.0, 3.0]).expand(40, -1)
    sampler, ids = Sampler(3, processors=[even]), range(20)
    for each in ids:
        sampler.add(each, SamplingParams(seed=each, logprobs=0, processors={"even": {}}))
    done = pickle.loads(pickle.dumps(sampler.verify(rows, ids, dict.fromkeys(ids, 1), torch.full((20, 3), 0.3))))
    assert [details[0].logprob for details in done.details] == pytest.approx([math.log(0.5)] * 20)
