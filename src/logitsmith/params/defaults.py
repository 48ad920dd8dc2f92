"""Defaults that Python's arguments and the commands' flags share. They lie here so that `--help` loads no engine."""

MAX_BATCH_SIZE = 64
VALKEY_PREFIX = "logitsmith:"
VALKEY_TTL = 3600  # seconds
TELEMETRY_DEADLINE = 2.0  # seconds
