"""All the formulas that a schema's values are made of, and which of their shapes a finite value can have."""

from collections import Counter, defaultdict

from logitsmith.processors.grammar.gbnf.nodes import Kind, Node, derived, reachable
from logitsmith.processors.grammar.schema.formulas import Formula, resolved
from logitsmith.processors.grammar.schema.rewrites import Rewrites
from logitsmith.processors.grammar.schema.shapes import Array, Object, Shape


class Graph:
    """llguidance would nest for ever into a `$ref` that must lead back to itself, and refuses one with no values."""

    def __init__(self, root: Formula, rewrites: Rewrites) -> None:
        self.uses = Counter([resolved(root)])
        self._shapes: dict[Formula, list[Shape]] = {}
        self._explore(rewrites)
        self._finite = self._finite_shapes()

    def _explore(self, rewrites: Rewrites) -> None:
        formulas, seen = list(self.uses), set[Shape]()
        for formula in formulas:  # the list grows as they are found
            self._shapes[formula] = shapes = rewrites.shapes(formula)
            found = [member for shape in shapes if shape not in seen for member in members(shape)]
            formulas += [member for member in dict.fromkeys(found) if member not in self.uses]
            self.uses.update(found)
            seen.update(shapes)

    def shapes(self, formula: Formula) -> list[Shape]:
        return [shape for shape in self._shapes[resolved(formula)] if shape in self._finite]

    def _finite_shapes(self) -> set[Shape]:
        choices = {formula: Node(Kind.CHOICE) for formula in self._shapes}
        sequences: dict[Shape, Node] = defaultdict(lambda: Node(Kind.SEQUENCE))
        for formula, shapes in self._shapes.items():
            choices[formula].children = [sequences[shape] for shape in shapes]
        for shape, node in sequences.items():
            node.children = [Node(Kind.CHOICE, [choices[resolved(each)] for each in need]) for need in _needs(shape)]
        nodes = reachable(Node(Kind.CHOICE, list(choices.values())))
        finite = derived(nodes, lambda node: 1 if node.kind is Kind.CHOICE else len(node.children))
        return {shape for shape, node in sequences.items() if node in finite}


def members(shape: Shape) -> list[Formula]:
    if isinstance(shape, Array):
        return [resolved(item) for item in (*shape.prefix, shape.rest)]
    if isinstance(shape, Object):
        return [resolved(value) for value in (*shape.properties.values(), *undeclared(shape))]
    return []


def undeclared(shape: Object) -> list[Formula]:
    return [value for rule in shape.rules for value in (*rule.patterns.values(), rule.otherwise)]


def _needs(shape: Shape) -> list[list[Formula]]:
    """A value of the shape holds a value of one formula from each list."""
    if not isinstance(shape, Array | Object):
        return []
    needs = [[each] for each in shape.needs]
    if isinstance(shape, Object) and shape.rules and shape.least > len(shape.required):
        needs.append(undeclared(shape))
    return needs
