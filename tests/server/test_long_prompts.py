"""A long text is counted piece by piece, since tokenising megabytes at once takes gigabytes."""

from unittest import mock

import pytest

from logitsmith.contracts import Vocabulary
from logitsmith.engine import prompts
from logitsmith.params import InvalidRequest
from tests.engine.tiny import TURN, VOCAB, make_tokenizer

LIMIT, PIECE = 1000, 100


@pytest.fixture
def encoder(monkeypatch):
    monkeypatch.setattr(prompts, "_PIECE", PIECE)
    return prompts.PromptEncoder(Vocabulary(VOCAB, tokenizer=make_tokenizer()), LIMIT)


@pytest.mark.parametrize("as_chat", [False, True])
def test_a_text_far_past_the_limit_is_refused_by_its_start(encoder, as_chat):
    text = "a" * 5 * LIMIT
    prompt = {"messages": [{"role": "user", "content": text}]} if as_chat else text
    with (
        mock.patch.object(encoder, "_ids", wraps=encoder._ids) as tokenize,
        pytest.raises(InvalidRequest, match="characters exceed the context of 1,000 tokens"),
    ):
        encoder.encode(prompt)
    assert sum(len(call.args[0]) for call in tokenize.call_args_list) < 1.5 * LIMIT


def test_a_text_at_the_limit_is_taken_though_the_pieces_cut_its_tokens(encoder):
    text = "a" + "<turn>" * (LIMIT - 1)
    assert encoder.encode(text)[0][1:] == [TURN] * (LIMIT - 1)
    with pytest.raises(InvalidRequest, match="1,001 tokens exceed the context of 1,000"):
        encoder.encode("a" + text)
