"""How many of a folder's JSON schemas can be enforced, and how many of their own examples stay possible.

    python -m benchmarks.schemas FOLDER

Each subfolder is one source, and each `.json` file in it is one schema. A schema counts if a sampler admits a request
for it. An example, under `example` or `examples` at the top, counts if `jsonschema` finds it valid.
"""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import jsonschema

from benchmarks.common import parser_with, print_table
from logitsmith import InvalidRequest, SamplingParams
from tests.processors.schema_language import SchemaLanguage
from tests.processors.toy import Toy


def is_admitted(toy: Toy, schema: dict[str, Any], lenient: bool = False) -> bool:
    try:
        toy.sampler.prepare(SamplingParams(structured_outputs={"json": schema, "lenient": lenient})).result()
    except InvalidRequest:
        return False
    return True


def valid_examples(schema: dict[str, Any]) -> list[Any]:
    listed = schema.get("examples")
    examples = [*(listed if isinstance(listed, list) else []), *([schema["example"]] if "example" in schema else [])]
    draft = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    validator = draft(schema, format_checker=jsonschema.FormatChecker())
    return [example for example in examples if validator.is_valid(example)]


def measure(toy: Toy, schema: dict[str, Any]) -> Counter[str]:
    if not is_admitted(toy, schema):
        return Counter(schemas=1, lenient=int(is_admitted(toy, schema, lenient=True)))
    examples = valid_examples(schema)
    kept = sum(map(SchemaLanguage(schema).has, examples)) if examples else 0
    return Counter(schemas=1, enforced=1, lenient=1, examples=len(examples), kept=kept)


def row(name: str, counts: Counter[str]) -> list[str]:
    shares = [f"{counts[column] / counts['schemas']:.1%}" for column in ("enforced", "lenient")]
    return [name, f"{counts['schemas']:,}", *shares, f"{counts['kept']} of {counts['examples']}"]


def main() -> None:
    parser = parser_with(__doc__)
    parser.add_argument("folder", type=Path)
    toy, sources = Toy(), dict[str, Counter[str]]()
    for path in sorted(parser.parse_args().folder.glob("*/*.json")):
        sources.setdefault(path.parent.name, Counter()).update(measure(toy, json.loads(path.read_bytes())))
    if not sources:
        parser.error("the folder has no subfolder with .json files")
    rows = [row(name, counts) for name, counts in (sources | {"all": sum(sources.values(), Counter())}).items()]
    print_table("JSON schemas", ["Source", "Schemas", "Enforced", "With `lenient`", "Examples kept"], rows)


if __name__ == "__main__":
    main()
