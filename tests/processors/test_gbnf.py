"""GBNF, held to a plain recogniser: at every prefix, the mask and EOS must be the same."""

import codecs
import os
import random

import pytest
import torch

from logitsmith import ByteTokenizer, InvalidRequest, Sampler, SamplingParams
from logitsmith.processors.grammar.gbnf import lark_of, overruns
from tests.processors.gbnf_reference import LETTERS, Recogniser, gbnf_of, random_grammar, random_language, random_markup
from tests.processors.test_grammar_sources import accepts
from tests.processors.toy import Toy

EFFORT = int(os.environ.get("LOGITSMITH_TEST_EFFORT", "1"))
SINGLE = [bytes([byte]) for byte in sorted(set((LETTERS + "z").encode()))]
LONG = [text.encode() for text in ("aa", "ab", "ba", "aab", "b(", "((", "a\n", "\n\n", "é", "è", "éè", "日", "(é")]
TOKENS = [b"<eos>", *SINGLE, *LONG, b"a\xc3", b"\xa9a", b"\xa8\xc3", b"\x97\xa5b"]


@pytest.fixture(scope="module")
def sampler():
    tokenizer = ByteTokenizer(TOKENS, encode=lambda text: [], special_token_ids=[0])
    return Sampler(len(TOKENS), eos_token_ids=[0], tokenizer=tokenizer)


def expected_tokens(recogniser, output):
    allowed = {token for token in range(1, len(TOKENS)) if is_prefix(recogniser, output + TOKENS[token])}
    text, unfinished = decoded(output)
    return allowed | {0} if not unfinished and recogniser.accepts(text) else allowed


def decoded(data):
    text, used = codecs.utf_8_decode(data, "strict", False)
    return text, data[used:]


def is_prefix(recogniser, data):
    try:
        text, unfinished = decoded(data)
    except UnicodeDecodeError:
        return False
    if not unfinished:
        return recogniser.is_prefix(text)
    # A character that is in no grammar stands for all the others that start with these bytes.
    other = (unfinished + b"\xbf\xbf").decode(errors="ignore")
    return any(recogniser.is_prefix(text + c) for c in [*LETTERS, other] if c.encode().startswith(unfinished))


def check_random_grammar(sampler, make_grammar, seed, translate=str):
    chance = random.Random(seed)
    grammar = make_grammar(chance)
    recogniser, gbnf = Recogniser(grammar), gbnf_of(grammar)
    sampler.remove("a")
    if not recogniser.is_prefix(""):
        with pytest.raises(InvalidRequest, match="no text fits"):
            sampler.add("a", SamplingParams(structured_outputs={"grammar": gbnf}))
        return
    sampler.add("a", SamplingParams(structured_outputs={"grammar": translate(gbnf)}))
    for _ in range(4):
        tokens = []
        for _ in range(6):
            sampler.sync("a", tokens)
            output = b"".join(TOKENS[token] for token in tokens)
            allowed = set(sampler.probabilities(torch.zeros(1, len(TOKENS)), ["a"])[0].nonzero().flatten().tolist())
            assert allowed == expected_tokens(recogniser, output), f"after {output!r} in\n{gbnf}"
            if not allowed - {0}:
                break
            tokens.append(chance.choice(sorted(allowed - {0})))


@pytest.mark.parametrize("make_grammar", [random_grammar, random_language, random_markup])
def test_random_grammars(sampler, make_grammar):
    for seed in range(70 * EFFORT):
        check_random_grammar(sampler, make_grammar, seed)


def test_with_no_time_to_choose_lexemes_each_character_is_one(sampler, monkeypatch):
    monkeypatch.setattr(overruns, "_MOST_STEPS", 0)  # a child process would not see this, so it is given the Lark
    for seed in range(30 * EFFORT):
        check_random_grammar(sampler, random_grammar, f"split {seed}", translate=lark_of)


@pytest.fixture(scope="module")
def toy():
    return Toy()


TEA = 'root ::= item "\\n"\nitem ::= word | "<" item ">"\nword ::= [a-z]+ gap\ngap ::= [ \\n]*'
NESTED = ' | "(" root ")"'


