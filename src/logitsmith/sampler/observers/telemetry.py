"""Keeps each logged sequence's telemetry equal to its output: one record for each committed token."""

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from logitsmith.kernels.backend import Outcome
from logitsmith.kernels.layout import NONE, Value
from logitsmith.sampler.sequence import Sequence
from logitsmith.telemetry import Telemetry
from logitsmith.telemetry.log import UNMEASURED, Log
from logitsmith.telemetry.records import UNKNOWN
from logitsmith.telemetry.store import LogStore, Receipt
from logitsmith.telemetry.suspended import SuspendedLogs
from logitsmith.telemetry.target import key_of


class _SampledRow(NamedTuple):
    token: int  # the one drawn, or NONE if the row failed
    stats: list[float]  # that token's logit, then the row's entropy and normalisers
    draft: int | None  # the token that the sequence's next row in the step assumed at this position


class TelemetryObserver:
    _store: LogStore  # only a logged sequence reaches it, and no sequence is logged without telemetry

    def __init__(self, telemetry: Telemetry | None) -> None:
        if telemetry is not None:
            self._store = telemetry.logs
        self.logs: dict[Sequence, Log] = {}  # while it is empty, steps need not call `observe_step`
        self._sampled: dict[Sequence, list[_SampledRow]] = {}  # rows of the latest step, until their tokens come
        self._suspended = SuspendedLogs()

    def open(self, sequence: Sequence) -> None:
        """Start the sequence's log if it asks for one, or continue the log that it had before it was removed."""
        target, choice, output = sequence.plan.log_target, sequence.stream.choice, sequence.output
        if target is None:
            return
        log = self._suspended.claim(sequence.id, key_of(target.req_id, choice))
        # A sequence that comes with no output, after records were written, is a new use of the same `req_id`.
        if log is not None and (log.target, log.choice) == (target, choice) and (output or not log.end):
            self.logs[sequence] = log
            self.rewind(sequence, log.agreement(output))
            self.log_new_tokens([sequence])
        else:
            self._store.abandon(log)
            self.logs[sequence] = self._store.open(target, choice, len(output))

    def suspend(self, sequence: Sequence) -> None:
        if (log := self._release(sequence)) is not None:
            self._store.abandon(self._suspended.put(sequence.id, log))

    def finish(self, request_id: Hashable, sequence: Sequence | None) -> Receipt | None:
        log = self._suspended.take(request_id) if sequence is None else self._release(sequence)
        return None if log is None else self._store.finish(log)

    def observe_step(
        self, owners: list[Sequence], drafts: Mapping[Sequence, list[int]], commit: bool, outcome: Outcome
    ) -> None:
        """Log the tokens that the step committed. Keep the other rows' statistics for a later call that commits."""
        tokens, stats, records = outcome.tokens.tolist(), outcome.values[:, Value.LOGIT :].tolist(), []
        for row, sequence in enumerate(owners):
            if (log := self.logs.get(sequence)) is None:
                continue
            if commit and sequence not in drafts:
                self._sampled.pop(sequence, None)
                if len(sequence.output) > log.end:
                    records.append((log, tokens[row], stats[row]))
            elif row == 0 or owners[row - 1] is not sequence:  # its first row
                assumed = enumerate([*drafts.get(sequence, ()), None], start=row)
                self._sampled[sequence] = [_SampledRow(tokens[at], stats[at], draft) for at, draft in assumed]
        if records:
            self._store.append(records)

    def log_new_tokens(self, sequences: Iterable[Sequence]) -> None:
        records = [
            (log, token, self._stats_for(sequence, token))
            for sequence in sequences
            if (log := self.logs.get(sequence)) is not None
            for token in sequence.output[log.end :]
        ]
        if records:
            self._store.append(records)

    def log_last_tokens(self, stats: Mapping[Sequence, list[list[float]]]) -> None:
        """Log the tokens that one call has just added to each logged sequence, given the statistics of each token."""
        records = []
        for sequence, own in stats.items():
            self._sampled.pop(sequence, None)
            log, output = self.logs[sequence], sequence.output
            for position, values in enumerate(own, start=len(output) - len(own)):
                if position >= log.end:
                    records.append((log, output[position], values))
        if records:
            self._store.append(records)

    def log_undrawn(self, sequences: list[Sequence], outcome: Outcome) -> None:
        """Write each row as the record of its sequence's next token, which a host will draw."""
        for sequence, (_, *stats) in zip(sequences, outcome.values[:, Value.LOGIT :].tolist(), strict=True):
            log = self.logs[sequence]
            self._store.cut(log, len(sequence.output))
            self._store.append([(log, UNKNOWN, UNMEASURED if math.isnan(stats[0]) else (math.nan, *stats))])

    def rewind(self, sequence: Sequence, length: int) -> None:
        if (log := self.logs.get(sequence)) is not None:
            self._sampled.pop(sequence, None)
            self._store.cut(log, length)

    def _stats_for(self, sequence: Sequence, token: int) -> tuple[float, ...]:
        if not (rows := self._sampled.pop(sequence, None)) or rows[0].token == NONE:
            return UNMEASURED
        if rows[0].draft == token:  # so the next row was sampled after the right tokens
            self._sampled[sequence] = rows[1:]
        logit, *rest = rows[0].stats
        return (logit if rows[0].token == token else math.nan, *rest)

    def _release(self, sequence: Sequence) -> Log | None:
        self._sampled.pop(sequence, None)
        return self.logs.pop(sequence, None)
