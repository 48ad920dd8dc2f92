"""What sinks are given and readers return."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from logitsmith.contracts import TokenDetail

STATS = ("logit", "entropy", "log_z", "log_z_temperature")  # what `stats` reports of each token
UNKNOWN = -1  # in place of a token id


@dataclass(frozen=True, slots=True, eq=False)
class Trace:
    """Consecutive records of one choice. Each array has one item for each token; NaN or -1 where it is not known."""

    req_id: str
    choice: int
    start: int  # the first record's position in the output
    token_ids: NDArray[np.int64]
    logit: NDArray[np.float64]
    entropy: NDArray[np.float64]
    log_z: NDArray[np.float64]
    log_z_temperature: NDArray[np.float64]

    def __len__(self) -> int:
        return len(self.token_ids)


@dataclass(frozen=True, slots=True, eq=False)
class Update:
    """Tells a sink to keep the first `kept` records of a run, and to put `records` in place of any others.

    It may come again after a failure. One with no records ends a run or cuts it short.
    """

    run: str  # unique to one generation of one choice, whereas a `req_id` may be used again
    kept: int
    records: Trace


@dataclass(frozen=True, slots=True, eq=False)
class DetailedUpdate(Update):
    """What every sink is really given. The added fields are for the built-in sinks, and are not public."""

    flags: frozenset[str]  # which of "normalization_constants" and "entropy" the request turned on
    rewound: bool  # the run was once longer than it now is
    superseded: bool  # a newer run has the same `req_id` and choice


class Sink(Protocol):
    """A place for records. One thread calls it, which is not the sampler's, so it may block."""

    def write(self, updates: Sequence[Update]) -> Mapping[int, str] | None:
        """Store the updates, or raise to have them sent again.

        Return None. Only the built-in sinks refuse single updates, by returning the cause for each index: such a run is
        sent once more from its first record, and is lost if that is refused too.
        """

    def close(self) -> None: ...


def finite_or_none(value: float | None) -> float | None:
    """JSON has no NaN or infinity, and a tiny temperature can take a normaliser past the largest float."""
    return value if value is not None and math.isfinite(value) else None


def stats_json(detail: "TokenDetail") -> dict[str, float | None]:
    return {name: finite_or_none(getattr(detail, name)) for name in STATS}


def trace_of(req_id: str, choice: int, start: int, rows: NDArray[np.float64]) -> Trace:
    """`rows` is [records, 5]: the token id, then STATS."""
    tokens, *stats = rows.reshape(-1, 1 + len(STATS)).T.copy()
    return Trace(req_id, choice, start, tokens.astype(np.int64), *stats)
