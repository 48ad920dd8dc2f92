"""Each method's outputs, against exact enumeration."""

import math
import statistics

import numpy as np
import pytest

from logitsmith import InvalidRequest, SamplingParams
from logitsmith.search import Path, Sample, proposal
from tests.search import toy
from tests.search.toy import LENGTH, anything, fit, grammar, outputs, p, q

TARGETS = [(grammar, 1), (anything, 3), (grammar, 2)]


def target(rule, alpha):
    return {output: p(output) ** alpha for output in outputs(rule)}


def draws(rule, runs, **fields):
    found = [each for seed in range(runs) for each in toy.search(rule, seed=seed, **fields)]
    return [tuple(each.path.token_ids) for each in found]


@pytest.mark.parametrize(("rule", "alpha"), TARGETS)
def test_masking_or_a_low_temperature_alone_misses_the_target(rule, alpha):
    paths = [toy.sample(Sample(Path(), LENGTH, seed), rule, 1 / alpha) for seed in range(1200)]
    drawn = [tuple(path.token_ids) for path in paths if not path.dead_end]
    assert len(set(map(len, drawn))) > 2
    assert fit(drawn, {output: q(output, rule, 1 / alpha) for output in outputs(rule)}) > 1e-3
    assert fit(drawn, target(rule, alpha)) < 1e-9


@pytest.mark.parametrize("block", [1, 3])
@pytest.mark.parametrize(("rule", "alpha"), TARGETS)
def test_smc_draws_from_the_target(rule, alpha, block):
    drawn = draws(rule, 300, n=4, search={"method": "smc", "particles": 96, "alpha": alpha, "block": block})
    assert fit(drawn, target(rule, alpha)) > 1e-3


def mh_kernel(alpha):
    """The exact chance that one move takes each output to each other, by the rule in the manual."""
    every = outputs(anything)
    weight = {output: p(output) ** alpha / q(output, anything, 1 / alpha) for output in every}
    kernel = np.zeros((len(every), len(every)))
    for row, old in enumerate(every):
        for cut in range(len(old)):
            for new in outputs(anything, old[:cut]):
                proposed = q(new, anything, 1 / alpha) / q(old[:cut], anything, 1 / alpha) / len(old)
                accepted = min(weight[new] / weight[old] * len(old) / len(new), 1)
                kernel[row, every.index(new)] += proposed * accepted
                kernel[row, row] += proposed * (1 - accepted)
    return kernel


@pytest.mark.parametrize("moves", [1, 4])
def test_mh_makes_exactly_the_moves_that_leave_the_target_as_it_is(moves):
    every, kernel, stationary = outputs(anything), mh_kernel(1.5), np.array([*target(anything, 1.5).values()])
    assert stationary @ kernel == pytest.approx(stationary)
    expected = np.array([q(output, anything, 1 / 1.5) for output in every]) @ np.linalg.matrix_power(kernel, moves)
    drawn = draws(anything, 16, n=250, search={"method": "mh", "alpha": 1.5, "moves": moves})
    assert fit(drawn, dict(zip(every, expected, strict=True))) > 1e-3


@pytest.mark.parametrize(("rule", "alpha", "block", "moves"), [(grammar, 1, 3, 30), (anything, 3, 1, 30)])
def test_mh_draws_from_the_target(rule, alpha, block, moves):
    drawn = draws(rule, 4, n=250, search={"method": "mh", "alpha": alpha, "block": block, "moves": moves})
    assert fit(drawn, target(rule, alpha)) > 1e-3


@pytest.mark.parametrize("search", [{"method": "smc", "particles": 64, "block": 1}, {"method": "mh", "moves": 40}])
def test_the_requests_own_temperature_changes_only_the_proposal(search):
    drawn = draws(anything, 200, n=4, temperature=1.2, search=search | {"alpha": 2})
    assert fit(drawn, target(anything, 2)) > 1e-3


