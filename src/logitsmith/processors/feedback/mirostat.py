"""`mirostat`: truncates so as to hold the output's surprise at a target (version 2 of arXiv 2007.14966)."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from logitsmith.contracts import DenseProcessor, DenseRow, DrawnToken, Edits, History
from logitsmith.contracts.processor import survivors_of
from logitsmith.params import SamplingParams
from logitsmith.processors.field_processor import FieldProcessor

# Parameters that act at or after `epsilon_cutoff`, and so keep it from being the last truncation.
_LATE_PARAMETERS = ("epsilon_cutoff", "eta_cutoff", "xtc_probability", "temperature_last")
_ALMOST_ONE = math.nextafter(1, 0)
_LN_2 = math.log(2)


class _Mirostat(FieldProcessor):
    """Its record is mu, the most surprise in bits that the next token may have."""

    name = "mirostat"
    observes_raw = False

    def mu(self, history: History) -> float:
        mu: float | None = history.last_record
        return 2 * history.params.mirostat_tau if mu is None else mu

    def least_probability(self, history: History) -> float:
        mu = self.mu(history)
        least = 2.0**-mu if mu > 0 else 1.0
        return least if least < 1 else _ALMOST_ONE

    def observe_token(self, history: History, token: DrawnToken) -> None:
        error = -token.sampled_logprob / _LN_2 - history.params.mirostat_tau
        token.keep(self.mu(history) - history.params.mirostat_eta * error)


class LateMirostat(_Mirostat, DenseProcessor):
    """Cuts a copy of the row, for a request that has, or may be given, later stages of its own."""

    after_truncation = True

    @classmethod
    def config_from(cls, params: SamplingParams) -> dict[str, Any] | None:
        return {} if params.mirostat and _has_late_parameters(params) else None

    @classmethod
    def apply(cls, logits: torch.Tensor, rows: Sequence[DenseRow]) -> None:
        for row, owner in zip(logits, rows, strict=True):
            values = row[left := survivors_of(owner)]
            is_unlikely = values.softmax(0) < owner.processor.least_probability(owner.history)
            row[left] = values.masked_fill(is_unlikely & (values < values.max()), -math.inf)


class Mirostat(_Mirostat):
    """The cut is just an `epsilon_cutoff`, so the row stays in the fused pass."""

    beside_plug_in_edits = LateMirostat

    @classmethod
    def config_from(cls, params: SamplingParams) -> dict[str, Any] | None:
        return {} if params.mirostat and not _has_late_parameters(params) else None

    def edit(self, history: History, edits: Edits) -> None:
        edits.set(epsilon_cutoff=self.least_probability(history))


def _has_late_parameters(params: SamplingParams) -> bool:
    return any(getattr(each, name) for each in (params, params.after_thinking) if each for name in _LATE_PARAMETERS)
