"""A grammar as a graph of expressions, in which a rule's uses point at the rule's own node.

Grammars can be thousands of nodes deep, so nothing here or in the other modules recurses without a bound.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

Ranges = tuple[tuple[int, int], ...]  # of code points: inclusive, ascending and apart


class Kind(Enum):
    TEXT = auto()
    CLASS = auto()  # one character in `ranges`
    TOKEN = auto()  # the special token that `text` names
    SEQUENCE = auto()  # with no children, the empty text
    CHOICE = auto()  # with no children, no text at all
    REPEAT = auto()  # its one child, from `least` to `most` times
    LEXEME = auto()  # one use of its one child, which the lexer matches as a whole


@dataclass(eq=False, slots=True)
class Node:
    kind: Kind
    children: list["Node"] = field(default_factory=list, repr=False)
    text: str = ""
    ranges: Ranges = ()
    least: int = 0
    most: int | None = None


Use = tuple[Node, int]  # a node's parent, and its index among that parent's children
Spend = Callable[[int], None]  # is told of work, in steps, and may raise TooComplex


class TooComplex(Exception):
    """A search of the grammar would take too long. The grammar is then served in a slower form, not refused."""


def joined(kind: Kind, children: Sequence[Node]) -> Node:
    """A sequence or a choice, or just the child if there is only one."""
    return children[0] if len(children) == 1 else Node(kind, list(children))


def unwrapped(node: Node) -> Node:
    """Past any sequences and choices of one child, as a rule's own node often is. The node must not be a dead end."""
    while node.kind in (Kind.SEQUENCE, Kind.CHOICE) and len(node.children) == 1:
        (node,) = node.children
    return node


def reachable(root: Node, stop: Kind | None = None) -> list[Node]:
    """`root` and all below it, but for what lies below a node of the kind `stop`."""
    found, seen = [root], {root}
    for node in found:
        for child in () if node.kind is stop else node.children:
            if child not in seen:
                seen.add(child)
                found.append(child)
    return found


def uses_in(root: Node) -> dict[Node, list[Use]]:
    """The uses of each node, down to the lexemes."""
    uses: dict[Node, list[Use]] = {node: [] for node in reachable(root, stop=Kind.LEXEME)}
    for parent in uses:
        for index, child in enumerate(() if parent.kind is Kind.LEXEME else parent.children):
            uses[child].append((parent, index))
    return uses


def derived(nodes: Sequence[Node], needed: Callable[[Node], int]) -> set[Node]:
    """The nodes with a property that a node has once `needed(node)` of its children have it."""
    parents: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for child in node.children:
            parents[child].append(node)
    missing = {node: needed(node) for node in nodes}
    found = [node for node in nodes if not missing[node]]
    for node in found:
        for parent in parents[node]:
            missing[parent] -= 1
            if not missing[parent]:
                found.append(parent)
    return set(found)
