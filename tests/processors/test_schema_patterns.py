"""Patterns that llguidance cannot read, and negated ones, match what Python's `re` matches."""

import itertools
import random
import re

import pytest

from tests.processors.schema_language import SchemaLanguage

TEXTS = ["".join(letters) for length in range(5) for letters in itertools.product("ab-", repeat=length)]


def random_pattern(chance, depth=2):
    def atom():
        if depth and chance.random() < 0.35:
            opening = chance.choice(["(", "(?:", "(?=", "(?!"])
            count = chance.choice(["", "?", "*"]) if len(opening) == 1 else ""
            return f"{opening}{random_pattern(chance, depth - 1)}){count}"
        character = chance.choice(["a", "b", "-", ".", r"\w", "[^a]", "[a-]"])
        return character + chance.choice(["", "", "", "*", "+?", "{1,2}", r"\b", "(?<!b)", "$"])

    options = ["".join(atom() for _ in range(chance.randint(1, 3))) for _ in range(chance.choice([1, 1, 2]))]
    return "|".join(chance.choice(["", "^", "^", r"\b"] if depth == 2 else [""]) + option for option in options)


def check_random_pattern(seed):
    """Returns how many of it and its negation are served."""
    pattern, served = random_pattern(random.Random(seed)), 0
    matching = {text for text in TEXTS if re.search(pattern, text)}
    for schema, expected in (({"pattern": pattern}, matching), ({"not": {"pattern": pattern}}, set(TEXTS) - matching)):
        try:
            language = SchemaLanguage({"type": "string"} | schema)
        except ValueError as error:
            assert "`lenient`" in str(error) or not expected, schema
        else:
            assert set(filter(language.has, TEXTS)) == expected, schema
            served += 1
    return served


def test_random_patterns():
    assert sum(map(check_random_pattern, range(40))) > 45


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        ("^{a}$", "{a}", "a"),
        ("^((?!ab)[a-z])+$", "ba", "cabc"),
        (r"\b(?:high|low)\b", "so-low", "slow"),
        (r"^\<[^]\>$", "<\n>", "<>"),
        (r"^[[a]$", "[", "b"),
        (r"^(?!aws:)[\p{L}:]+$", "é:b", "aws:b"),
        (r"^(?!\s*$)\u00e9?[\w-. ]+$", "é-. ", " "),
        (r"^https?://[a-z.]{1,256}\.[a-z()]{1,6}\b([-a-z()/]*)$", "http://a.bc/d", "http://a.("),
        (r"^(?=.*\d)(?=.*[A-Z]).{4,64}$", "abC1", "abc1"),
    ],
)
def test_a_pattern_in_javascripts_syntax(pattern, good, bad):
    language = SchemaLanguage({"type": "string", "pattern": pattern})
    assert language.has(good) and not language.has(bad)
