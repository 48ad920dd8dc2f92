"""A model small enough to enumerate, an engine for it in plain Python, and the test of a distribution."""

import functools
import math
import random
from collections import Counter

from scipy.stats import chisquare

from logitsmith import SamplingParams, Vocabulary
from logitsmith.search import Path, Sample, Search, Token, proposal

EOS, A, B = range(3)
LENGTH = 4
VOCABULARY = Vocabulary(3, eos_token_ids=[EOS])


@functools.cache
def model(output):
    rng = random.Random(f"toy {output}")
    weights = [rng.uniform(0.1, 0.4), rng.uniform(0.2, 1), rng.uniform(0.2, 1)]
    return [weight / sum(weights) for weight in weights]


def anything(output):
    return [EOS, A, B]


def grammar(output):
    """It starts with a letter, and may end only after B. A, B, A leads nowhere, and B never follows B."""
    if output == (A, B, A):
        return []
    return [EOS, A] if output[-1:] == (B,) else [A, B]


@functools.cache
def proposed(output, rule, temperature):
    weights = {token: model(output)[token] ** (1 / temperature) for token in rule(output)}
    return {token: weight / sum(weights.values()) for token, weight in weights.items()}


def outputs(rule, start=()):
    if len(start) == LENGTH or start[-1:] == (EOS,):
        return [start]
    return [output for token in rule(start) for output in outputs(rule, (*start, token))]


def p(output):
    return math.prod(model(output[:at])[token] for at, token in enumerate(output))


def q(output, rule, temperature=1):
    return math.prod(proposed(output[:at], rule, temperature)[token] for at, token in enumerate(output))


def entropy(output):
    return -sum(chance * math.log(chance) for chance in model(output))


def sample(job, rule, temperature):
    rng, tokens, output = random.Random(job.seed), job.path.tokens, tuple(job.path.token_ids)
    while len(output) < job.length and output[-1:] != (EOS,):
        if not (chances := proposed(output, rule, temperature)):
            return Path(tokens, dead_end="no token is left")
        (token,) = rng.choices(list(chances), chances.values())
        tokens += (Token(token, math.log(model(output)[token]), math.log(chances[token]), entropy(output)),)
        output += (token,)
    return Path(tokens, has_stopped=output[-1] == EOS)


def expand(job, rule):
    output = tuple(job.path.token_ids)
    tokens = [Token(token, math.log(model(output)[token])) for token in rule(output)]
    return Path(job.path.tokens, candidates=tuple(tokens), dead_end=None if tokens else "no token is left")


def search(rule, **fields):
    params = proposal(SamplingParams(**fields))
    running = Search(params, VOCABULARY, (), LENGTH, seed=0)
    while jobs := running.jobs:
        running.answer(
            [sample(job, rule, params.temperature) if isinstance(job, Sample) else expand(job, rule) for job in jobs]
        )
    return running.found


def fit(drawn, weights):
    """The p-value of the drawn outputs under these weights. Rare outputs are pooled."""
    counts, scale = Counter(drawn), len(drawn) / sum(weights.values())
    assert counts.keys() <= weights.keys()
    cells = [[0, 0.0]]
    for output in sorted(weights, key=weights.get):
        if cells[-1][1] >= 8:
            cells.append([0, 0.0])
        cells[-1][0] += counts[output]
        cells[-1][1] += weights[output] * scale
    return chisquare(*zip(*cells, strict=True)).pvalue
