"""Defaults that Python's arguments and the commands' flags share. This module imports nothing, so `--help` is quick."""

MAX_BATCH_SIZE = 64
PREFILL_TOKENS = 512
VALKEY_PREFIX = "logitsmith:"
VALKEY_TTL = 3600  # seconds
TELEMETRY_DEADLINE = 2.0  # seconds
REQUEST_MEMORY_MIB = 768
STALL_SECONDS = 30
