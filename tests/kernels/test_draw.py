"""The draw itself: its fit to the distribution, its support, and its far tail."""

import itertools

import numpy as np
import pytest
import torch
from scipy import stats

from logitsmith import SamplingParams
from logitsmith.kernels import rng
from tests.kernels import reference
from tests.kernels.strategies import make_row

SEQUENCES, STEPS = 200, 20


def counts(target, row, params):
    """How often each token is drawn, over choices of one seed and over positions."""
    sampler = target.sampler(len(row))
    for choice in range(SEQUENCES):
        sampler.add(choice, params, choice=choice)
    logits = row.to(target.device).expand(SEQUENCES, -1)
    drawn = torch.cat([sampler.step(logits, range(SEQUENCES)).token_ids for _ in range(STEPS)])
    return np.bincount(drawn.tolist(), minlength=len(row))


def fit(observed, probabilities):
    """The p-value of a chi-squared test, with tokens pooled by rank into cells of some 2% each."""
    order = np.argsort(-probabilities, kind="stable")[: np.count_nonzero(probabilities)]
    before = np.cumsum(probabilities[order]) - probabilities[order]
    _, cells = np.unique(np.minimum(before * 50, 49).astype(int), return_inverse=True)
    expected = np.bincount(cells, probabilities[order]) * observed.sum()
    return stats.chisquare(np.bincount(cells, observed[order]), expected).pvalue


@pytest.mark.parametrize(
    ("shape", "fields"),
    [
        ("peaked", {"temperature": 3}),
        ("peaked", {"temperature": 2.5, "top_p": 0.9}),
        ("flat", {"top_p": 0.3}),
        ("tied", {"top_k": 40}),
        ("sparse", {"temperature": 2, "min_p": 0.02}),
        ("flat", {"typical_p": 0.4}),
    ],
    ids=str,
)
def test_draws_fit_the_distribution(target, shape, fields):
    row, params = make_row(shape, 700, np.random.default_rng(2)), SamplingParams(seed=11, **fields)
    final = reference.expect(row, params).final
    observed = counts(target, row, params)
    assert not observed[~final.support].any()
    assert fit(observed, final.probabilities) > 1e-3
    assert fit(observed, reference.Distribution(final.logits, final.temperature / 2).probabilities) < 1e-3


def test_the_xtc_coin_is_fair_and_apart_from_the_draw(target):
    probabilities = np.array([0.5, 0.3, 0.12, 0.08])
    params = SamplingParams(seed=3, xtc_probability=0.4, xtc_threshold=0.2)
    observed = counts(target, torch.tensor(probabilities).log().float(), params)
    assert fit(observed, 0.6 * probabilities + 0.4 * np.array([0, 0.6, 0.24, 0.16])) > 1e-3


def seed_for(uniform):
    """A seed whose first draw is `uniform`, found by running the generator backwards."""

    def unshift(bits, by):
        return bits ^ bits >> by ^ bits >> 2 * by

    def unmix(bits):
        bits = unshift(bits % 2**64, 31) * pow(rng.MIX_2, -1, 2**64) % 2**64
        return unshift(unshift(bits, 27) * pow(rng.MIX_1, -1, 2**64) % 2**64, 30)

    key = unmix(int(uniform * 2**53) << 11) ^ rng.mix(rng.GOLDEN)
    seed = (unmix(unmix(key) - rng.GOLDEN) - rng.GOLDEN + 2**63) % 2**64 - 2**63
    assert rng.uniform(rng.stream_key(seed, 0), 0, rng.DRAW_LANE) == int(uniform * 2**53) / 2**53
    return seed


def drawn_at(target, row, uniforms, **fields):
    sampler = target.sampler(len(row))
    for index, uniform in enumerate(uniforms):
        sampler.add(index, SamplingParams(seed=seed_for(uniform), **fields))
    return sampler.step(target.tensor([row] * len(uniforms)), range(len(uniforms))).token_ids.tolist()


HIGHEST = 1 - 2**-53


def test_the_generators_extremes_never_give_a_masked_token(target):
    assert set(drawn_at(target, [0, -np.inf, -60], [0, HIGHEST])) <= {0, 2}


@pytest.mark.parametrize("fields", [{}, {"top_k": 3}, {"top_p": 0.999}, {"min_p": 0.01}], ids=str)
def test_the_generators_extremes_give_the_first_and_last_survivor(target, fields):
    row = np.full(5000, -50.0 if fields else -np.inf)
    row[[130, 2500, 4870]] = [0.1, 0.7, 0.3]
    assert drawn_at(target, row, [0, HIGHEST], **fields) == [130, 4870]


@pytest.mark.parametrize("head", [0, 10_000, 19_999])
def test_the_far_tail_keeps_its_mass(target, head):
    """Each tail token holds 1e-10: far less than float32 can add to the head's mass, or than 24 bits can draw."""
    row = np.full(20_000, np.log(1e-10))
    row[head] = 0
    totals = np.cumsum(reference.Distribution(row.astype(np.float32).astype(float)).probabilities)
    tail = [token for token in (300, 7000, 13_000, 19_700) if abs(token - head) > 256]
    drawn = drawn_at(target, row, [(totals[token - 1] + totals[token]) / 2 for token in tail])
    assert drawn == pytest.approx(tail, abs=2)


def test_streams_of_neighbouring_seeds_choices_and_positions_are_independent():
    grid = np.array(
        [
            rng.uniform(rng.stream_key(seed, choice), at, 0)
            for seed, choice, at in itertools.product(range(24), repeat=3)
        ]
    ).reshape(24, 24, 24)
    assert len(np.unique(grid)) == grid.size
    assert stats.kstest(grid.ravel(), "uniform").pvalue > 1e-3
    for axis in range(3):
        assert stats.pearsonr(grid.ravel(), np.roll(grid, 1, axis).ravel()).pvalue > 1e-3
