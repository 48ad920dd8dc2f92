import pytest

from logitsmith import InvalidRequest
from tests.processors.toy import Toy


@pytest.fixture(scope="module")
def toy():
    return Toy()


def accepts(toy, grammar, text):
    toy.start(text.encode(), structured_outputs={"grammar": grammar})
    return toy.allows("<eos>")


@pytest.mark.parametrize(
    ("gbnf", "good", "bad"),
    [
        ('root ::= [a-z]+ "s"', "cats", "cat"),
        ('\ufeffroot ::= "a"', "a", ""),
        ("root ::= digits [0-9]\ndigits ::= [0-9]+", "12", "1"),
        ('root ::= start "root"\nstart ::= "start" [root]', "startoroot", "start-root"),
        ('# the "root\nroot ::= "(" root ")" | [\\]"] # start: here', '(("))', "(])]"),
        ('root ::= root-2 "\\"root"\r\nroot-2 ::= "a"\r\n', 'a"root', "a"),
        ('root ::= (\n  "a" |\n  "b"\n){2,3}', "aba", "a"),
        (r'root ::= "\u00e9\x41\U0001F600\[\]"', "éA😀[]", "éA"),
        ('root ::= "a\tb\\x01\\u007f"{2}', "a\tb\x01\x7f" * 2, "a\tb\x01\x7f\x7f"),
        (r"root ::= [^\u0000-\u001F\xe9]+", "a è", "aé"),
        ('root ::= ([0-9]{2})? "x"', "12x", "1x"),
        ('root ::= "(" (root+)? ")"', "(()())", "(()"),
        ("root ::= [a&&b~~c-]+", "a&b~c-", "d"),
        ('root ::= . . "."', "\n😀.", "\n😀x"),
        ('# old Mac\rroot ::= a ""\ra ::= "::="', "::=", ""),
        ('root ::= 1st a-b a_b X x\n1st ::= "1"\na-b ::= "-"\na_b ::= "_"\nX ::= "X"\nx ::= "x"', "1-_Xx", "1_-xX"),
        ('root ::= "a" ("b" ("c")){0} "d"{ 0, 0 } "e"{0,}', "aee", "abce"),
        ('root ::= ( | "a") "b" ("c" | ) tail\ntail ::=', "b", "ac"),
    ],
)
def test_gbnf_means_what_it_says(toy, gbnf, good, bad):
    assert accepts(toy, gbnf, good) and not accepts(toy, gbnf, bad)


def test_a_wide_gbnf_rule_over_a_long_chain_of_rules(toy):
    chain = "".join(f"r{number} ::= r{number + 1}\n" for number in range(3000))
    gbnf = f'root ::= {"a | " * 5000}r0\na ::= "a"\n{chain}r3000 ::= "b"'
    assert accepts(toy, gbnf, "b") and not accepts(toy, gbnf, "ab")


@pytest.mark.parametrize(
    ("gbnf", "reason"),
    [
        ('answer ::= "a"', "there is no rule 'root'"),
        ("root ::= missing", "there is no rule 'missing'"),
        ('"a"\nroot ::= "a"', "unexpected .* on line 1"),
        ('\r\nroot ::= ("a"\nother ::= "b")', r"unclosed '\(' on line 2"),
        ('root ::= "a")', r"unexpected '\)'"),
        ('root ::= "a" | *', r"unexpected '\*'"),
        ('root ::= "a', "unclosed '\"'"),
        ('root ::= "a" %json {}', "unexpected '%'"),
        (r'root ::= "\q"', "is not the escape of a character"),
        (r"root ::= [\ud800]", "is not the escape of a character"),
    ],
)
def test_gbnf_refusals(toy, gbnf, reason):
    with pytest.raises(InvalidRequest, match=reason):
        accepts(toy, gbnf, "")
