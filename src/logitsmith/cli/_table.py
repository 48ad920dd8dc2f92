"""Reading CSV and TSV. A column that is named for a request's field sets that field, and any other column is data."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from logitsmith.cli._bodies import is_request_field
from logitsmith.cli._cells import cell_value
from logitsmith.cli._rows import BadLine, Place, Row, check_encoding
from logitsmith.cli._terminal import report
from logitsmith.params import InvalidRequest
from logitsmith.params.errors import brief

if TYPE_CHECKING:
    from _csv import Reader

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # the csv module needs one, and text does not hold this one
_HEADER_LINES = 20  # in which the header is looked for
_LONGEST_CELL = 2**31 - 1  # the csv module's own limit, 131,072 characters, is less than a long prompt


@dataclass(frozen=True, slots=True)
class Header:
    names: list[str]  # as `_column_name` spells them
    delimiter: str
    is_padded: bool  # with spaces around its names, which are then layout in the cells too
    is_one_cell: bool  # the file's delimiter is then unknown, and a comma in a row may stand without quotes


def table_rows(lines: list[str], delimiter: str, keep: Sequence[str]) -> Iterator[Row | BadLine]:
    start, header = _find_header(lines, delimiter)
    fields = {name: _column(header, name) for name in header.names if is_request_field(name)}
    kept = {name: _column(header, name) for name in keep if _column_name(name) in header.names}
    _describe(header, fields, kept)
    for place, cells in _records(lines, start + 1, header):
        try:
            _check_cells(cells, header)
            cells += [""] * (len(header.names) - len(cells))
            yield Row(place, _fields(cells, fields, header), {name: cells[at] for name, at in kept.items()})
        except InvalidRequest as error:
            yield BadLine(place, str(error))


def header_of(line: str, delimiter: str) -> Header | None:
    """The line as a header, split by the first delimiter that gives it a `prompt` or `messages` column."""
    for each in delimiter + _DELIMITERS:
        names = _column_names(_split(line, each))
        if "prompt" in names or "messages" in names:
            is_padded = any(cell != cell.strip() for cell in line.rstrip().split(each))
            return Header(names, each, is_padded, is_one_cell=each not in line)
    return None


def _find_header(lines: list[str], delimiter: str) -> tuple[int, Header]:
    for at, line in enumerate(lines[:_HEADER_LINES]):
        if header := header_of(line, delimiter):
            _pass_over(lines[:at], header)
            return at, header
    raise InvalidRequest(f"has no header with a column named prompt or messages; it starts {brief(lines[0])}")


def _pass_over(above: list[str], header: Header) -> None:
    """A line that fills most columns may be the real header, above a row whose data is the word `prompt`."""
    for number, line in enumerate(above, start=1):
        filled = sum(bool(cell.strip()) for cell in _split(line, header.delimiter))
        if filled > max(1, len(header.names) // 2) and not line.startswith("#"):
            advice = f"if the header is line {len(above) + 1}, remove what is above it"
            raise InvalidRequest(f"line {number} looks like a header, but names no prompt or messages; {advice}")
    if any(map(str.strip, above)):
        report(f"the header is on line {len(above) + 1}; what is above it is passed over")


def _split(line: str, delimiter: str) -> list[str]:
    return next(_reader([line], delimiter=delimiter, skipinitialspace=True))


def _reader(lines: Iterable[str], **dialect: Any) -> "Reader":
    csv.field_size_limit(_LONGEST_CELL)
    return csv.reader(lines, **dialect)


def _column_name(cell: str) -> str:
    """`Max tokens` and `top-p` are `max_tokens` and `top_p`."""
    return re.sub(r"[\s-]+", "_", cell.strip()).casefold()


def _column_names(cells: list[str]) -> list[str]:
    names = list(map(_column_name, cells))
    while names and not names[-1]:  # a spreadsheet writes the empty columns that were once in use
        names.pop()
    return names


def _column(header: Header, name: str) -> int:
    if header.names.count(_column_name(name)) > 1:
        raise InvalidRequest(f"has more than one column named {brief(name)}")
    return header.names.index(_column_name(name))


def _describe(header: Header, fields: dict[str, int], kept: dict[str, int]) -> None:
    """A misspelt parameter, or data under a parameter's name, would otherwise go unnoticed."""
    if parameters := [name for name in fields if name not in ("prompt", "messages", "id", "custom_id")]:
        report(f"columns read as parameters: {', '.join(parameters)}")
    used = {*fields.values(), *kept.values()}
    if unused := [name for at, name in enumerate(header.names) if name and at not in used]:
        report(f"columns not used, which --keep would carry to the results: {', '.join(unused)}")


def _records(lines: list[str], start: int, header: Header) -> Iterator[tuple[Place, list[str]]]:
    """The cells of each row that is neither empty nor the header again, as joined files have it."""
    ended = (line + "\n" for line in lines[start:])
    delimiter = _NO_DELIMITER if header.is_one_cell else header.delimiter
    reader = _reader(ended, delimiter=delimiter, skipinitialspace=header.is_padded, strict=True)
    place = Place(start + 1)
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and _column_names(cells) != header.names:
                yield place, [cell.strip() for cell in cells] if header.is_padded else cells
            place = Place(start + reader.line_num + 1)
    except csv.Error:  # where the later rows start is then unknown
        advice = 'put the whole cell in quotes, and write a quote inside it as ""'
        raise InvalidRequest(f"{place}: a cell opens with a quote but does not end with one; {advice}") from None


def _check_cells(cells: list[str], header: Header) -> None:
    check_encoding(header.delimiter.join(cells))
    if any(map(str.strip, cells[len(header.names) :])):
        advice = f"put a cell that holds {header.delimiter!r} in quotes"
        raise InvalidRequest(f"has {len(cells)} cells, but the header has {len(header.names)}; {advice}")


def _fields(cells: list[str], columns: dict[str, int], header: Header) -> dict[str, Any]:
    thousands_point = header.delimiter != ","
    values = {name: cell_value(name, cells[at], thousands_point=thousands_point) for name, at in columns.items()}
    if values.get("prompt") is None and values.get("messages") is None:
        raise InvalidRequest("prompt: its cell is empty", "prompt")
    return {name: value for name, value in values.items() if value is not None}