@pytest.mark.parametrize(
    ("gbnf", "good", "bad"),
    [
        (TEA, "tea\n", "tea"),
        (TEA, "<tea\n>\n", "<tea\n\n"),
        ('root ::= [a-z]+ inner\ninner ::= "s"' + NESTED, "cats", "cat"),
        ('root ::= "é"+ inner\ninner ::= "è"' + NESTED, "ééè", "éé"),
        ('root ::= inner "bd"\ninner ::= "a" | "abc"' + NESTED, "abd", "abc"),
        ("root ::= word{2,}\nword ::= [a-z]+" + NESTED, "ab", "a"),
        ("root ::= word word\nword ::= [a-z]+" + NESTED, "ab", "a"),
        ('root ::= ("<" word | word ">" | word "-" word)*\nword ::= [a-z]+' + NESTED, "<ab>", "<a>"),
        (r'root ::= [a\-c]+ "\-"', "a-c-", "b-"),
        ('root ::= "a" "bc" | "abc" | "é" [é] | "éé"', "abc", "ab"),
        ('root ::= "a" ("bc" | "bd") | "ab" ("c" | "d") | "a" ("bc" [x]+) | "abc" [x]+', "abcx", "abdx"),
        ('root ::= "---\nstart: " [0-9]', "---\nstart: 1", "---"),
        ('root ::= [éè] | ("é" | "è")', "è", "ê"),
        ('root ::= ([日旦āa] | ("日" | "旦")) [^a]*' + NESTED, "(旦é)", "(旧)"),
        ("root ::= [^a] | ([À-ß] | [à-ÿ])", "é", "a"),
        ('root ::= "a"{2}{2} "b"+?', "aaaa", "aa"),
        ('root ::= "a" [] [^] [z-ab]', "ab", "az"),
        (r"root ::= [^\uD800-\uDFFF] [\x00-\U00FFFFFF]", "a😀", "a"),
        ("root ::= " + '("a" ' * 200 + ")?" * 200, "a" * 200, "a" * 201),
        ("root ::= r0\nr999 ::=\n" + "".join(f"r{n} ::= [ab] r{n + 1}\n" for n in range(999)), "a" * 999, "a" * 998),
        ("root ::= [a-z] root | [.]", "a" * 5000 + ".", "a" * 5000),
        ('root ::= item ("," root)?\nitem ::= "x"' + NESTED, "x," * 3000 + "(x)", "x,"),
        ("root ::= node*\nnode ::= [^()]+" + NESTED, "tea " * 1500 + "(is) hot", "(tea"),
        ('root ::= node*\nnode ::= [^()]+ | "a("' + NESTED, "tea " * 1500 + "a(", "b("),
        ("root ::= word+\nword ::= " + " | ".join(f'"{n}"' for n in range(1000, 3600)) + NESTED, "10003599(2000)", "1"),
    ],
    ids=lambda value: ascii(value[:40]),
)
def test_a_text_is_taken_if_any_way_to_read_it_fits(toy, gbnf, good, bad):
    assert accepts(toy, gbnf, good) and not accepts(toy, gbnf, bad)


@pytest.mark.parametrize("dead_end", ["endless", r"[^\x00-\U0010FFFF]", "[z-a]", '("c" endless)+'])
def test_a_way_that_cannot_be_finished_is_never_opened(toy, dead_end):
    rules = f'\nway ::= "b" {dead_end}\nendless ::= "(" endless ")"'
    toy.start(structured_outputs={"grammar": 'root ::= "x" | way' + rules})
    assert toy.allows_only("x")


@pytest.mark.parametrize("dead_end", ["left", r"[^\x00-\U0010FFFF]", '("c" [z-a])+', "[z-a] root"])
def test_a_root_that_never_ends_is_served_unless_it_cannot_go_on(toy, dead_end):
    rules = f'\nway ::= "b" {dead_end}\nleft ::= "" left "c"\nline ::= [x-z]+ "s\\n"'
    toy.start(b"xs\nyzs\n" * 500, structured_outputs={"grammar": "root ::= line root | way" + rules})
    assert toy.allows_only("x", "y", "z")
    with pytest.raises(InvalidRequest, match="no text fits"):
        toy.start(structured_outputs={"grammar": 'root ::= "x" way' + rules})


