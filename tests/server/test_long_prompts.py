"""A long text is counted piece by piece, since tokenising megabytes at once takes gigabytes."""

import contextvars
from unittest import mock

import pytest

from logitsmith.contracts import Vocabulary
from logitsmith.params import InvalidRequest
from logitsmith.params.turns import on_borrow, on_give_way
from logitsmith.server.openai.errors import ApiError
from logitsmith.server.runtime.memory import Memory
from logitsmith.text import prompts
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
        pytest.raises(InvalidRequest, match=r"context of 1,000 tokens, got .* characters"),
    ):
        encoder.encode(prompt)
    assert sum(len(call.args[0]) for call in tokenize.call_args_list) < 1.5 * LIMIT


def test_a_text_at_the_limit_is_taken_though_the_pieces_cut_its_tokens(encoder):
    text = "a" + "<turn>" * (LIMIT - 1)
    assert encoder.encode(text)[0][1:] == [TURN] * (LIMIT - 1)
    with pytest.raises(InvalidRequest, match="context of 1,000 tokens, got 1,001 tokens"):
        encoder.encode("a" + text)


def test_the_counting_ends_when_nobody_waits_for_it(encoder):
    context = contextvars.copy_context()
    context.run(on_give_way.set, mock.Mock(side_effect=[None, None, ConnectionError]))
    with pytest.raises(ConnectionError):
        context.run(encoder.encode, "a" * 5 * LIMIT)


@pytest.mark.parametrize(("others_mib", "tokens", "status"), [(0, 50_000, None), (60, 50_000, 429), (0, 99_000, 413)])
def test_the_memory_for_tokenising_is_counted_while_it_lasts(others_mib, tokens, status):
    encoder = prompts.PromptEncoder(Vocabulary(VOCAB, tokenizer=make_tokenizer()), 100_000)
    memory, context = Memory(128 * 2**20), contextvars.copy_context()
    memory.open(None).take(others_mib * 2**20)
    before = memory.used
    context.run(on_borrow.set, memory.open(None).borrow)
    if status:
        with pytest.raises(ApiError) as refusal:
            context.run(encoder.encode, "<turn>" * tokens)
        assert refusal.value.status == status
    else:
        assert context.run(encoder.encode, "<turn>" * tokens)[0][-tokens:] == [TURN] * tokens
    assert memory.used == before
