"""Turns a JSON schema into one that llguidance enforces, and under which every value is valid.

`reader` reads it as a formula. `solver` and `rewrites` bring each part to plain shapes, which `writer` writes out.
"""

import json
import re
from typing import Any

from logitsmith.params.errors import brief_json
from logitsmith.processors.grammar.child.messages import Place
from logitsmith.processors.grammar.schema import limits
from logitsmith.processors.grammar.schema.exact_json import exact_json
from logitsmith.processors.grammar.schema.formulas import Formula, path_to, shown
from logitsmith.processors.grammar.schema.graph import Graph
from logitsmith.processors.grammar.schema.patterns import Patterns
from logitsmith.processors.grammar.schema.reader import formula_of
from logitsmith.processors.grammar.schema.rewrites import Rewrites
from logitsmith.processors.grammar.schema.sets import Sets
from logitsmith.processors.grammar.schema.shapes import Object
from logitsmith.processors.grammar.schema.solver import Solver
from logitsmith.processors.grammar.schema.writer import Writer

# At most one space after a separator, and none elsewhere. `whitespace_pattern` may repeat, so it bounds nothing.
_WHITESPACE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Without \u and \/, a key has one spelling, so that no "other" property can pass for a declared one.
_PLAIN_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}
_CONTROL_CHARACTER = re.compile(r"(?<!\\)(?:\\\\)*\\u00|\x7f")  # in JSON text


def schema_text(schema: Any, lenient: bool = False) -> str:
    """The schema with its compiler options, as llguidance reads it.

    Raises ValueError if it is malformed, if it has no values, or if part of it cannot be enforced. With `lenient`, such
    a part is left out.
    """
    return _translated(schema, lenient, watches_sets=False)[0]


def schema_text_and_sets(schema: Any, lenient: bool) -> tuple[str, list[Place]]:
    """As `schema_text`, for a caller that itself keeps the sets at these places from repeating an item."""
    return _translated(schema, lenient, watches_sets=True)


def _translated(schema: Any, lenient: bool, watches_sets: bool) -> tuple[str, list[Place]]:
    if not isinstance(schema, dict):
        raise ValueError(f"a schema must be an object, got {brief_json(schema)}")
    try:
        written, places = _rewritten(schema, lenient, watches_sets)
    except RecursionError:
        raise ValueError("is too complex: its references or patterns nest too deeply") from None
    needs_escapes = _CONTROL_CHARACTER.search(json.dumps(written, ensure_ascii=False))
    return exact_json(written | {"x-guidance": _WHITESPACE | ({} if needs_escapes else _PLAIN_ESCAPES)}), places


def _rewritten(schema: dict[str, Any], lenient: bool, watches_sets: bool) -> tuple[dict[str, Any], list[Place]]:
    patterns = Patterns()
    root, solver = formula_of(schema, patterns), Solver(patterns)
    graph = Graph(root, Rewrites(solver))
    if not graph.shapes(root):
        raise ValueError(f"cannot be enforced: no text fits it{_cause_of_no_values(root, solver)}")
    writer = Writer(graph, solver.strings)
    written = writer.whole(root)
    sets = Sets(graph, root) if watches_sets and writer.gaps else None
    gaps = [gap for gap in writer.gaps if not (sets and sets.closes(gap))]
    if gaps and not lenient:
        raise gaps[0].refusal()
    return written, sets.places if sets else []


def _cause_of_no_values(formula: Formula, solver: Solver) -> str:
    path = ""
    for _ in range(limits.DEEPEST_PROOF):
        shapes = solver.shapes(formula)
        if len(shapes) != 1 or not isinstance(shape := shapes[0], Object):
            break
        if not (names := [name for name in shape.required if not solver.is_possible(shape.value(name))]):
            break
        path, formula = path_to(path, names[0]), shape.value(names[0])
    return f", since no value fits the required property {shown(path)}" if path else ""
