"""What a step returns."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from logitsmith.contracts import TokenDetail
from logitsmith.contracts.detail import new_detail, packed_tops
from logitsmith.kernels.backend import Array, Outcome
from logitsmith.kernels.layout import NONE, Status, Value

_REPORTED = np.array([column for column in Value if column != Value.SAMPLED_LOGPROB])  # in `TokenDetail`'s order


@dataclass(frozen=True, slots=True, eq=False)
class Processed:
    """What `Sampler.process` returns."""

    logits: torch.Tensor  # float32 [rows, vocab], and the caller's own; all minus infinity in a row that failed
    row_errors: dict[int, str]  # the cause for each such row
    # The rows with one token left, the one that `step` would draw: their processors observe it or set a parameter.
    drawn_rows: list[int]
    row_stops: dict[int, str]  # as in `Step`


class PendingProcessed(Processed):
    """From a device. Reading `row_errors` waits for it, and reading the other fields does not."""

    __slots__ = ("_find_errors",)
    _find_errors: Callable[[], dict[int, str]]

    @classmethod
    def of(cls, known: Processed, find_errors: Callable[[], dict[int, str]]) -> Processed:
        pending = cls(known.logits, {}, known.drawn_rows, known.row_stops)
        object.__delattr__(pending, "row_errors")
        object.__setattr__(pending, "_find_errors", find_errors)
        return pending

    def __getattr__(self, name: str) -> dict[int, str]:
        if name != "row_errors":
            raise AttributeError(name)
        object.__setattr__(self, name, self._find_errors())
        object.__delattr__(self, "_find_errors")  # it holds the sequences
        return self.row_errors


class Stop(NamedTuple):
    row: int
    request_id: Hashable
    reason: str


class StepResult(NamedTuple):
    """All that is known of a step once it is on the host and committed."""

    outcome: Outcome  # as NumPy arrays
    notes: dict[int, dict[str, Any]]  # by row
    row_errors: dict[int, str]
    errors: dict[Hashable, str]  # by request id
    withdrawn: list[int]  # failed rows that had a token: an `accept` raised, or an earlier step on the device failed
    stops: list[Stop]
    sampling_masks: Mapping[int, Any]  # packed, by row


def blank(outcome: Outcome, rows: list[int]) -> None:
    """Make these rows look as the kernel leaves a row that fails."""
    outcome.status[rows] = Status.SKIPPED
    outcome.tokens[rows] = outcome.top_tokens[rows] = NONE
    outcome.values[rows], outcome.top_logprobs[rows] = np.nan, -np.inf


def _copy(array: Array) -> torch.Tensor:
    """A tensor that the caller may change, as by padding the failed rows, with no effect on `errors` or `detail`."""
    return torch.from_numpy(array.copy()) if isinstance(array, np.ndarray) else array.clone()


def _column(column: Value, doc: str) -> Any:
    return property(lambda self: _copy(self._outcome.values[:, column]), doc=doc)


class Step:
    """Tokens and their details, one for each row. It owns its data, and outlives the logits.

    Tensors are on the logits' device, and reading them does not wait for it; `errors` and `detail` may. After that
    wait, a token that a processor did not accept reads -1. The float64 [rows] tensors hold NaN where a row did not ask
    for the value, or failed.
    """

    __slots__ = ("_details", "_may_stop", "_outcome", "_result", "token_ids")

    def __init__(self, outcome: Outcome, result: StepResult | Callable[[], StepResult], may_stop: bool = True) -> None:
        """On a device the result is not yet known, and comes as a function that waits for it."""
        self._outcome, self._result, self._may_stop = outcome, result, may_stop
        self._details: _Details | None = None
        self.token_ids: torch.Tensor = _copy(outcome.tokens)  # int64 [rows]; -1 for a row that failed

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
        return dict(self._wait().errors)

    @property
    def row_errors(self) -> dict[int, str]:
        """The cause for each failed row. With drafts, a request has several rows and only some may fail."""
        return dict(self._wait().row_errors)

    @property
    def stopped(self) -> dict[Hashable, str]:
        """The reason for each request that a processor has ended with this token. Removing it is up to the caller."""
        return {stop.request_id: stop.reason for stop in reversed(self._stops())}  # of several rows, the first wins

    @property
    def row_stops(self) -> dict[int, str]:
        """The same reasons by row. With drafts, a row counts only if each draft before it was the token drawn."""
        return {stop.row: stop.reason for stop in self._stops()}

    def _stops(self) -> list[Stop]:
        return self._wait().stops if self._may_stop else []

    def detail(self, row: int) -> TokenDetail:
        """What the row's request asked to know of its token."""
        if self._details is None:
            self._details = _Details(self._wait())
        return self._details.of_row(row)

    def _wait(self) -> StepResult:
        if not isinstance(self._result, StepResult):
            self._result = self._result()
            if rows := self._result.withdrawn:
                with torch.inference_mode():  # the tensors may have been made in this mode
                    blank(self._outcome, rows)
                    self.token_ids[rows] = NONE
        return self._result


class _Details:
    """A step's results as Python values. All rows are converted together, since each call of NumPy is slow."""

    __slots__ = ("_masks", "_notes", "_rows", "_tokens", "_tops", "_values")

    def __init__(self, result: StepResult) -> None:
        outcome: Any = result.outcome
        self._notes, self._masks = result.notes, result.sampling_masks
        self._tokens: list[int] = outcome.tokens.tolist()
        self._rows = range(len(self._tokens))
        values = outcome.values[:, _REPORTED]
        objects = values.astype(object)
        objects[np.isnan(values)] = None
        self._values: list[list[Any]] = objects.tolist()
        has_tops = outcome.top_tokens.size > 0
        self._tops = packed_tops(outcome.top_tokens, outcome.top_logprobs) if has_tops else [b""] * len(self._rows)

    def of_row(self, row: int) -> TokenDetail:
        row = self._rows[row]
        token, values, top = self._tokens[row], self._values[row], None
        if token == NONE:
            return TokenDetail(NONE)
        if (rank := values[1]) is not None:
            values[1], top = int(rank), self._tops[row]
        notes = self._notes.get(row)
        return new_detail(token, values, top, dict(notes) if notes else {}, self._masks.get(row))
