"""A large body is parsed in pieces, to the same value or the same refusal."""

import json
from unittest import mock

import pydantic_core
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from logitsmith.params import InvalidRequest, json_reader, limits

TEXTS = st.text('a,:[]{}"\\ é', max_size=6)
VALUES = st.recursive(
    st.none() | st.integers(0, 999) | TEXTS,
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(TEXTS, inner, max_size=5),
    max_leaves=20,
)
EDITS = st.lists(st.tuples(st.integers(0, 200), st.sampled_from([*',:[]{}"\\ 1', ""]), st.integers(0, 1)), max_size=2)


def outcome(parse, body):
    try:
        return repr(parse(body, allow_inf_nan=False))
    except ValueError:
        return "refused"


@settings(max_examples=300)
@given(VALUES, st.sampled_from([None, 0, 3]), EDITS, st.integers(1, 12))
@example([1, 2], None, [(5, ",", 0)], 2)
@example([1, 2], None, [(1, ",", 0)], 1)
@example({"a": 1, "b": 2}, None, [(10, "a", 1)], 3)
def test_pieces_give_what_one_call_gives(value, indent, edits, piece):
    text = json.dumps(value, indent=indent, ensure_ascii=False)
    for at, inserted, removed in edits:
        text = text[: at % len(text)] + inserted + text[at % len(text) + removed :] or " "
    with mock.patch.object(json_reader, "PIECE_BYTES", piece):
        assert outcome(json_reader.parse, text.encode()) == outcome(pydantic_core.from_json, text.encode())


def test_no_call_of_the_parser_gets_more_than_a_piece():
    value = {"a": [list(range(30_000)), {str(key): [key] for key in range(20_000)}]}
    with mock.patch.object(pydantic_core, "from_json", wraps=pydantic_core.from_json) as parse:
        assert json_reader.parse(json.dumps(value).encode(), allow_inf_nan=False) == value
    assert max(len(call.args[0]) for call in parse.call_args_list) <= json_reader.PIECE_BYTES + 2


def test_too_many_lists_are_refused_before_any_is_made():
    body = json.dumps([[]] * limits.MAX_BODY_CONTAINERS).encode()
    with mock.patch.object(pydantic_core, "from_json") as parse, pytest.raises(InvalidRequest, match="262,144 lists"):
        json_reader.parse(body, allow_inf_nan=False)
    parse.assert_not_called()
