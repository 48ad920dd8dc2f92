"""Made-up logits, for calls whose real ones are gone. They differ in the ways that processors commonly look for."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

_MAX_PEAKS = 32
_PEAK = 30.0


class StandIns:
    """Rows like `like`: a flat one, noisy ones, the `real` ones, and one that is sure of each of `tokens`.

    Each call makes a new row.
    """

    def __init__(self, like: torch.Tensor, tokens: Iterable[int], real: Iterable[torch.Tensor]) -> None:
        import torch

        self._noise = torch.randn(len(like), generator=torch.Generator().manual_seed(0)).to(like)
        self._rows = [self._noise * scale for scale in (0.0, 2.0, -6.0)]
        self._rows += (row.to(like) for row in real if row.shape == like.shape)
        self._peaks = list(islice(dict.fromkeys(token for token in tokens if 0 <= token < len(like)), _MAX_PEAKS))

    def __len__(self) -> int:
        return len(self._rows) + len(self._peaks)

    def row(self, index: int) -> torch.Tensor:
        """The indices go round."""
        index %= len(self)
        if index < len(self._rows):
            return self._rows[index].clone()
        return self.sure_of(self._peaks[index - len(self._rows)])

    def sure_of(self, token: int) -> torch.Tensor:
        row = self._noise.clone()
        row[token] = _PEAK
        return row
