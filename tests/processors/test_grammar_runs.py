"""Long runs of optional items are refused before llguidance sees them, however they are spelled."""

import json

import pytest

from logitsmith import InvalidRequest
from logitsmith.params import StructuredOutputs
from logitsmith.params.limits import MAX_OPTIONAL_RUN
from logitsmith.processors.grammar.source import lark_source
from tests.processors.toy import Toy

REFUSED = "at most 1,000 optional items in a row"
IN_A_REGEX = [".*", "a??", " ?", r"\x41{0,3}", r"\p{L}*", r"\(?", "[]|(]?", "[[:alpha:])]*", "(a|)", "(?:ab)?", "(a*)+"]
IN_A_REGEX += ["(?x)a ? # b\n"]
IN_LARK = ['"a"?', '"a"i*', '["a" "b"]', '"a".."z"{0,2}', '("|" | "")', "/a*/i", r'"\""? ', "(B\n| /c?/) // d\n"]
IN_LARK += ["B~0..2", "~B", '~("a" B)', "/a ? /x"]


def regex_forms(pattern):
    yield {"regex": f"x(y|{pattern}z)"}
    yield {"grammar": f"start: /{pattern}/"}
    yield {"json": {"items": {"pattern": pattern}}}
    yield {"json": {"patternProperties": {pattern: {}}}}
    yield {"grammar": "start: %json " + json.dumps({"pattern": pattern})}


def check_the_edge(forms):
    for language in forms(MAX_OPTIONAL_RUN):
        lark_source(StructuredOutputs(**language))
    for language in forms(MAX_OPTIONAL_RUN + 1):
        with pytest.raises(ValueError, match=REFUSED):
            lark_source(StructuredOutputs(**language))


@pytest.mark.parametrize("item", IN_A_REGEX)
def test_a_run_in_a_regex(item):
    check_the_edge(lambda count: regex_forms(item * count))


@pytest.mark.parametrize("item", IN_LARK)
def test_a_run_in_a_terminal(item):
    check_the_edge(lambda count: [{"grammar": f'start: A\nA: "x" ({f"{item} " * count})\nB: "b"'}])


def test_a_run_that_is_made_of_other_terminals():
    def doubled(times):
        rules = "".join(f"r{number} ::= r{number + 1} (r{number + 1})\n" for number in range(times))
        return StructuredOutputs(grammar=f'root ::= r0\n{rules}r{times} ::= "a"?')

    lark_source(doubled(9))
    with pytest.raises(ValueError, match=REFUSED):
        lark_source(doubled(10))


@pytest.mark.parametrize("item", ["a?b", "a+?", r"\?", "[*]", "a{10}", "(a?|b)c", "a?|"])
def test_optional_items_that_make_no_run_are_not_counted(item):
    for language in regex_forms(item * 3 * MAX_OPTIONAL_RUN):
        lark_source(StructuredOutputs(**language))


def test_the_largest_run_that_fits_the_size_limit_is_refused_at_the_door():
    with pytest.raises(InvalidRequest, match=f"^structured_outputs: must have {REFUSED}"):
        Toy().start(b"", structured_outputs={"grammar": "root ::= " + ".*" * 130_000})
