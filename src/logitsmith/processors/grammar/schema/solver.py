"""Brings a formula to a plain choice of shapes, one level at a time."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from logitsmith.processors.grammar.schema import limits, numbers, strings
from logitsmith.processors.grammar.schema.formulas import (
    ANYTHING,
    TOO_MANY_CASES,
    AllOf,
    AnyOf,
    Conditional,
    Formula,
    Not,
    OneOf,
    Tag,
    all_of,
    resolved,
)
from logitsmith.processors.grammar.schema.patterns import Patterns
from logitsmith.processors.grammar.schema.shapes import (
    EVERY_TYPE,
    Array,
    Constants,
    Key,
    Number,
    Object,
    Shape,
    String,
    constants,
    intersection,
)


class _Circular(Exception):
    """To tell whether a part can have a value, the solver would need the formula that it is still working on."""


class Solver:
    """All its answers are exact, or err towards there being more values. So they can prove that branches are apart."""

    def __init__(self, patterns: Patterns) -> None:
        self._shapes: dict[Formula, Sequence[Shape]] = {ANYTHING: EVERY_TYPE}
        self._open: dict[Formula, int] = {}  # the formulas being worked on, and the depth in the value of each
        self._depth = 0
        self._possible: dict[Formula, bool] = {}
        self._constants: dict[Formula, frozenset[Key] | None] = {}
        self.patterns, self.strings = patterns, strings.Strings(patterns)

    def shapes(self, formula: Formula) -> Sequence[Shape]:
        """Their conditions are still to be applied."""
        formula = resolved(formula)
        if formula in self._shapes:
            return self._shapes[formula]
        if formula in self._open:
            if self._open[formula] < self._depth:
                raise _Circular
            return ()  # a formula that is its own alternative adds no value
        self._open[formula] = self._depth
        try:
            return self._shapes.setdefault(formula, self._expanded(formula))
        finally:
            del self._open[formula]

    def _expanded(self, formula: Formula) -> Sequence[Shape]:
        match formula:
            case AllOf(parts):
                found: Sequence[Shape] = EVERY_TYPE
                for part in parts:
                    found = self.meet(found, part)
                return found
            case AnyOf(parts):
                return _with_one_list(list(dict.fromkeys(shape for part in parts for shape in self.shapes(part))))
            case OneOf():
                return self._exactly_one(formula)
            case Tag():
                return [replace(each, conditions=(formula,)) if type(each) is Object else each for each in EVERY_TYPE]
            case Not() | Conditional():
                return [replace(shape, conditions=(formula,)) for shape in EVERY_TYPE]
        assert isinstance(formula, Shape)
        return [formula]

    def meet(self, shapes: Sequence[Shape], formula: Formula) -> Sequence[Shape]:
        others = self.shapes(formula)
        if shapes is EVERY_TYPE or others is EVERY_TYPE:
            return others if shapes is EVERY_TYPE else shapes
        most = max(len(shapes), len(others))
        if len(shapes) * len(others) <= max(limits.MOST_PAIRS, len(EVERY_TYPE) * most):
            found = [both for shape in shapes for other in others if (both := intersection(shape, other))]
            found = found if len(found) <= most else [shape for shape in found if self.may_fit(shape)]
            if len(found) <= max(most, limits.MOST_COMMON):
                return found
        return [shape.with_gap(others[0].path_of(*others[0].paths), TOO_MANY_CASES) for shape in shapes]

    def _exactly_one(self, formula: OneOf) -> Sequence[Shape]:
        """The branches that are constants count as one branch, so that a long list of them takes linear time."""
        listed = [part for part in formula.parts if self.constants(part) is not None]
        branches = [part for part in formula.parts if self.constants(part) is None]
        counts = Counter(key for part in listed for key in self.constants(part) or ())
        values = _one_list(_plain_lists([shape for part in listed for shape in self.shapes(part)]))
        single = replace(values, values={key: each for key, each in values.values.items() if counts[key] == 1})
        found = list(self._without(single, branches, formula.path))
        for index, branch in enumerate(branches):
            found += self._without(branch, [*branches[:index], *branches[index + 1 :], values], formula.path)
        return found

    def _without(self, formula: Formula, others: list[Formula], path: str) -> Iterable[Shape]:
        condition = Not(AnyOf(tuple(others)), path)
        return (replace(shape, conditions=(*shape.conditions, condition)) for shape in self.shapes(formula))

    def constants(self, formula: Formula) -> frozenset[Key] | None:
        """Exactly the values of a formula that is a plain list of them, or else None."""
        if formula not in self._constants:
            shapes = self.shapes(formula)
            plain = _plain_lists(shapes)
            keys = frozenset(key for shape in plain for key in shape.values)
            self._constants[formula] = keys if len(plain) == len(shapes) else None
        return self._constants[formula]

    def are_apart(self, first: Formula, second: Formula) -> bool:
        return not self.is_possible(all_of(first, second))

    def is_possible(self, formula: Formula) -> bool:
        if formula not in self._possible:
            self._possible[formula] = True  # which a recursive schema assumes of itself
            self._depth += 1
            try:
                if self._depth <= limits.DEEPEST_PROOF:
                    self._possible[formula] = any(map(self.may_fit, self.shapes(formula)))
            except _Circular:
                del self._possible[formula]
                return True
            finally:
                self._depth -= 1
        return self._possible[formula]

    def may_fit(self, shape: Shape) -> bool:
        if isinstance(shape, Number):
            return numbers.has_values(shape)
        if isinstance(shape, String):
            return self.strings.has_values(shape)
        if isinstance(shape, Array | Object):
            needed = len(shape.required) if isinstance(shape, Object) else 0
            return max(shape.least, needed) <= shape.most and all(map(self.is_possible, shape.needs))
        return isinstance(shape, Constants) and any(self._may_be(value, shape) for value in shape.values)

    def _may_be(self, value: Key, shape: Constants) -> bool:
        """False if a `not` plainly rules the constant out, as it does a tag in the `else` of many an `if`."""
        ruled_out = (self.constants(each.formula) for each in shape.conditions if isinstance(each, Not))
        return not any(value in keys for keys in ruled_out if keys)


def _plain_lists(shapes: Sequence[Shape]) -> list[Constants]:
    return [shape for shape in shapes if isinstance(shape, Constants) and not shape.conditions and not shape.gaps]


def _one_list(lists: list[Constants]) -> Constants:
    joined = constants(value for shape in lists for value in shape.values.values())
    return replace(joined, paths=lists[0].paths) if lists else joined


def _with_one_list(shapes: list[Shape]) -> list[Shape]:
    """A choice of constants is then intersected as one shape, not pair by pair."""
    lists = _plain_lists(shapes)
    joined = set[Shape](lists)
    return [_one_list(lists), *(shape for shape in shapes if shape not in joined)] if len(lists) > 1 else shapes
