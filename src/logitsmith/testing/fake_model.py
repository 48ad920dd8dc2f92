"""Prompts and logits with no model: noise, leaning towards the tokens that a processor cares about."""

import math
import random
from collections.abc import Hashable, Sequence

import numpy as np
import torch

from logitsmith.contracts import Vocabulary
from logitsmith.contracts.vocabulary import known_tokens

_SCRIPT_LENGTH = 96


class FakeModel:
    """Everything is a function of the seed and a key, so a solo run sees what its request saw in the batch."""

    def __init__(self, vocabulary: Vocabulary, favoured: Sequence[Sequence[int]], seed: int) -> None:
        self._size, self._eos, self._known = vocabulary.size, list(vocabulary.eos_token_ids), known_tokens(vocabulary)
        self._favoured, self._seed = favoured, seed
        # With a few tokens said often, repeats occur even in a large vocabulary.
        self._common = self._random("common").sample(range(self._size), min(self._size, 6))
        self._scripts: dict[Hashable, list[int]] = {}
        self._logits: dict[tuple[Hashable, int], torch.Tensor] = {}

    def prompt(self, key: Hashable) -> list[int]:
        length = self._random("length", key).choice([1, 2, 5, 12])
        return self._script(("prompt", key), length)[:length]

    def drafts(self, key: Hashable, position: int) -> list[int]:
        """Up to three, which are mostly what the request tends to say next and otherwise what it says elsewhere."""
        rng, script = self._random("drafts", key, position), self._script(key)
        ahead = range(position, position + rng.randrange(4))
        return [script[each % len(script)] if rng.random() < 0.75 else rng.choice(script) for each in ahead]

    def logits(self, key: Hashable, position: int) -> torch.Tensor:
        """Not to be changed: every run that asks gets the same tensor."""
        if (key, position) not in self._logits:
            self._logits[key, position] = self._new_logits(key, position)
        return self._logits[key, position]

    def _new_logits(self, key: Hashable, position: int) -> torch.Tensor:
        rng = self._random(key, position)
        spread = rng.choice([0.05, 1.0, 3.0])  # near ties, too, are where a claim of invariance breaks
        values = np.random.default_rng(rng.getrandbits(64)).standard_normal(self._size, np.float32) * spread
        values[self._eos] -= 4
        if rng.random() < 0.85:
            top, script = float(values.max()), self._script(key)
            lead = top + math.log(self._size) + 2
            values[rng.choice(script)] = lead - rng.choice([0.01, 0.5, 3, 6])
            values[script[position % len(script)]] = lead
        if self._known is not None:  # the sampler masks padding, which must not look like a processor's doing
            values[~self._known] = -np.inf
        return torch.from_numpy(values)

    def _script(self, key: Hashable, length: int = _SCRIPT_LENGTH) -> list[int]:
        """What a request tends to say."""
        if key not in self._scripts:
            rng, script = self._random("script", key), self._scripts.setdefault(key, [])
            while len(script) < length:
                if self._favoured and rng.random() < 0.6:
                    script += rng.choice(self._favoured)
                elif len(script) > 3 and rng.random() < 0.25:
                    script += script[rng.randrange(len(script)) :][:4]
                else:
                    script.append(rng.choice(self._common) if rng.random() < 0.6 else rng.randrange(self._size))
        return self._scripts[key]

    def _random(self, *key: Hashable) -> random.Random:
        return random.Random(repr((self._seed, key)))
