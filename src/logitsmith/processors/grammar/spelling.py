"""Turns the text that a grammar forces into the tokens that a model would write."""

from logitsmith.contracts import Vocabulary
from logitsmith.processors.grammar.child.messages import Forced
from logitsmith.processors.grammar.pool import non_text_tokens

MOST_TOKENS = 16


def spell(forced: Forced, vocabulary: Vocabulary, endings: frozenset[int]) -> list[int]:
    """The tokenizer's own spelling, up to the first token that the grammar would mask or that could be merged."""
    text, certain = forced
    if not certain:
        return []
    try:
        encoded = vocabulary.encode(text.decode(errors="ignore"))  # the text may start or end inside a character
    except Exception:  # a `ByteTokenizer` need not encode, and a model's own tokenizer code may raise anything
        return []
    tokens, rest, non_text = list[int](), text[:certain], non_text_tokens(vocabulary)
    for token in encoded[:MOST_TOKENS]:
        data = vocabulary.token_bytes[token] if token < vocabulary.size else b""
        if not data or not rest.startswith(data) or token in endings or token in non_text:
            break
        tokens.append(token)
        rest = rest.removeprefix(data)
    return tokens
