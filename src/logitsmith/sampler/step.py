"""The result of one step."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from logitsmith.contracts import TokenDetail
from logitsmith.kernels.backend import Array, Outcome
from logitsmith.kernels.layout import NONE, Value
from logitsmith.sampler.pipeline.inputs import Gathered


def _copy(array: Array) -> torch.Tensor:
    """A tensor that the caller may change, as by padding the failed rows, with no effect on `errors` or `detail`."""
    return torch.from_numpy(array.copy()) if isinstance(array, np.ndarray) else array.clone()


def _column(column: Value, doc: str) -> Any:
    return property(lambda self: _copy(self._outcome.values[:, column]), doc=doc)


class Step:
    """Tokens and their details, one for each row. It owns its data, and outlives the logits.

    Tensors are on the logits' device, and reading them does not wait for it; `errors` and `detail` may. The float64
    [rows] tensors hold NaN where a row did not ask for the value, or failed.
    """

    __slots__ = ("_gathered", "_host", "_outcome", "_settle", "token_ids")

    def __init__(self, gathered: Gathered, outcome: Outcome) -> None:
        self._gathered, self._outcome = gathered, outcome
        self._host: Outcome | None = None
        self._settle: Callable[[], None] | None = None  # set while the step's commit has yet to reach the host
        # int64 [rows]; -1 for a row that failed
        self.token_ids: torch.Tensor = _copy(outcome.tokens)

    logprobs = _column(Value.LOGPROB, "Each chosen token's logprob.")
    ranks = _column(Value.RANK, "Each chosen token's rank, from 1.")
    logits = _column(Value.LOGIT, "Each chosen token's raw logit.")
    entropy = _column(Value.ENTROPY, "The entropy of each row's raw logits, in nats.")
    log_z = _column(Value.LOG_Z, "logsumexp of each row's raw logits.")
    log_z_temperature = _column(Value.LOG_Z_TEMPERATURE, "logsumexp of each row's raw logits over its temperature.")

    @property
    def top_token_ids(self) -> torch.Tensor:
        """int64 [rows, the largest `logprobs`]: the likeliest tokens, padded with -1."""
        return _copy(self._outcome.top_tokens)

    @property
    def top_logprobs(self) -> torch.Tensor:
        """The logprobs of `top_token_ids`, padded with minus infinity."""
        return _copy(self._outcome.top_logprobs)

    @property
    def errors(self) -> dict[Hashable, str]:
        """The cause for each request that has a failed row."""
        host, errors = self._settled(), dict[Hashable, str]()
        for row in np.flatnonzero(np.asarray(host.tokens) == NONE).tolist():
            errors.setdefault(self._gathered.sequences[row].id, self._cause(row))
        return errors

    def detail(self, row: int) -> TokenDetail:
        """What the row's request asked to know of its token."""
        row = range(len(self.token_ids))[row]
        return token_detail(self._settled(), row, dict(self._gathered.notes.get(row, ())))

    def _cause(self, row: int) -> str:
        return self._gathered.cause(row, int(self._on_host().status[row]))

    def _void(self, row: int, cause: str) -> None:
        """Fail a row after its draw."""
        self._gathered.fail(row, cause)
        self.token_ids[row] = NONE
        for outcome in (self._outcome, self._on_host()):
            outcome.tokens[row] = outcome.top_tokens[row] = NONE
            outcome.values[row], outcome.top_logprobs[row] = np.nan, -np.inf

    def _settled(self) -> Outcome:
        if self._settle:
            self._settle()
        return self._on_host()

    def _on_host(self) -> Outcome:
        if self._host is None:
            self._host = on_host(self._outcome)
        return self._host


def on_host(outcome: Outcome) -> Outcome:
    return outcome if isinstance(outcome.tokens, np.ndarray) else Outcome(*map(_numpy, outcome))


def token_detail(host: Outcome, row: int, notes: dict[str, Any]) -> TokenDetail:
    token = int(host.tokens[row])
    if token == NONE:
        return TokenDetail(NONE)
    logprob, rank, logit, entropy, log_z, scaled = (None if v != v else v for v in host.values[row].tolist())
    top = None
    if rank is not None:
        pairs = zip(host.top_tokens[row].tolist(), host.top_logprobs[row].tolist(), strict=True)
        rank, top = int(rank), {token_id: value for token_id, value in pairs if token_id != NONE}
    return TokenDetail(token, logprob, rank, top, logit, entropy, log_z, scaled, notes)


def _numpy(array: Array) -> NDArray[Any]:
    return array if isinstance(array, np.ndarray) else array.cpu().numpy()
