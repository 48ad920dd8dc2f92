"""Commits plain steps with no Python for each row: the slots count the tokens now, and the outputs get them later."""

from array import array

import numpy as np
from numpy.typing import NDArray

from logitsmith.kernels.layout import NONE
from logitsmith.kernels.state import State
from logitsmith.sampler.pipeline.layout import RowLayout

MAX_STEPS = 32  # which keeps each flush short


class Backlog:
    """The steps of one layout that its sequences' outputs lack. Call `flush` before reading or changing a sequence."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.layout: RowLayout | None = None  # None while the outputs are up to date
        self._lengths: list[int] = []  # of the outputs, before these steps
        self._steps: list[list[int]] = []

    def open(self, layout: RowLayout) -> bool:
        """Get ready for the layout's steps. False if any of its sequences needs Python at a step."""
        self.flush()
        if not layout.is_kernel_only or any([each.needs_after_append for each in layout.owners]):  # noqa: C419 (faster)
            return False
        self._lengths, self._steps = [len(each.output) for each in layout.owners], []
        self.layout = layout
        return True

    def commit(self, layout: RowLayout, tokens: NDArray[np.int64]) -> bool:
        """Commit one token for each row of the open layout. False, with nothing committed, if a row has none."""
        step = tokens.tolist()
        if NONE in step:
            return False
        try:
            self._state.tally(layout.slots, tokens)
            self._steps.append(step)
        except BaseException:  # as on Ctrl-C: some slots may have counted a token that no output will get
            self.flush()
            for sequence in layout.owners:
                sequence.rebuild()
            raise
        if len(self._steps) >= MAX_STEPS:
            self.flush()
        return True

    def flush(self) -> None:
        """Running it again after an interrupt does no harm."""
        if self.layout and self._steps:
            columns = zip(*self._steps, strict=True)
            for sequence, length, tokens in zip(self.layout.owners, self._lengths, columns, strict=True):
                sequence.output[length:] = array("i", tokens)
        self.layout = None
