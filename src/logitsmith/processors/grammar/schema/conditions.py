"""Applies `not`, `if`, dependencies and the exclusion in `oneOf`. It may lose valid values, and adds none."""

from collections.abc import Sequence
from dataclasses import replace

from logitsmith.processors.grammar.schema import limits
from logitsmith.processors.grammar.schema.crowding import is_crowded
from logitsmith.processors.grammar.schema.difference import Difference
from logitsmith.processors.grammar.schema.formulas import (
    ANYTHING,
    NOTHING,
    TOO_MANY_CASES,
    Condition,
    Conditional,
    Formula,
    Not,
    all_of,
    any_of,
    negation,
)
from logitsmith.processors.grammar.schema.shapes import Array, Object, Shape, intersection
from logitsmith.processors.grammar.schema.solver import Solver


class Conditions:
    def __init__(self, solver: Solver) -> None:
        self._solver = solver
        self._difference = Difference(solver, self._has_values)
        self._applied: dict[Shape, Sequence[Shape]] = {}
        self._inhabited: dict[Formula, bool] = {}
        self._depth = self._work = 0

    def applied(self, shape: Shape) -> Sequence[Shape]:
        """Shapes with no conditions left."""
        if shape not in self._applied:
            self._applied[shape] = self._all_applied(shape) if self._solver.may_fit(shape) else []
        return self._applied[shape]

    def shapes(self, formula: Formula) -> list[Shape]:
        return [each for shape in self._solver.shapes(formula) for each in self.applied(shape)]

    def _has_values(self, formula: Formula) -> bool:
        """Whether any are left once its conditions are applied. A no is no proof, since values may have been lost."""
        if formula not in self._inhabited and self._depth < limits.DEEPEST_PROOF:
            self._inhabited[formula] = True  # which a recursive schema assumes of itself
            self._depth += 1
            self._inhabited[formula] = any(map(self.applied, self._solver.shapes(formula)))
            self._depth -= 1
        return self._inhabited.get(formula, True)

    def _all_applied(self, shape: Shape) -> Sequence[Shape]:
        shapes = [replace(shape, conditions=()) if shape.conditions else shape]
        for condition in shape.conditions:
            try:
                shapes = self._bounded([piece for each in shapes for piece in self._meeting(each, condition)])
            except limits.TooMany:
                shapes = [each.with_gap(condition.path, TOO_MANY_CASES) for each in shapes]
        return shapes

    def _bounded(self, shapes: list[Shape]) -> list[Shape]:
        if len(shapes) > 1 and is_crowded(shapes, self._solver):
            raise limits.TooMany
        return shapes

    def _meeting(self, shape: Shape, condition: Condition) -> list[Shape]:
        if isinstance(condition, Not):
            return self._without(shape, condition.formula, condition.path)
        if isinstance(condition, Conditional):
            return self._either_way(shape, condition)
        if isinstance(shape, Object) and condition.name in shape.optional:
            return [shape.requiring(condition.name)]
        return [shape]

    def _either_way(self, shape: Shape, conditional: Conditional) -> list[Shape]:
        if conditional.otherwise is ANYTHING and self._already_has(shape, conditional.then):
            return [shape]
        otherwise = self._within(shape, conditional.otherwise)
        unmet = [piece for each in otherwise for piece in self._without(each, conditional.condition, conditional.path)]
        return self._within(shape, all_of(conditional.condition, conditional.then)) + unmet

    def _already_has(self, shape: Shape, formula: Formula) -> bool:
        """Whether a dependency asks only for properties that are required anyway."""
        if not isinstance(shape, Object) or not isinstance(formula, Object):
            return False
        return set(formula.required) <= set(shape.required) and replace(formula, required=()).is_whole_type

    def _within(self, shape: Shape, formula: Formula) -> list[Shape]:
        if formula is ANYTHING:
            return [shape]
        self._count_work(shape)
        return [piece for both in self._solver.meet([shape], formula) for piece in self.applied(both)]

    def _without(self, shape: Shape, formula: Formula, path: str) -> list[Shape]:
        shapes = [shape]
        for other in self._solver.shapes(formula):
            shapes = self._bounded([piece for each in shapes for piece in self._outside(each, other, path)])
        return shapes

    def _outside(self, shape: Shape, other: Shape, path: str) -> list[Shape]:
        if self._difference.have_other_tags(shape, other) or not (both := intersection(shape, other)):
            return [shape]
        if not self._solver.may_fit(both):
            return [shape]
        self._count_work(both)
        if whole := self._difference.at_little_cost(shape, other):
            return [whole]
        pieces = self._difference.between(replace(shape, paths={**shape.paths, "not": path}), other, path)
        both = replace(both, conditions=())
        for condition in other.conditions:
            pieces += self._within(both, _opposite(condition))
        if other.gaps:  # some of the common values may break what the gap leaves out
            pieces.append(both)
        return [piece for piece in pieces if self._solver.may_fit(piece)]

    def _count_work(self, shape: Shape) -> None:
        self._work += limits.parts_in([shape])
        if self._work > limits.MOST_WORK and isinstance(shape, Array | Object):
            raise limits.TooMany


def _opposite(condition: Condition) -> Formula:
    if isinstance(condition, Not):
        return condition.formula
    if not isinstance(condition, Conditional):
        return NOTHING  # a value is valid without its tag
    met = all_of(condition.condition, negation(condition.then, condition.path))
    unmet = all_of(negation(condition.condition, condition.path), negation(condition.otherwise, condition.path))
    return any_of(met, unmet)
