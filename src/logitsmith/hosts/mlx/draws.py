"""Draws for one sequence whose history mlx-lm may take back.

mlx-lm runs a step ahead of the tokens that it gives out. Under speculation it calls the same hook for the draft model
and the target, with no flag, and also for positions past a rejected draft. But its last call for a position is always
the target's. So no draw is committed, and each replaces the earlier draws from its position on.
"""

import math
from typing import Any

import numpy as np
import torch

from logitsmith.hosts.common.completion import Completion
from logitsmith.hosts.mlx.model import as_tensor
from logitsmith.sampler import Step


class Draws:
    def __init__(self, completion: Completion) -> None:
        self._completion, self._sampler = completion, completion.sampler
        self._model_input = np.array(completion.model_input)
        self._given = np.array(completion.given_ids, np.int64)
        self._start: int | None = None  # where the output begins in the hook's `tokens`
        self._length = 0  # of the output at the last call. It may shrink, but grows by only one token
        self._steps: dict[int, Step] = {}  # the latest for each position that has not been accepted yet

    def output_in(self, tokens: Any) -> np.ndarray:
        """Depending on the path, the hook's `tokens` begin with all of the prompt or only with its end."""
        history = np.asarray(tokens).astype(np.int64)
        if self._start is None:
            self._start = len(history)
        prompt, output = history[: self._start], history[self._start :]
        is_same_prompt = np.array_equal(prompt, self._model_input[-self._start :])
        if not is_same_prompt or len(output) > self._length + 1 or self._completion not in self._sampler:
            raise ValueError("this LogitsAdapter was made for another prompt or call: make one for each request")
        self._length = len(output)
        return output

    def draw(self, output: np.ndarray, logits: Any) -> Step:
        self._sampler.sync(self._completion, np.concatenate([self._given, output]))
        step = self._sampler.step(self._fitted(as_tensor(logits)), [self._completion], commit=False)
        self._steps[len(output)] = step
        return step

    def accept(self, token: int) -> None:
        """Give the completion its next token, which mlx-lm has kept."""
        position = len(self._completion.choice.token_ids)
        step = self._steps.pop(position, None)
        if step is None or not (step.row_errors or step.detail(0).token_id == token):
            raise ValueError(f"token {token} at position {position} is not the one that logitsmith drew")
        self._completion.accept(step, 0)

    def _fitted(self, logits: torch.Tensor) -> torch.Tensor:
        """A draft model may pad its logits to another width than the target's."""
        missing = self._sampler.vocabulary.size - logits.shape[1]
        return torch.nn.functional.pad(logits, (0, missing), value=-math.inf) if missing else logits
