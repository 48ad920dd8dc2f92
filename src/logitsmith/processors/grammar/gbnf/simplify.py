"""Rewrites that keep a grammar's language."""

from collections import Counter, defaultdict
from collections.abc import Set

from logitsmith.processors.grammar.gbnf.nodes import Kind, Node, derived, joined, reachable

_MOST_DEPTH = 16  # of groups, in which a rule's use of itself is looked for
_MANY_TEXTS = 32


def loop_tail_recursion(root: Node, rules: Set[Node]) -> None:
    """Rewrite `a ::= x a | y` as `a ::= x* y`. llguidance's parser would grow with each round of the first."""
    for rule in rules & derived(reachable(root), _productive_children_needed):
        loops, exits = _by_ending(rule.children, rule, rules, 0)
        if loops and rule not in loops:
            loop = Node(Kind.REPEAT, [joined(Kind.CHOICE, loops)])
            rule.children = [Node(Kind.SEQUENCE, [loop, joined(Kind.CHOICE, exits)])]


def _by_ending(alternatives: list[Node], rule: Node, rules: Set[Node], depth: int) -> tuple[list[Node], list[Node]]:
    """What comes before `rule` in the alternatives that end with it, and the other alternatives."""
    loops: list[Node] = []
    exits: list[Node] = []
    for node in alternatives:
        if node is rule:
            loops.append(Node(Kind.SEQUENCE))
            continue
        start, endings = _start_and_endings(node) if node not in rules and depth < _MOST_DEPTH else ([], [])
        inner_loops, inner_exits = _by_ending(endings, rule, rules, depth + 1)
        if inner_loops:
            loops.append(_followed(start, inner_loops))
            exits.append(_followed(start, inner_exits))
        else:
            exits.append(node)
    return loops, exits


def _start_and_endings(node: Node) -> tuple[list[Node], list[Node]]:
    """The node as a sequence and a choice that follows it. Both are empty for a node of any other form."""
    if node.kind is Kind.SEQUENCE:
        return node.children[:-1], node.children[-1:]
    if node.kind is Kind.CHOICE:
        return [], node.children
    if node.kind is Kind.REPEAT and (node.least, node.most) == (0, 1):
        return [], [*node.children, Node(Kind.SEQUENCE)]
    return [], []


def _followed(start: list[Node], endings: list[Node]) -> Node:
    ending = joined(Kind.CHOICE, endings)
    is_empty = ending.kind is Kind.SEQUENCE and not ending.children
    return joined(Kind.SEQUENCE, start if is_empty else [*start, ending])


def drop_dead_ends(root: Node) -> None:
    """Remove whatever no text fits, so that every prefix that is allowed can be finished.

    If `root` can never end, as in `root ::= line root`, the ways that go on for ever are kept too.
    """
    nodes = reachable(root)
    productive = derived(nodes, _productive_children_needed)
    if root not in productive:
        productive |= _endless(nodes, productive)
    if root not in productive:
        raise ValueError("no text fits it, since the rule 'root' can neither end nor go on")
    for node in nodes:
        if node.kind is Kind.CHOICE:
            node.children = [child for child in node.children if child in productive]
        elif node.kind is Kind.REPEAT and (node.most == 0 or node.children[0] not in productive):
            node.kind, node.children = Kind.SEQUENCE, []


def _endless(nodes: list[Node], productive: Set[Node]) -> set[Node]:
    """The nodes that never end, but can take text for ever. Sequences lose the items that are thus never reached."""
    stuck = {node for node in nodes if node not in productive}
    for node in stuck:
        if node.kind is Kind.SEQUENCE:
            del node.children[next(index for index, child in enumerate(node.children) if child in stuck) + 1 :]
    ending = [node for node in nodes if node in productive and node.most != 0]
    with_text = derived(ending, lambda node: 0 if node.text or node.ranges else 1)
    advancing = {node for node in stuck if node.kind is Kind.SEQUENCE and not with_text.isdisjoint(node.children)}
    while True:
        endless = derived(list(stuck), lambda node: 0 if node in advancing else 1)
        if not (cut_off := {node for node in advancing if node.children[-1] not in endless}):
            return endless
        advancing.difference_update(cut_off)


def _productive_children_needed(node: Node) -> int:
    if node.kind is Kind.CHOICE or (node.kind is Kind.CLASS and not node.ranges):
        return 1
    return 0 if node.kind is Kind.REPEAT and not node.least else len(node.children)


def flatten_loops(root: Node) -> None:
    """Rewrite `(x+ | y)*` as `(x | y)*`, outside lexemes. In the first, the parser tries every way to divide a run."""
    nodes = reachable(root, stop=Kind.LEXEME)
    other_uses = Counter([root, *(child for node in nodes for child in node.children)])
    looping = [node for node in nodes if _is_loop(node)]  # these repeat their children, or an outer loop does
    for node in looping:
        for child in node.children:
            other_uses[child] -= 1
            if not other_uses[child] and child.kind is Kind.CHOICE:
                looping.append(child)
    for node in nodes:
        if _is_loop(node) and not other_uses[node]:
            node.most = 1


def _is_loop(node: Node) -> bool:
    return node.kind is Kind.REPEAT and node.least <= 1 and node.most is None


def share_prefixes(root: Node) -> None:
    """Make a tree of each choice among many texts. llguidance's parser follows only 2,000 alternatives at once."""
    choices = [node for node in reachable(root) if node.kind is Kind.CHOICE]
    for choice in choices:
        texts = dict.fromkeys(child.text for child in choice.children if child.kind is Kind.TEXT)
        if len(texts) < _MANY_TEXTS:
            continue
        rests: dict[str, list[Node]] = defaultdict(list)
        for text in texts:
            rests[text[0]].append(Node(Kind.TEXT, text=text[1:]) if text[1:] else Node(Kind.SEQUENCE))
        choice.children = [child for child in choice.children if child.kind is not Kind.TEXT]
        for first, endings in rests.items():
            choices.append(Node(Kind.CHOICE, endings))
            choice.children.append(Node(Kind.SEQUENCE, [Node(Kind.TEXT, text=first), choices[-1]]))
