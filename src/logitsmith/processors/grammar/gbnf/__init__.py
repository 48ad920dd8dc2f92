"""GBNF as llguidance's Lark, with the meaning that it has in llama.cpp.

llguidance's own converter takes quadratic time, misreads some grammars, and lets its greedy lexer change the language.
"""

from collections.abc import Container

from logitsmith.processors.grammar.gbnf.lark import write_lark
from logitsmith.processors.grammar.gbnf.lexemes import with_lexemes
from logitsmith.processors.grammar.gbnf.reader import read_rules
from logitsmith.processors.grammar.gbnf.simplify import drop_dead_ends, loop_tail_recursion


def lark_of(gbnf: str, special_ids: Container[int] = (), opaque_classes: bool = False) -> str:
    """Raises ValueError for what is not GBNF, and for a grammar that no text fits. See `write_lark` for the flag."""
    rules = read_rules(gbnf, special_ids)
    loop_tail_recursion(rules["root"], set(rules.values()))
    drop_dead_ends(rules["root"])
    return write_lark(with_lexemes(rules["root"]), opaque_classes)
