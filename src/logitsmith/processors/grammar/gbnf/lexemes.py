"""Chooses the parts of a grammar that llguidance's lexer matches, and leaves the rest to its parser.

The lexer is many times faster, but greedy: it ends a lexeme only when no lexeme can take the next byte, and never goes
back. So as two lexemes, `[a-z]+ "s"` could never end. Lexemes start as large as they can be, and those that could run
past an end are split until none can. A lexeme of one character never can.
"""

from contextlib import suppress
from dataclasses import replace
from itertools import groupby

from logitsmith.processors.grammar.gbnf.nodes import Kind, Node, TooComplex, derived, joined, reachable, unwrapped
from logitsmith.processors.grammar.gbnf.overruns import OverrunFinder
from logitsmith.processors.grammar.gbnf.simplify import flatten_loops, share_prefixes


def with_lexemes(root: Node) -> Node:
    """The same language, with its lexemes marked. Outside them, each character is a lexeme."""
    if root in _regular(root):
        return _lexeme(root)
    share_prefixes(root)
    finder = OverrunFinder()
    for with_stacks in (True, False):
        with suppress(TooComplex):
            return _without_overruns(_with_largest_lexemes(root), finder, with_stacks)
    flatten_loops(root)
    return root


def _without_overruns(root: Node, finder: OverrunFinder, with_stacks: bool) -> Node:
    while overrunning := finder.find(root, with_stacks):
        for lexeme in overrunning:
            _split(lexeme)
        flatten_loops(root)
    return root


def _regular(root: Node) -> set[Node]:
    """The nodes that a lexeme can be: those with no recursion and no special token under them."""
    return derived(reachable(root), lambda node: 1 if node.kind is Kind.TOKEN else len(node.children))


def _lexeme(node: Node) -> Node:
    return Node(Kind.LEXEME, [node])


def _with_largest_lexemes(root: Node) -> Node:
    """A copy in which neighbouring regular items are one lexeme, as are the regular alternatives of a choice."""
    regular = _regular(root)
    copies = {node: replace(node, children=[]) for node in reachable(root) if node not in regular}
    for node, copy in copies.items():
        children = sorted(node.children, key=regular.__contains__) if node.kind is Kind.CHOICE else node.children
        for is_regular, run in groupby(children, regular.__contains__):
            if is_regular:
                copy.children.append(_lexeme(joined(node.kind, list(run))))
            else:
                copy.children += [copies[child] for child in run]
    return copies[root]


def _split(lexeme: Node) -> None:
    """Hand the lexeme's outermost operation to the parser. Each operand becomes a lexeme."""
    node = unwrapped(lexeme.children[0])
    if node.kind is Kind.TEXT:
        node = Node(Kind.SEQUENCE, [Node(Kind.TEXT, text=character) for character in node.text])
    lexeme.kind, lexeme.least, lexeme.most = node.kind, node.least, node.most
    lexeme.children = [_lexeme(child) for child in node.children]
