"""A reply with many logprobs is written as it is read, so that it takes neither the memory nor the GIL."""

import json

import pytest

from logitsmith.server.runtime.json_writer import BLOCK_CHARACTERS, Nested, blocks, encode, pieces
from tests.server.live import events
from tests.server.replies import joined, only, rounded


@pytest.mark.parametrize("value", [{}, [], [{}], [{"a": [1]}, 2, None], {1: {None: "\u2028"}, "": [[{}]]}, "é"])
def test_pieces_make_the_same_json(value):
    expected = json.dumps({"list": [value, value], "none": [], "plain": value}, separators=(",", ":"))
    for write in (encode, lambda lazy: "".join(pieces(lazy))):
        assert write({"list": iter([value, value]), "none": iter([]), "plain": value}) == expected


def test_a_block_takes_only_its_own_items():
    items = iter(["x" * BLOCK_CHARACTERS, "later"])
    next(blocks(pieces({"choices": Nested(iter([{"logprobs": items}]))})))
    assert list(items) == ["later"]


def test_a_long_reply_reads_like_short_ones(server):
    body = {"prompt": "a" * 40, "echo": True, "logprobs": 100, "prompt_logprobs": 5, "max_tokens": 2, "temperature": 0}
    short = server.http.post("/v1/completions", json=body)
    whole = server.http.post("/v1/completions", json=body | {"n": 8})
    stream = server.http.post("/v1/completions", json=body | {"n": 8, "stream": True})
    assert ("content-length" in short.headers, "content-length" in whole.headers) == (True, False)
    expected = rounded([only(short.json()) | {"index": index} for index in range(8)])
    assert whole.json()["choices"] == expected
    assert joined(events(stream.iter_lines())) == expected
