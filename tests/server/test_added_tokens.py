"""A tokenizer that adds BOS and a first space to the prompt, as Llama's and Mistral's do."""

import pytest
from tokenizers import pre_tokenizers, processors

from logitsmith import LLM
from logitsmith.server.openai.protocol import CompletionRequest
from logitsmith.server.openai.replies import CompletionReply, _offsets_in
from logitsmith.server.openai.request_builder import RequestBuilder
from tests.engine.tiny import TURN, drain, make_tokenizer, save_model
from tests.server.replies import encode, only


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("bos"), make_tokenizer()
    save_model(folder)
    backend = tokenizer.backend_tokenizer
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    backend.post_processor = processors.TemplateProcessing("<turn> $A", special_tokens=[("<turn>", TURN)])
    tokenizer.save_pretrained(folder)
    return LLM(folder)._engine


@pytest.mark.parametrize(("add", "ids", "offsets"), [(True, [TURN], [0, 0, 0, 1, 2]), (False, [], [0, 0, 1, 2])])
def test_what_the_tokenizer_adds_is_scored_but_not_echoed(engine, add, ids, offsets):
    fields = {"prompt": "a b", "echo": True, "logprobs": 0, "max_tokens": 0, "return_token_ids": True}
    body = CompletionRequest.parse(fields | {"add_special_tokens": add})
    reply = CompletionReply(body, "bos", engine.sampler.vocabulary)
    reply.requests = RequestBuilder(engine).requests(body, reply.prompts, reply.id)
    engine.submit(reply.requests[0])
    (delta,) = drain(engine)
    delta.request_id = 0
    choice = only(reply.whole([delta]))
    assert (choice["text"], choice["prompt_token_ids"]) == ("a b", ids + encode(" a b"))
    assert choice["logprobs"]["text_offset"] == offsets


@pytest.mark.parametrize(
    ("text", "seen", "end"),
    [("a\x04b\x06c!", "abc!", 5), ("cafe\u0301 e\u0301!", "café é!", 8), ("\u1112\u1161\u11ab!", "한!", 3)],
)
def test_offsets_keep_up_with_a_prompt_that_the_tokenizer_cleans(engine, text, seen, end):
    assert list(_offsets_in(text, encode(seen), engine.sampler.vocabulary))[-1] == end == text.index("!")
