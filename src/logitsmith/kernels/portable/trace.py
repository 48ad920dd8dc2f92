"""One row, taken through the rules one at a time."""

from collections.abc import Iterator
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from logitsmith.kernels.backend import Rows
from logitsmith.kernels.layout import Stage
from logitsmith.kernels.portable.batch import Batch
from logitsmith.kernels.portable.stages import RULES
from logitsmith.kernels.state import State

_ROW = np.ones(1, np.bool_)


class Trace:
    """A host copy of [vocab] logits under a slot's settings. It changes neither them nor the state.

    It knows nothing of processors: the caller puts their work in with `replace`, before the first rule or after the
    penalties.
    """

    def __init__(self, logits: Tensor, state: State, slot: int, *, may_stop: bool = False) -> None:
        self._batch = Batch(logits[None].cpu(), state, Rows(np.array([slot])), np.array([0]))
        self._batch.extras["may_stop"] = may_stop
        self._rules = list(RULES)

    @property
    def logits(self) -> Tensor:
        """A float32 copy, not divided by the temperature."""
        return self._batch.logits[0].clone()

    @property
    def temperature(self) -> float:
        return float(self._batch.temperature)

    def probabilities(self) -> Tensor:
        return self._batch.probabilities()[0]

    def replace(self, logits: Tensor) -> None:
        self._batch.logits[0] = logits

    def scale(self) -> None:
        """Divide the logits by the temperature, as for a processor that runs after it."""
        self._batch.logits = self._batch.scaled()
        self._batch.temperature = torch.ones_like(self._batch.temperature)

    def advance(self, until: Stage, *, before: str | None = None) -> Iterator[str]:
        """Go on to `until`, or to the rule named `before`, and yield the name of each rule once it is applied."""
        for rule in list(takewhile(lambda rule: rule.before <= until and rule.name != before, self._rules)):
            del self._rules[0]
            if rule.asks(self._batch)[0]:
                rule.apply(self._batch, _ROW)
                yield rule.name
