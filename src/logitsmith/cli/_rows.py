"""What every format of a file of requests is read into."""

from dataclasses import dataclass
from typing import Any

from logitsmith.files import BAD_BYTE
from logitsmith.params import InvalidRequest


@dataclass(frozen=True, slots=True)
class Place:
    number: int
    unit: str = "line"  # in a JSON array, "item"

    def __str__(self) -> str:
        return f"{self.unit} {self.number}"


@dataclass(frozen=True, slots=True)
class Row:
    """A line, an array's item or a table's row."""

    place: Place
    fields: dict[str, Any]  # of the request
    kept: dict[str, Any]  # its values for those names in `--keep` that it has


@dataclass(frozen=True, slots=True)
class BadLine:
    place: Place
    problem: str


def check_encoding(text: str) -> None:
    if bad := BAD_BYTE.search(text):
        raise InvalidRequest(f"not valid UTF-8 at column {bad.start() + 1}; save the file as UTF-8")