@pytest.mark.parametrize("spelling", ["<tool>", "<[{}]>"])
def test_a_special_token_is_asked_for_by_its_text_or_id(toy, spelling):
    token = spelling.format(*toy.ids("<tool>"))
    grammar = {"grammar": f'root ::= [a-z]* ({token} [0-9]+ last)\nlast ::= "1" | {token}'}
    toy.start(["a", "<tool>", "2", "1"], structured_outputs=grammar)
    assert toy.allows("<eos>", "<tool>") and not toy.allows("<")


@pytest.mark.parametrize(
    ("gbnf", "reason"),
    [
        *((f"root ::= {token}", "must be a special one") for token in ("!<tool>", "<[97]>", "<[9999]>", "<[1-5]>")),
        ('root ::= "a"{3,2}', "maximum below its minimum"),
    ],
)
def test_refusals(toy, gbnf, reason):
    with pytest.raises(InvalidRequest, match=reason):
        accepts(toy, gbnf, "")


DATA = r"""
root   ::= (list | quoted | number) gap
list   ::= "[" gap (root ("," gap root)*)? "]"
quoted ::= "\"" ([^"\\] | "\\" .)* "\""
number ::= "-"? [0-9]+ ("." [0-9]+)?
"""
# As llama.cpp writes an object with optional properties: each rule ends in the next.
OPTIONAL = (
    'root ::= "{" (' + " | ".join(f"pair{n} rest{n}" for n in range(20)) + ')? "}"\ngap ::= " "?\nrest19 ::= ""\n'
)
OPTIONAL += "".join(f'pair{n} ::= "key{n}:" gap {"value" if n % 3 else "quoted gap"}\n' for n in range(20))
OPTIONAL += "".join(f'rest{n} ::= ("," gap pair{n + 1})? rest{n + 1}\n' for n in range(19))
ARITHMETIC = r"""
root ::= (sum "=" gap atom "\n")+
sum  ::= atom ([-+] atom)*
atom ::= "'" [^']* "'" gap | [0-9]+ gap | "(" gap sum ")" gap
gap  ::= [ \n]*
"""
STATEMENTS = r"""
root  ::= ("int" gap name "=" value ";" | name "(" value ")" ";" | "if" "(" value ")" "{" root "}" | note)*
value ::= name | [0-9]+ | name "(" value ")" | "(" gap value gap ")"
name  ::= [a-z_] [a-z_0-9]*
note  ::= "//" [^\n]* "\n" | "/*" ([^*] | "*" [^/])* "*/"
gap   ::= [ \n]+
"""


@pytest.mark.parametrize(
    "gbnf",
    [
        DATA + r'gap ::= | " " | "\n" [ \t]{0,20}',
        DATA + r"gap ::= ([ \t\n] gap)?",
        DATA.replace('"," gap', 'gap "," gap') + r"gap ::= [ \t\n]*",
        'root ::= "[" gap value ("," gap "\\"name\\"" gap value)? "]"\ngap ::= " "?' + DATA.replace("root", "value"),
        'root ::= node*\nnode ::= [^<]+ | "<b>" node* "</b>"',
        'root ::= [^() ]+ | "(" (root " "*)* ")"',
        OPTIONAL + DATA.replace("root", "value"),
        ARITHMETIC,
        STATEMENTS,
    ],
    ids=lambda gbnf: ascii(gbnf[-40:]),
)
def test_free_text_in_an_ordinary_grammar_is_left_to_the_lexer(gbnf):
    """The parser would take a hundred times as long for it. In Lark, only a lexeme's name is in capitals."""
    names = [line.partition(":")[0] for line in lark_of(gbnf).splitlines() if r"\x{10ffff}" in line]
    assert names and all(map(str.isupper, names))