@pytest.mark.parametrize("score", ["logprob", "entropy"])
def test_best_of_gives_the_distribution_of_the_best_of_its_samples(score):
    def merit(output):
        if score == "logprob":
            return math.log(p(output)) / len(output)
        return -statistics.fmean(toy.entropy(output[:at]) for at in range(len(output)))

    def share(compare, output):
        return sum(p(other) for other in outputs(anything) if compare(merit(other), merit(output)))

    def chance(output):  # of outputs that tie, each wins in proportion to its probability
        at_most, below = share(float.__le__, output), share(float.__lt__, output)
        return (at_most**3 - below**3) * p(output) / (at_most - below)

    drawn = draws(anything, 1200, search={"method": "best_of", "samples": 3, "score": score})
    assert fit(drawn, {output: chance(output) for output in outputs(anything)}) > 1e-3
    assert fit(drawn, target(anything, 1)) < 1e-9


@pytest.mark.parametrize("length_penalty", [0, 1])
@pytest.mark.parametrize("rule", [anything, grammar])
def test_a_beam_wider_than_the_tree_finds_the_best_outputs(rule, length_penalty):
    scores = {output: math.log(p(output)) / len(output) ** length_penalty for output in outputs(rule)}
    found = toy.search(rule, n=5, search={"method": "beam", "width": 64, "length_penalty": length_penalty})
    best = sorted(scores, key=scores.get, reverse=True)[:5]
    assert [tuple(each.path.token_ids) for each in found] == best
    assert [each.score for each in found] == pytest.approx([scores[output] for output in best])


@pytest.mark.parametrize("method", ["best_of", "beam", "smc", "mh"])
def test_a_search_that_meets_only_dead_ends_says_so(method):
    found = toy.search(lambda output: [] if output else [toy.A], n=2, search={"method": method})
    assert [each.path.dead_end for each in found] == ["the search found no output: no token is left"] * 2


def test_the_temperature_is_one_over_alpha_unless_the_request_sets_one():
    search = {"method": "mh", "alpha": 4}
    assert proposal(SamplingParams(search=search)).temperature == 0.25
    assert proposal(SamplingParams(search=search, temperature=1)).temperature == 1


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"search": "beam"}, "search: must be an object"),
        ({"search": {"method": "mcts"}}, "search.method: must be one of best_of, beam, smc, mh"),
        ({"search": {"method": ["smc"]}}, "search.method: must be one of"),
        ({"search": {"method": "beam", "alpha": 2}}, "search.alpha: unknown field"),
        ({"search": {"method": "beam", "width": 65}}, "search.width: must be at most 64"),
        ({"search": {"method": "smc", "particles": 1025}}, "search.particles: must be at most 1,024"),
        ({"search": {"method": "smc", "alpha": 0}}, "search.alpha: must be at least"),
        ({"search": {"method": "mh", "moves": 257}}, "search.moves: must be at most"),
        ({"search": {"method": "beam"}, "n": 5}, "n: must be at most the 4 sequences"),
        ({"search": {"method": "smc"}, "max_tokens": 2**17}, "max_tokens: must be at most 65,536 in a search of 16"),
        ({"search": {"method": "smc"}, "xtc_probability": 0.5}, "xtc_probability: must be 0 or 1"),
        ({"search": {"method": "mh"}, "after_thinking": {"xtc_probability": 0.5}}, "xtc_probability: must be 0 or 1"),
        (
            {"search": {"method": "beam"}, "logprobs_mode": "processed"},
            "logprobs_mode: cannot be used with beam search",
        ),
        (
            {"search": {"method": "beam"}, "return_sampling_mask": True},
            "return_sampling_mask: cannot be used with beam search",
        ),
        ({"search": {"method": "beam"}, "mirostat": 2}, "mirostat: cannot be used with beam search"),
        (
            {"search": {"method": "beam"}, "confidence_stop": {"threshold": 1}},
            "confidence_stop: cannot be used with beam search",
        ),
        (
            {"search": {"method": "mh"}, "extra_args": {"req_id": "a"}},
            "extra_args.req_id: cannot be used with a search",
        ),
    ],
)
def test_refusals(fields, message):
    with pytest.raises(InvalidRequest) as caught:
        SamplingParams(**fields)
    assert str(caught.value).startswith(message)
