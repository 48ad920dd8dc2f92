"""Turns an object's `propertyNames` and its rules for undeclared keys into one rule, whose patterns do not overlap."""

from collections.abc import Iterable
from dataclasses import replace

from logitsmith.processors.grammar.schema.conditions import Conditions
from logitsmith.processors.grammar.schema.formulas import ANYTHING, NOTHING, Formula, all_of, resolved
from logitsmith.processors.grammar.schema.key_terms import none_of_texts, term_of_keys
from logitsmith.processors.grammar.schema.patterns import Pattern
from logitsmith.processors.grammar.schema.regex import terms
from logitsmith.processors.grammar.schema.regex.terms import Term, Unsupported
from logitsmith.processors.grammar.schema.shapes import CLOSED, Array, Constants, KeyRule, Object, Shape, String, admits
from logitsmith.processors.grammar.schema.solver import Solver

_STRING = String()
_MOST_LISTED = 100  # names that become properties; more become a pattern, which takes no room in the parser
_MOST_CELLS = 16


class Keys:
    def __init__(self, solver: Solver, conditions: Conditions) -> None:
        self._solver, self._conditions, self._patterns = solver, conditions, solver.patterns

    def with_one_rule(self, shape: Object) -> Object:
        """Every required key is then among its properties, and `names` has no more to say."""
        shape, names = self._named(shape.declaring(shape.required))
        if not shape.rules and names is None:
            return shape
        try:
            return replace(shape, rules=(self._beside_declared(self._rule(shape.rules, names), shape),))
        except Unsupported as error:
            path = shape.path_of("propertyNames" if names else "patternProperties", "patternProperties")
            return replace(shape.with_gap(path, f"a pattern for keys cannot be written, since {error}"), rules=())

    def _named(self, shape: Object) -> tuple[Object, list[Shape] | None]:
        """The shape with its declared keys held to `propertyNames`, and what other keys must fit, if anything."""
        if shape.names is ANYTHING:
            return shape, None
        allowed = self._conditions.shapes(all_of(shape.names, _STRING))
        if not allowed and self._solver.constants(shape.names):  # as pydantic writes for the members of an `IntEnum`
            return shape.with_gap(shape.path_of("propertyNames"), "it lists no strings, so no key could fit"), None
        shape = replace(shape, gaps=(*shape.gaps, *(gap for each in allowed for gap in each.gaps)))
        shape = shape.forbidding(*(name for name in shape.properties if not any(admits(a, name) for a in allowed)))
        listed = [str(name) for each in allowed if isinstance(each, Constants) for name in each.values.values()]
        if len(listed) <= _MOST_LISTED and all(isinstance(each, Constants) for each in allowed):
            return replace(shape.declaring(listed), rules=(CLOSED,)), None
        return shape, None if any(each.is_whole_type for each in allowed) else allowed

    def _rule(self, rules: tuple[KeyRule, ...], names: list[Shape] | None) -> KeyRule:
        patterns = list(dict.fromkeys(pattern for rule in rules for pattern in rule.patterns))
        if names is None and self._can_be_keys(patterns):
            return KeyRule({pattern: _value(rules, {pattern}) for pattern in patterns}, _value(rules, set()))
        allowed = terms.ANY_TEXT if names is None else term_of_keys(names, meets_patterns=bool(patterns))
        cells = [(term, _value(rules, matched)) for term, matched in self._cells(allowed, patterns)]
        values = {self._patterns.of_term(term): value for term, value in cells if self._solver.is_possible(value)}
        if not self._can_be_keys(values):
            raise Unsupported("it is too complex")
        return KeyRule(values, NOTHING)

    def _can_be_keys(self, patterns: Iterable[Pattern]) -> bool:
        """llguidance takes only patterns that it can read, and can show to be apart."""
        texts = {pattern.text: True for pattern in patterns}
        return not texts or self._patterns.compiles({"patternProperties": texts})

    def _cells(self, allowed: Term, patterns: list[Pattern]) -> list[tuple[Term, set[Pattern]]]:
        """The allowed keys, split by which patterns they match."""
        cells = [(allowed, set[Pattern]())]
        for pattern in patterns:
            inside = [(terms.both(term, pattern.term), matched | {pattern}) for term, matched in cells]
            outside = [(terms.both(term, terms.negated(pattern.term)), matched) for term, matched in cells]
            cells = [cell for cell in inside + outside if self._patterns.automata.may_match(cell[0])]
            if len(cells) > _MOST_CELLS:
                raise Unsupported("it overlaps too many others")
        return cells

    def _beside_declared(self, rule: KeyRule, shape: Object) -> KeyRule:
        """Without the parts that leave no key to write, where llguidance would take a comma and then be stuck."""
        usable = {pattern: value for pattern, value in rule.patterns.items() if self._leaves_a_key(pattern, shape)}
        narrowed = {self._undeclared(pattern, value, shape): value for pattern, value in usable.items()}
        patterns = narrowed if self._can_be_keys(narrowed) else usable
        if not rule.patterns or any(map(self._solver.is_possible, patterns.values())):
            return KeyRule(patterns, rule.otherwise)
        unmatched = String(unmatched=tuple(rule.patterns), besides=tuple(shape.properties))
        return KeyRule(patterns, rule.otherwise if self._solver.may_fit(unmatched) else NOTHING)

    def _leaves_a_key(self, pattern: Pattern, shape: Object) -> bool:
        return self._solver.may_fit(String((pattern,), besides=tuple(filter(pattern.matches, shape.properties))))

    def _undeclared(self, pattern: Pattern, value: Formula, shape: Object) -> Pattern:
        """The pattern without the declared keys, whose values llguidance would hold to the pattern's value too.

        That could lose values, and llguidance cannot intersect a recursive schema.
        """
        declared = {name: own for name, own in shape.properties.items() if own is not NOTHING and pattern.matches(name)}
        is_applied = all(all_of(own, value) == own for own in declared.values())
        is_scalar = not any(isinstance(each, Array | Object) for each in self._solver.shapes(value))
        if not declared or resolved(value) is ANYTHING or (is_applied and is_scalar):
            return pattern
        try:
            return self._patterns.of_term(terms.both(pattern.term, none_of_texts(declared)))
        except Unsupported:
            if is_applied:
                return pattern
            raise


def _value(rules: tuple[KeyRule, ...], matched: set[Pattern]) -> Formula:
    """For a key that matches just these patterns."""
    return all_of(*(rule.value_if(matched.__contains__) for rule in rules))
