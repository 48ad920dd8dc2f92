"""What the options of `generate` say about its input."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any


class Format(StrEnum):
    JSONL = "jsonl"
    JSON = "json"
    CSV = "csv"
    TSV = "tsv"
    TEXT = "text"


@dataclass(frozen=True, slots=True)
class Source:
    """A file of requests, and how it is to be read."""

    name: str = "-"
    format: Format | None = None
    keep: Sequence[str] = ()
    chat: bool = False
    system: str | None = None
    generation_config: bool = False  # it changes the results, so it is part of their keys


def conversation(text: str, system: str | None) -> dict[str, Any]:
    opening = [] if system is None else [{"role": "system", "content": system}]
    return {"messages": [*opening, {"role": "user", "content": text}]}
