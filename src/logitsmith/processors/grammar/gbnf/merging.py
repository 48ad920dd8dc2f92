"""Finds the lexemes that may run on into themselves, since two in a row say no more than one.

In `node ::= [^<]+ | "<b>" node* "</b>"`, a greedy lexer never reads two texts in a row, and no output is lost by that.
Splitting such a text into characters would be right too, but the parser's work would grow with the text's length.
"""

from collections.abc import Iterator

from logitsmith.processors.grammar.gbnf.nodes import Kind, Node, Ranges, Spend, derived, reachable, unwrapped, uses_in


class Merging:
    def __init__(self, root: Node, spend: Spend) -> None:
        self._spend = spend
        nodes = reachable(root)
        spend(len(nodes))
        self._nullable = derived(nodes, _nullable_children_needed)
        self._uses = uses_in(root)

    def merges(self, lexeme: Node) -> bool:
        """Whether, wherever the lexeme follows itself, the grammar also allows the two texts as one lexeme.

        That is so if they can only meet as the end of one round of a repeat and the start of the next, at the same
        point in it. What comes before the first and what comes after the second then make one round.
        """
        if not _is_closed(lexeme.children[0]):
            return False
        starting, ending = self._with_at_edge(lexeme, -1), self._with_at_edge(lexeme, 1)
        for node in ending:
            for parent, index in self._uses[node]:
                if not starting.isdisjoint(self._neighbours(parent, index, 1)):
                    return False
                repeats = parent.kind is Kind.REPEAT and parent.most != 1 and node in starting
                if repeats and (parent.least > 1 or not self._has_one_way_down(node, lexeme, starting | ending)):
                    return False
        return True

    def _with_at_edge(self, lexeme: Node, direction: int) -> set[Node]:
        """The nodes whose text can start with the lexeme (-1), or end with it (1)."""
        found, seen = [lexeme], {lexeme}
        for node in found:
            for parent, index in self._uses[node]:
                if parent not in seen and self._nullable.issuperset(self._neighbours(parent, index, direction)):
                    seen.add(parent)
                    found.append(parent)
        return seen

    def _neighbours(self, parent: Node, index: int, direction: int) -> Iterator[Node]:
        """The items of a sequence that can touch the one at `index`, on one side."""
        self._spend(1)
        while parent.kind is Kind.SEQUENCE and 0 <= (index := index + direction) < len(parent.children):
            self._spend(1)
            yield parent.children[index]
            if parent.children[index] not in self._nullable:
                return

    def _has_one_way_down(self, node: Node, lexeme: Node, among: set[Node]) -> bool:
        while node is not lexeme:
            self._spend(len(node.children))
            ways = [child for child in node.children if child in among]
            if len(ways) > 1 or node.most not in (1, None):
                return False
            (node,) = ways
        return True


def _nullable_children_needed(node: Node) -> int:
    if node.kind is Kind.SEQUENCE:
        return len(node.children)
    return 0 if node.kind is Kind.REPEAT and not node.least else 1


def _is_closed(node: Node) -> bool:
    """Whether any two of its texts, joined, make another. This knows `x*`, `x+` and the like of `[a-z] [a-z0-9]*`."""
    node = unwrapped(node)
    *start, loop = map(unwrapped, node.children if node.kind is Kind.SEQUENCE and node.children else [node])
    if loop.kind is not Kind.REPEAT or loop.most is not None:
        return False
    return all(_is_within(item, unwrapped(loop.children[0]).ranges) for item in start)


def _is_within(node: Node, ranges: Ranges) -> bool:
    return node.kind is Kind.CLASS and all(
        any(low <= first and last <= high for low, high in ranges) for first, last in node.ranges
    )
