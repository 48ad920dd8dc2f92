"""Rewrites the tables of docs/parameters.md and docs/limits.md from the code: `python -m tests.params.reference_page`.

The last column of each table is written on the page, and is kept.
"""

import json
import re
from pathlib import Path

from logitsmith.params import SamplingParams, limits

DOCS = Path(__file__).parents[2] / "docs"
PAGES = [DOCS / "parameters.md", DOCS / "limits.md"]
_BOUNDS = {-(2**63): "-2⁶³", 2**63 - 1: "2⁶³ - 1", 2**31 - 1: "2³¹ - 1"}
_HEADING_OF_STAGE = {
    "engine": "Length, stopping and choices",
    "masks": "Allowing and banning tokens",
    "bias": "Bias and penalties",
    "penalties": "Bias and penalties",
    "processors": "Thinking and custom processors",
    "temperature": "Temperature and truncation",
    "truncation": "Temperature and truncation",
    "feedback": "Feedback from earlier tokens",
    "draw": "Seed, logprobs and statistics",
    "observe": "Seed, logprobs and statistics",
}


def tables(path):
    """The page's generated rows, by the heading that their table stands under."""
    if path.name == "limits.md":
        return {"All limits": list(limit_rows())}
    rows = {}
    for name, schema in SamplingParams.model_json_schema()["properties"].items():
        default = "none" if schema["default"] is None else f"`{json.dumps(schema['default'])}`"
        row = f"`{name}`", allowed(schema), default, schema["description"]
        rows.setdefault(_HEADING_OF_STAGE[schema["stage"]], []).append(row)
    return rows


def limit_rows():
    for name, value in vars(limits).items():
        if name.isupper():
            yield f"`{name}`", number(value)


def allowed(schema):
    """A JSON schema's range, in words."""
    if "anyOf" in schema:
        return " or ".join(allowed(option) for option in schema["anyOf"] if option.get("type") != "null")
    if "enum" in schema:
        return ", ".join(f"`{value}`" for value in schema["enum"])
    match schema.get("type", "object"):
        case "integer" | "number" as kind:
            return f"{kind} {interval(schema)}"
        case "array":
            return f"{schema.get('minItems', 0)} to {number(schema['maxItems'])} {items(schema['items'])}"
        case "object" if "maxProperties" in schema:
            return "`{token id: number}`"
        case kind:
            return kind


def items(schema):
    if "anyOf" in schema:
        return " or ".join(map(items, schema["anyOf"]))
    return {"integer": "token ids", "string": "strings", "array": "lists of token ids"}[schema["type"]]


def interval(schema):
    if not {"minimum", "exclusiveMinimum"} & schema.keys():
        return f"≤ {number(schema['maximum'])}"
    low = number(schema.get("minimum", schema.get("exclusiveMinimum")))
    high = schema.get("maximum", schema.get("exclusiveMaximum"))
    if high is None:
        return f"≥ {low}" if "minimum" in schema else f"> {low}"
    high = number(high).replace(",", "")
    return f"in {'[' if 'minimum' in schema else '('}{low}, {high}{']' if 'maximum' in schema else ')'}"


def number(value):
    return _BOUNDS.get(value) or f"{int(value) if value == int(value) else value:,}"


def table(page, heading):
    """The match for the body of the first table under this heading."""
    return re.search(rf"^#+ {heading}\n(?:.*\n)*?\|[-|]+\n((?:\|.*\n)*)", page, re.MULTILINE)


def last_column(page, heading):
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table(page, heading)[1].splitlines())
    return {row[0]: row[-1] for row in rows}


def refreshed(path):
    page = path.read_text("utf-8")
    for heading, rows in tables(path).items():
        written, (start, end) = last_column(page, heading), table(page, heading).span(1)
        body = "".join(f"| {' | '.join([*row, written.get(row[0], '')])} |\n" for row in rows)
        page = page[:start] + body + page[end:]
    return page


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(refreshed(path), "utf-8")
