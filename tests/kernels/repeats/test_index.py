import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logitsmith.kernels import bitmask
from logitsmith.kernels.repeats import RepeatIndex, index, trees
from tests.processors.repeats import repeat_lengths, texts

EVERYTHING = 2**31 - 1


@pytest.fixture(autouse=True)
def seeded_salt(monkeypatch):
    monkeypatch.setattr(index.random, "SystemRandom", lambda: random.Random(0))


class Checked:
    """An index, and the plain list that it must agree with."""

    def __init__(self, tokens, shortest, longest, window, spared=()):
        self.tokens, self.rule = list(tokens), (shortest, longest, window, spared)
        mask = bitmask.from_ids(list(spared), 2**16)
        self.index = RepeatIndex(tokens, shortest=shortest, longest=longest, window=window, spared=mask)

    def append(self, tokens):
        self.tokens += tokens
        for token in tokens:
            self.index.append(token)

    def drop(self, count):
        del self.tokens[max(len(self.tokens) - count, 0) :]
        self.index.truncate(len(self.tokens))

    def check(self, limit=EVERYTHING):
        shortest, longest, window, spared = self.rule
        capped = {token: min(length, longest, limit) for token, length in repeat_lengths(self.tokens, window).items()}
        expected = [(token, length) for token, length in capped.items() if length >= shortest and token not in spared]
        assert sorted(zip(*self.index.extensions(limit), strict=True)) == sorted(expected)


@settings(max_examples=250)
@given(
    prompt=texts(3),
    moves=st.lists(st.tuples(texts(3, max_pieces=2), st.integers(0, 12), st.integers(0, 20)), max_size=10),
    shortest=st.integers(0, 4),
    beyond=st.sampled_from([0, 1, 3, 1000]),
    window=st.integers(1, 30) | st.just(EVERYTHING),
    spared=st.sets(st.integers(0, 2), max_size=1),
)
def test_agrees_with_brute_force(prompt, moves, shortest, beyond, window, spared):
    checked = Checked(prompt, shortest, shortest + beyond, window, spared)
    checked.check()
    for tokens, dropped, limit in moves:
        checked.append(tokens)
        checked.check(limit)
        checked.drop(dropped)
        checked.check()


@pytest.mark.parametrize("window", [40, 700, EVERYTHING])
@pytest.mark.parametrize(("alphabet", "shortest", "longest"), [(2, 1, 6), (2, 2, 999), (40, 0, 0), (40, 1, 160)])
def test_agrees_through_growth_and_deep_rollbacks(alphabet, shortest, longest, window):
    draw = random.Random(window)
    checked = Checked(draw.choices(range(alphabet), k=600), shortest, longest, window)
    for _ in range(120):
        checked.append(draw.choices(range(alphabet), k=draw.randrange(60)))
        checked.check()
        checked.drop(draw.choice([0, 1, 5, 20] * 8 + [400]))
        checked.check()


def test_contexts_that_hash_alike_are_told_apart():
    word = [position.bit_count() % 2 for position in range(256)]  # Thue-Morse: it collides for every salt
    opposite = [1 - token for token in word]
    checked = Checked([*word, 7, *opposite, 8, *word], 256, 256, EVERYTHING)
    assert checked.index.extensions(256) == ([7], [256])
    hashes = checked.index._arrays[2]["hash"]
    assert hashes[256] == hashes[513]


def test_memory_follows_the_window():
    checked = Checked(range(30_000), 2, 160, 100)
    checked.append(list(range(5_000)))
    assert len(checked.index._arrays[2]) < 1_000


def test_trees_stay_shallow_when_the_text_counts_upwards():
    checked = Checked([token for number in range(10, 5_010) for token in (number, 1, 2, 3)], 2, 160, EVERYTHING)
    checked.index.extensions(160)
    children = checked.index._arrays[3].reshape(-1, 2)
    level, depth = np.array([len(checked.tokens) - 1]), 0
    while len(level := level[level != trees.NOWHERE]):
        level, depth = children[level].ravel(), depth + 1
    assert 12 < depth < 500  # of 5,000 positions
