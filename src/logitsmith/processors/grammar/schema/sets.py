"""Finds where a value holds sets of free strings or integers. No grammar can keep those from repeating an item.

Such an item can always be made longer, so a mask that bars the end of a repeat never leaves the grammar with no token.
"""

import math
from collections import defaultdict

from logitsmith.processors.grammar.child.messages import LONG_INTEGER, Place
from logitsmith.processors.grammar.schema.arrays import OPEN_ENDED
from logitsmith.processors.grammar.schema.formulas import ANYTHING, Formula, Gap, resolved
from logitsmith.processors.grammar.schema.graph import Graph, members, undeclared
from logitsmith.processors.grammar.schema.shapes import Array, Number, Object, Shape, String

_MOST_PLACES = 5000
_Formulas = frozenset[Formula]  # all that may apply at one place, since the branches of a union are not told apart


class Sets:
    """`places` starts with that of the whole value, and is empty if there is no set to watch."""

    def __init__(self, graph: Graph, root: Formula) -> None:
        self._graph = graph
        self._leading = self._leading_to_sets()
        self._found: list[_Formulas] = []
        self._numbers: dict[_Formulas, int] = {}
        self._watched, self._unwatched = set[Gap](), set[Gap]()
        self.places: list[Place] = []
        self._number([root])
        for formulas in self._found:  # the list grows as they are found
            self.places.append(self._place(formulas))
            if len(self._found) > _MOST_PLACES:
                self.places, self._watched = [], set()
                break
        if not self._watched:
            self.places = []

    def closes(self, gap: Gap) -> bool:
        return gap in self._watched and gap not in self._unwatched

    def _leading_to_sets(self) -> set[Formula]:
        holders: dict[Formula, list[Formula]] = defaultdict(list)
        leading: list[Formula] = []
        for formula in self._graph.uses:
            for shape in self._graph.shapes(formula):
                for member in members(shape):
                    holders[member].append(formula)
                if _open_gaps(shape):
                    leading.append(formula)
        for formula in leading:  # the list grows as they are found
            leading += holders.pop(formula, ())
        return set(leading)

    def _number(self, given: list[Formula]) -> int | None:
        formulas = frozenset(map(resolved, given)) - {ANYTHING}
        if not formulas & self._leading:
            return None
        if formulas not in self._numbers:
            self._numbers[formulas] = len(self._found)
            self._found.append(formulas)
        return self._numbers[formulas]

    def _place(self, formulas: _Formulas) -> Place:
        shapes = [shape for formula in formulas for shape in self._graph.shapes(formula)]
        arrays = [shape for shape in shapes if isinstance(shape, Array)]
        objects = [shape for shape in shapes if isinstance(shape, Object)]
        gaps = [gap for shape in arrays for gap in _open_gaps(shape)]
        is_set = bool(gaps) and all(map(self._has_free_items, arrays))
        (self._watched if is_set else self._unwatched).update(gaps)
        longest = max((len(shape.prefix) for shape in arrays), default=0)
        names = {name for shape in objects for name in shape.properties}
        return Place(
            is_set=is_set,
            items=[self._number([shape.item(index) for shape in arrays]) for index in range(longest + 1)],
            properties={name: self._number(_values(objects, name)) for name in names},
            other_keys=self._number(_values(objects, None)),
        )

    def _has_free_items(self, shape: Array) -> bool:
        if shape.prefix or resolved(shape.rest) is ANYTHING:
            return not shape.prefix and not _open_gaps(shape)
        return all(map(_is_free, self._graph.shapes(shape.rest)))


def _open_gaps(shape: Shape) -> list[Gap]:
    return [gap for gap in shape.gaps if gap.reason == OPEN_ENDED]


def _values(objects: list[Object], name: str | None) -> list[Formula]:
    each = (
        [shape.properties[name]] if name is not None and name in shape.properties else undeclared(shape)
        for shape in objects
    )
    return [formula for formulas in each for formula in formulas]


def _is_free(shape: Shape) -> bool:
    if isinstance(shape, String):
        return shape.most == math.inf and not (shape.patterns or shape.unmatched or shape.besides)
    if not isinstance(shape, Number) or shape.step != 1 or not shape.is_integer:
        return False
    far = 10**LONG_INTEGER  # Zod bounds every integer at 2**53
    return shape.upper.value >= far and not -far < shape.lower.value < 0
