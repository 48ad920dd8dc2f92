"""Rewrites each formula into shapes that have only the keywords which llguidance enforces."""

import math
from collections.abc import Sequence
from dataclasses import replace

from logitsmith.processors.grammar.schema import limits
from logitsmith.processors.grammar.schema.arrays import Arrays
from logitsmith.processors.grammar.schema.conditions import Conditions
from logitsmith.processors.grammar.schema.counts import with_counts
from logitsmith.processors.grammar.schema.crowding import has_too_many_keys
from logitsmith.processors.grammar.schema.formulas import TOO_MANY_CASES, Formula
from logitsmith.processors.grammar.schema.keys import Keys
from logitsmith.processors.grammar.schema.shapes import Array, Object, Shape
from logitsmith.processors.grammar.schema.solver import Solver


class Rewrites:
    def __init__(self, solver: Solver) -> None:
        self._solver, self._conditions = solver, Conditions(solver)
        self._arrays, self._keys = Arrays(solver, self._conditions), Keys(solver, self._conditions)
        self._rewritten: dict[Shape, Sequence[Shape]] = {}
        self._room = limits.MOST_ADDED_PARTS

    def shapes(self, formula: Formula) -> list[Shape]:
        shapes = self._solver.shapes(formula)
        pieces = [piece for shape in shapes for piece in self._pieces(shape)]
        if len(pieces) <= len(shapes) or not has_too_many_keys(pieces, self._solver):
            return pieces
        fewer = ([self._unspelled(shape)] if self._pieces(shape)[1:] else self._pieces(shape) for shape in shapes)
        return [piece for each in fewer for piece in each]

    def _pieces(self, shape: Shape) -> Sequence[Shape]:
        if shape not in self._rewritten:
            self._rewritten[shape] = self._within_room(shape)
        return self._rewritten[shape]

    def _within_room(self, shape: Shape) -> Sequence[Shape]:
        pieces = [piece for each in self._conditions.applied(shape) for piece in self._spelled_out(each)]
        added = limits.parts_in(pieces[1:])
        if added > self._room:
            return [self._unspelled(shape)]
        self._room -= added
        return pieces

    def _spelled_out(self, shape: Shape) -> Sequence[Shape]:
        if isinstance(shape, Array):
            return [piece for piece in self._arrays.spelled_out(shape) if piece.least <= piece.most]
        if isinstance(shape, Object):
            return with_counts(self._keys.with_one_rule(shape), self._solver)
        return [shape]

    def _unspelled(self, shape: Shape) -> Shape:
        """The shape with a gap in place of what would be spelled out."""
        own_path = shape.path_of("uniqueItems", "contains", "minProperties", "maxProperties")
        shape = shape.with_gap(shape.conditions[-1].path if shape.conditions else own_path, TOO_MANY_CASES)
        return replace(self._keys.with_one_rule(shape), least=0, most=math.inf) if isinstance(shape, Object) else shape
