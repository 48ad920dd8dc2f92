"""Telemetry from an operator's settings, which have the same names on the command line and in a host."""

import os

from logitsmith import defaults
from logitsmith.telemetry.jsonl import JsonLinesSink
from logitsmith.telemetry.normaliser_log import ValkeySink
from logitsmith.telemetry.records import Sink
from logitsmith.telemetry.telemetry import Telemetry


def configured(
    *,
    valkey_url: str | None = None,
    valkey_prefix: str = defaults.VALKEY_PREFIX,
    valkey_ttl: int = defaults.VALKEY_TTL,
    telemetry_file: str | os.PathLike[str] | None = None,
    telemetry_deadline: float = defaults.TELEMETRY_DEADLINE,
) -> Telemetry | None:
    """None when no sink is named."""
    sinks: list[Sink] = [ValkeySink(valkey_url, prefix=valkey_prefix, ttl=valkey_ttl)] if valkey_url else []
    if telemetry_file:
        sinks.append(JsonLinesSink(telemetry_file))
    return Telemetry(*sinks, deadline=telemetry_deadline) if sinks else None
