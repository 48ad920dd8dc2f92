"""Writes a grammar as Lark, with a definition for each node that has children, since Lark limits nesting."""

import json

from logitsmith.processors.grammar.gbnf.nodes import Kind, Node, Ranges

_MOST_TAIL_DEPTH = 32


def write_lark(root: Node, opaque_classes: bool) -> str:
    """llguidance factors the first bytes out of a lexeme's alternatives, and panics if two then come out alike, as in
    `[éè] | ("é" | "è")`. With `opaque_classes` a class is an intersection, which is not factored but may be slower.
    """
    writer = _Writer(opaque_classes)
    lines = [f"start: {writer.word(root, False)}"]
    for name, node, in_lexeme in writer.named:  # the list grows as definitions use further nodes
        words = [writer.word(child, in_lexeme) for child in node.children]
        if node.kind is Kind.REPEAT:
            lines.append(f"{name}: ({words[0]}){_counts(node)}")
        elif node.kind is Kind.CHOICE:
            lines.append(f"{name}: " + " | ".join(words))
        else:
            # In a lexeme llguidance joins neighbouring texts, but for the last item. It panics on alternatives that
            # differ only in how they are joined, as `"a" "bc" | "abc"` do. An empty last item makes them the same.
            lines.append(f"{name}: " + " ".join([*words, '""'] if in_lexeme and _has_short_tail(node) else words))
    return "\n".join(lines)


class _Writer:
    """Names nodes. In Lark a lexeme's name is in capitals, and a rule's is not."""

    def __init__(self, opaque_classes: bool) -> None:
        self._opaque_classes = opaque_classes
        self.named: list[tuple[str, Node, bool]] = []  # a name, its node, and whether that is inside a lexeme
        self._names: dict[tuple[Node, bool], str] = {}

    def word(self, node: Node, in_lexeme: bool) -> str:
        if node.kind is Kind.CLASS and self._opaque_classes and in_lexeme and node.ranges[-1][1] > 0x7F:
            return f"({_regex(node.ranges)} & /(?s:.)+/)"
        if node.kind is Kind.LEXEME:
            node, in_lexeme = node.children[0], True
        if node.kind is Kind.TEXT:
            return json.dumps(node.text) if in_lexeme else " ".join(map(json.dumps, node.text))
        if node.kind is Kind.CLASS:
            return _regex(node.ranges)
        if node.kind is Kind.TOKEN:
            return node.text
        if not node.children:
            return '""'
        if (node, in_lexeme) not in self._names:
            name = self._names[node, in_lexeme] = f"{'R' if in_lexeme else 'r'}{len(self.named)}"
            self.named.append((name, node, in_lexeme))
        return self._names[node, in_lexeme]


def _has_short_tail(node: Node) -> bool:
    """Joining copies the last item. In a long chain of rules that each end in the next, that takes quadratic time."""
    for _ in range(_MOST_TAIL_DEPTH):
        if not node.children or node.kind is Kind.REPEAT or (node.kind is Kind.CHOICE and len(node.children) > 1):
            return True
        node = node.children[-1]
    return False


def _counts(repeat: Node) -> str:
    short = {(0, None): "*", (1, None): "+", (0, 1): "?"}
    return short.get((repeat.least, repeat.most), f"{{{repeat.least},{repeat.most or ''}}}")


def _regex(ranges: Ranges) -> str:
    members = ("-".join(f"\\x{{{end:x}}}" for end in dict.fromkeys(ends)) for ends in ranges)
    return f"/[{''.join(members)}]/"
