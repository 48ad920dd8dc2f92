"""A schema as logic: shapes of one type each, joined by and, or and not."""

from dataclasses import dataclass, field

from logitsmith.params.errors import escaped


class Formula:
    """A set of JSON values."""


@dataclass(eq=False)
class Reference(Formula):
    """A `$ref`. Its target is filled in later, since it may hold the reference itself."""

    target: Formula


@dataclass(frozen=True)
class AllOf(Formula):
    """Equal to any other with the same parts, so that intersecting recursive schemas comes to an end."""

    parts: tuple[Formula, ...]


@dataclass(frozen=True, eq=False)
class AnyOf(Formula):
    parts: tuple[Formula, ...]


@dataclass(frozen=True)
class Not(Formula):
    formula: Formula
    path: str = field(compare=False)  # of the keyword that asks for it


@dataclass(frozen=True, eq=False)
class OneOf(Formula):
    parts: tuple[Formula, ...]
    path: str


@dataclass(frozen=True, eq=False)
class Conditional(Formula):
    condition: Formula
    then: Formula
    otherwise: Formula
    path: str


@dataclass(frozen=True)
class Tag(Formula):
    """A `discriminator`. It validates nothing, but pydantic and OpenAPI cannot read a value that lacks the tag."""

    name: str
    path: str


@dataclass(frozen=True)
class Gap:
    """A constraint that the grammar leaves out. Only a lenient request may have one."""

    path: str
    reason: str

    def refusal(self) -> ValueError:
        advice = "With `lenient`, the rest is enforced and the finished value is checked"
        return ValueError(f"cannot be enforced at {shown(self.path)}: {escaped(self.reason)}. {advice}")


Condition = Not | Conditional | Tag  # applied last, once it is known which properties an object declares
ANYTHING, NOTHING = AllOf(()), AnyOf(())
TOO_MANY_CASES = "it has too many cases to spell out"


def all_of(*formulas: Formula) -> Formula:
    parts = dict.fromkeys(part for each in formulas for part in (each.parts if isinstance(each, AllOf) else (each,)))
    if NOTHING in parts or any(isinstance(part, Not) and part.formula in parts for part in parts):
        return NOTHING
    return next(iter(parts)) if len(parts) == 1 else AllOf(tuple(parts)) if parts else ANYTHING


def any_of(*formulas: Formula) -> Formula:
    parts = tuple(formula for formula in formulas if formula is not NOTHING)
    if any(part is ANYTHING for part in parts):
        return ANYTHING
    return parts[0] if len(parts) == 1 else AnyOf(parts) if parts else NOTHING


def negation(formula: Formula, path: str) -> Formula:
    if formula is ANYTHING or formula is NOTHING:
        return NOTHING if formula is ANYTHING else ANYTHING
    return formula.formula if isinstance(formula, Not) else Not(formula, path)


def resolved(formula: Formula) -> Formula:
    return formula.target if isinstance(formula, Reference) else formula


def path_to(path: str, step: str | int) -> str:
    """One step further along a JSON pointer."""
    return f"{path}/{str(step).replace('~', '~0').replace('/', '~1')}"


def shown(path: str) -> str:
    return escaped(path if len(path) <= 200 else f"{path[:100]}...{path[-100:]}")
