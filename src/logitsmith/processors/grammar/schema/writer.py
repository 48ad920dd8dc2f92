"""Writes the rewritten shapes as a schema for llguidance. It has no `allOf` of containers, and no `oneOf`."""

from typing import Any

from logitsmith.processors.grammar.schema import numbers
from logitsmith.processors.grammar.schema.formulas import ANYTHING, Formula, Gap, resolved
from logitsmith.processors.grammar.schema.graph import Graph
from logitsmith.processors.grammar.schema.shapes import Array, Constants, Number, Object, Shape, String, constants
from logitsmith.processors.grammar.schema.strings import Strings, size_keywords

_MOST_WHOLE_FLOATS = 2000  # each takes many times the room of a constant, and llguidance limits the size of a schema

Schema = dict[str, Any] | bool


class Writer:
    """Arrays and objects go into `$defs`, so that the text is shallow and nothing is written twice."""

    def __init__(self, graph: Graph, strings: Strings) -> None:
        self._graph, self._strings = graph, strings
        self._numbers: dict[tuple[bool, Formula], int] = {}  # of the definitions: a formula's choice, or one container
        self._defined: list[tuple[bool, Formula]] = []
        self._whole_floats = 0
        self.gaps: list[Gap] = []

    def whole(self, root: Formula) -> dict[str, Any]:
        schema, definitions = self._schema(root), {}
        for number, (is_choice, formula) in enumerate(self._defined):  # the list grows as they are written
            definitions[str(number)] = self._choice(formula) if is_choice else self._container(formula)
        return (schema if isinstance(schema, dict) else {}) | ({"$defs": definitions} if definitions else {})

    def _schema(self, formula: Formula) -> Schema:
        formula = resolved(formula)
        shapes = self._graph.shapes(formula)
        if formula is ANYTHING or not shapes:
            return bool(shapes)
        is_one_container = len(shapes) == 1 and isinstance(shapes[0], Array | Object)
        if self._graph.uses[formula] > 1 and not is_one_container:
            return self._reference(formula, is_choice=True)
        return self._choice(formula)

    def _reference(self, formula: Formula, is_choice: bool) -> dict[str, Any]:
        if (is_choice, formula) not in self._numbers:
            self._numbers[is_choice, formula] = len(self._defined)
            self._defined.append((is_choice, formula))
        return {"$ref": f"#/$defs/{self._numbers[is_choice, formula]}"}

    def _choice(self, formula: Formula) -> dict[str, Any]:
        shapes = self._graph.shapes(formula)
        self.gaps += [gap for shape in shapes for gap in shape.gaps]
        options = self._constants([shape for shape in shapes if isinstance(shape, Constants)])
        options += [self._option(shape) for shape in shapes if not isinstance(shape, Constants)]
        return options[0] if len(options) == 1 else {"anyOf": options}

    def _option(self, shape: Shape) -> dict[str, Any]:
        if not isinstance(shape, Number | String):
            return self._container(shape) if shape.is_whole_type else self._reference(shape, is_choice=False)
        schema, gap = numbers.schema_of(shape) if isinstance(shape, Number) else self._strings.schema(shape)
        if gap:
            self.gaps.append(gap)
        return schema

    def _constants(self, shapes: list[Constants]) -> list[dict[str, Any]]:
        faults = [(shape, numbers.fault_in_constant(value)) for shape in shapes for value in shape.values.values()]
        gaps = [Gap(shape.path_of("enum"), fault) for shape, fault in faults if fault]
        self.gaps += gaps
        values = constants(value for shape in shapes for value in shape.values.values()).values.values()
        exact = [value for value in values if not numbers.fault_in_constant(value)]
        decimals = list(filter(None, map(numbers.with_one_decimal, exact)))[: _MOST_WHOLE_FLOATS - self._whole_floats]
        self._whole_floats += len(decimals)
        return [*([{"enum": exact}] if exact else []), *decimals, *([{"type": "number"}] if gaps else [])]

    def _container(self, shape: Formula) -> dict[str, Any]:
        assert isinstance(shape, Array | Object)
        keywords = self._array(shape) if isinstance(shape, Array) else self._object(shape)
        sizes = size_keywords(shape.least, shape.most, "Items" if isinstance(shape, Array) else "Properties")
        return {keyword: value for keyword, value in keywords.items() if value not in (True, [], {})} | sizes

    def _array(self, shape: Array) -> dict[str, Any]:
        return {
            "type": "array",
            "prefixItems": list(map(self._schema, shape.prefix)),
            "items": self._schema(shape.rest),
        }

    def _object(self, shape: Object) -> dict[str, Any]:
        patterns, otherwise = shape.rules[0] if shape.rules else ({}, None)
        properties = {name: self._schema(value) for name, value in shape.properties.items()}
        if not patterns and otherwise and not self._graph.shapes(otherwise):  # then a forbidden key need not be named
            properties = {name: schema for name, schema in properties.items() if schema is not False}
        return {
            "type": "object",
            "properties": properties,
            "required": list(shape.required),
            "patternProperties": {pattern.text: self._schema(value) for pattern, value in patterns.items()},
            "additionalProperties": self._schema(otherwise) if otherwise else True,
        }
