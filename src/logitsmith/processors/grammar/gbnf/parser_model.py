"""Which lexemes the parser can expect at the same time. The answers hold all that can happen, and maybe more."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import NamedTuple

from logitsmith.processors.grammar.gbnf.nodes import Kind, Node, Spend, TooComplex, Use, uses_in

_MOST_DEPTH = 16
_MOST_STACKS = 3  # more than this at one point of a text are a sign of ambiguity, in which their number soon explodes

# For each shared node that was entered, the use after which the parser goes on; innermost last. A tail call adds none.
# The outer uses that all threads have in common are left out, which keeps the number of rows finite. None stands for
# any stack at all.
Stack = tuple[Use, ...] | None


class Thread(NamedTuple):
    """One way to read the text so far, which has come to the start of `node`, or to its end."""

    node: Node
    at_end: bool
    stack: Stack


Row = frozenset[Thread]  # at the starts of the lexemes that can come next


class ParserModel:
    def __init__(self, root: Node, is_nullable: Callable[[Node], bool], spend: Spend) -> None:
        self._root, self._is_nullable, self._spend = root, is_nullable, spend
        self._uses = uses_in(root)
        self._shared = {node for node, uses in self._uses.items() if len(uses) > 1 or node is root}
        self._return_point, self._exits = cache(self._find_return_point), cache(self._find_exits)
        spend(len(self._uses))

    def openings(self, stack: Stack) -> list[frozenset[Thread]]:
        """Where no lexeme has just ended: at the start, and after each special token."""
        tokens = (Thread(node, True, None) for node in self._uses if node.kind is Kind.TOKEN)
        return [frozenset([Thread(self._root, False, stack)]), frozenset(tokens)]

    def past(self, threads: list[Thread]) -> frozenset[Thread]:
        """The threads at the ends of their lexemes, without the outer uses that they have in common."""
        if any(thread.stack is None for thread in threads):
            return frozenset(Thread(thread.node, True, None) for thread in threads)
        stacks = {thread.stack or () for thread in threads}
        if len(stacks) > _MOST_STACKS:
            raise TooComplex
        levels = list(zip(*stacks, strict=False))
        common = next((depth for depth, uses in enumerate(levels) if len(set(uses)) > 1), len(levels))
        return frozenset(Thread(node, True, (stack or ())[common:]) for node, _, stack in threads)

    def rows_from(self, threads: Iterable[Thread]) -> Iterator[Row]:
        """Threads may come to the end of their stacks. They all go on after the same use, so each use gives a row."""
        tasks: list[tuple[Row, list[Thread]]] = [(frozenset(), list(threads))]
        seen = set()
        for earlier, moving in tasks:
            found, left = self._advance(moving)
            self._spend(sum(len(self._exits(node)) for node in left))
            for use in frozenset.intersection(*map(self._exits, left)) if left else [None]:
                if use is None:
                    yield earlier | found
                    continue
                row = frozenset(thread._replace(stack=_joined((use,), thread.stack)) for thread in earlier | found)
                self._spend(1 + len(row))
                if (row, use) not in seen:
                    seen.add((row, use))
                    tasks.append((row, self._after(use, ())))

    def _advance(self, threads: list[Thread]) -> tuple[Row, set[Node]]:
        """Follow the threads to their next lexemes. Also returns the shared nodes that they leave with no stack."""
        found, seen, left = set(), set(threads), set()
        for thread in threads:
            node, at_end, stack = thread
            onward = []
            if not at_end:
                onward = self._into(node, stack)
                if node.kind is Kind.LEXEME:
                    found.add(thread)
            elif stack is None or node not in self._shared:
                onward = [after for use in self._uses[node] for after in self._after(use, stack)]
            elif stack:
                onward = self._after(stack[-1], stack[:-1])
            else:
                left.add(node)
            self._spend(1 + len(onward))
            threads += [other for other in onward if other not in seen]
            seen.update(onward)
        return frozenset(found), left

    def _into(self, node: Node, stack: Stack) -> list[Thread]:
        end = Thread(node, True, stack)
        if node.kind is Kind.LEXEME:
            return [end] if self._is_nullable(node) else []
        if node.kind is Kind.SEQUENCE:
            return [self._entering((node, 0), stack) if node.children else end]
        children = [self._entering((node, index), stack) for index in range(len(node.children))]
        return [*children, end] if node.kind is Kind.REPEAT and not node.least else children

    def _after(self, use: Use, stack: Stack) -> list[Thread]:
        parent, index = use
        if _is_last(use):
            return [Thread(parent, True, stack)]
        if parent.kind is Kind.REPEAT:
            return [self._entering(use, stack), Thread(parent, True, stack)]
        return [self._entering((parent, index + 1), stack)]

    def _entering(self, use: Use, stack: Stack) -> Thread:
        parent, index = use
        child = parent.children[index]
        if child in self._shared and not _is_last(point := self._return_point(use)):
            stack = _joined(stack, (point,))
        return Thread(child, False, stack)

    def _find_return_point(self, use: Use) -> Use:
        """The nearest use, from this one outwards, that has more after it or ends a shared node."""
        while _is_last(use) and use[0] not in self._shared:
            self._spend(1)
            (use,) = self._uses[use[0]]
        return use

    def _find_exits(self, shared: Node) -> frozenset[Use | None]:
        """The uses after which the parser can go on once the node has ended. None is the end of the text."""
        exits: set[Use | None] = set()
        ended, seen = [shared], {shared}
        for node in ended:
            self._spend(1 + len(self._uses[node]))
            for point in map(self._return_point, self._uses[node]):
                if not _is_last(point):
                    exits.add(point)
                elif point[0] not in seen:
                    seen.add(point[0])
                    ended.append(point[0])
        return frozenset(exits | {None} if self._root in seen else exits)


def _is_last(use: Use) -> bool:
    """Whether the parent always ends with it."""
    parent, index = use
    if parent.kind is Kind.REPEAT:
        return parent.most == 1
    return parent.kind is Kind.CHOICE or index + 1 == len(parent.children)


def _joined(outer: Stack, inner: Stack) -> Stack:
    """A stack that repeats a use could grow for ever, so it is forgotten."""
    if outer is None or inner is None:
        return None
    stack = outer + inner
    return stack if len(set(stack)) == len(stack) <= _MOST_DEPTH else None
