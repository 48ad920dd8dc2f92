"""Each token's entropy and log-normalisers, written to sinks off the step loop, and read back as arrays."""

from logitsmith.telemetry.jsonl import JsonLinesSink, read_jsonl
from logitsmith.telemetry.normaliser_log import ValkeySink, read_valkey
from logitsmith.telemetry.records import Sink, Trace, Update
from logitsmith.telemetry.store import Receipt
from logitsmith.telemetry.telemetry import Telemetry

__all__ = [
    "JsonLinesSink",
    "Receipt",
    "Sink",
    "Telemetry",
    "Trace",
    "Update",
    "ValkeySink",
    "read_jsonl",
    "read_valkey",
]
