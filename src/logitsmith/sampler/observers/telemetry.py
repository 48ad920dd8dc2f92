"""Keeps each logged sequence's records in step with its output: one for each committed token."""

import dataclasses
import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from logitsmith.kernels.layout import NONE, Value
from logitsmith.params import SamplingParams
from logitsmith.sampler.pipeline.commit import Ledger
from logitsmith.sampler.sequence import Sequence
from logitsmith.sampler.step import Step
from logitsmith.telemetry import Receipt, Telemetry
from logitsmith.telemetry.log import UNMEASURED, Log
from logitsmith.telemetry.records import UNKNOWN
from logitsmith.telemetry.target import key_of, target_of

MAX_PARKED = 4096  # removed sequences whose records are kept, in case they come back


class _Seen(NamedTuple):
    """A row that was sampled but not committed. The rows after it hold if `drafts` are committed."""

    step: Step
    row: int
    drafts: list[int]


class _Parked:
    """The logs of removed sequences, oldest first. One comes back under its id or, in a host without ids, its key."""

    def __init__(self) -> None:
        self._logs: dict[Hashable, Log] = {}
        self._owners: dict[str, Hashable] = {}

    def put(self, request_id: Hashable, log: Log) -> Log | None:
        """Returns the log that makes way for it, if any."""
        evicted = self.take(request_id)
        if len(self._logs) >= MAX_PARKED:
            evicted = self.take(next(iter(self._logs)))
        self._logs[request_id] = log
        if not log.superseded:
            self._owners[log.key] = request_id
        return evicted

    def claim(self, request_id: Hashable, key: str) -> Log | None:
        if (own := self._logs.get(request_id)) is not None and own.key == key:
            return self.take(request_id)
        return self.take(self._owners[key]) if key in self._owners else None

    def take(self, request_id: Hashable) -> Log | None:
        log = self._logs.pop(request_id, None)
        if log is not None and log.key in self._owners and self._owners[log.key] == request_id:
            del self._owners[log.key]
        return log


class Recorder:
    """It is told of steps only while `logs` holds something."""

    def __init__(self, telemetry: Telemetry | None, ledger: Ledger) -> None:
        self._given, self._ledger = telemetry, ledger
        self.logs: dict[Sequence, Log] = {}
        self._seen: dict[Sequence, _Seen] = {}
        self._parked = _Parked()

    @property
    def _telemetry(self) -> Telemetry:
        assert self._given is not None
        return self._given

    def check(self, params: SamplingParams) -> None:
        if self._given is not None and isinstance(params, SamplingParams):
            target_of(params.extra_args)

    def open(self, sequence: Sequence) -> None:
        """Start or resume the log of a sequence that asks for one. Call it before the sequence takes a slot."""
        if self._given is None or (target := target_of(sequence.params.extra_args)) is None:
            return
        log = self._parked.claim(sequence.id, key_of(target.req_id, sequence.choice))
        same = log is not None and (log.target, log.choice) == (target, sequence.choice)
        if log is not None and same and (sequence.output or not log.end):  # with no output, it is a new use of the key
            self._resume(log, sequence)
        else:
            self._telemetry._abandon(log)
            log = self._telemetry._open(target, sequence.choice, len(sequence.output))
        settings = sequence.plan.settings.copy()
        settings["stats"] = True
        sequence.plan = dataclasses.replace(sequence.plan, settings=settings)
        self.logs[sequence], self._ledger.on_commit = log, self._committed

    def park(self, sequence: Sequence) -> None:
        if (log := self._release(sequence)) is not None:
            self._telemetry._abandon(self._parked.put(sequence.id, log))

    def finish(self, request_id: Hashable, sequence: Sequence | None) -> Receipt | None:
        log = self._parked.take(request_id) if sequence is None else self._release(sequence)
        return None if log is None else self._telemetry._finish(log)

    def note(self, step: Step, drafts: dict[Hashable, list[int]], *, committed: bool) -> None:
        """Keep the rows that a step leaves uncommitted, whose numbers a later `commit` will need."""
        if committed and not drafts and not self._seen:
            return
        for row, sequence in reversed(list(enumerate(step._gathered.sequences))):
            if sequence in self.logs and (sequence.id in drafts or not committed):
                self._seen[sequence] = _Seen(step, row, drafts.get(sequence.id, []))
            else:
                self._seen.pop(sequence, None)

    def catch_up(self, sequences: Iterable[Sequence]) -> None:
        """Log the tokens that the caller has committed."""
        for sequence in sequences:
            if (log := self.logs.get(sequence)) is not None:
                tokens = sequence.output[log.end :]
                self._telemetry._append([(log, token, self._stats(sequence, token)) for token in tokens])

    def rewound(self, sequence: Sequence) -> None:
        if (log := self.logs.get(sequence)) is not None:
            self._seen.pop(sequence, None)
            self._telemetry._cut(log, len(sequence.output))

    def ahead(self, step: Step) -> None:
        """Log each row as its sequence's next token, which a host will draw."""
        for sequence, stats in zip(step._gathered.sequences, _all_stats(step), strict=True):
            log = self.logs[sequence]
            self._telemetry._cut(log, len(sequence.output))
            known = not math.isnan(stats[1])
            self._telemetry._append([(log, UNKNOWN, (math.nan, *stats[1:]) if known else UNMEASURED)])

    def _committed(self, step: Step, rows: list[int] | None) -> None:
        sequences = step._gathered.sequences
        logged = [row for row in (range(len(sequences)) if rows is None else rows) if sequences[row] in self.logs]
        if not logged:
            return
        tokens, stats = step._on_host().tokens.tolist(), _all_stats(step)
        self._telemetry._append((self.logs[sequences[r]], tokens[r], stats[r]) for r in logged if tokens[r] != NONE)

    def _stats(self, sequence: Sequence, token: int) -> tuple[float, ...]:
        if (seen := self._seen.pop(sequence, None)) is None:
            return UNMEASURED
        if seen.drafts[:1] == [token]:
            self._seen[sequence] = _Seen(seen.step, seen.row + 1, seen.drafts[1:])
        host = seen.step._on_host()
        logit, *rest = host.values[seen.row, Value.LOGIT :].tolist()
        drawn = host.tokens[seen.row]
        return UNMEASURED if drawn == NONE else (logit if drawn == token else math.nan, *rest)

    def _resume(self, log: Log, sequence: Sequence) -> None:
        self._telemetry._cut(log, log.agreement(sequence.output))
        self._telemetry._append((log, token, UNMEASURED) for token in sequence.output[log.end :])

    def _release(self, sequence: Sequence) -> Log | None:
        self._seen.pop(sequence, None)
        log = self.logs.pop(sequence, None)
        if not self.logs:
            self._ledger.on_commit = None
        return log


def _all_stats(step: Step) -> list[list[float]]:
    return list(step._on_host().values[:, Value.LOGIT :].tolist())
