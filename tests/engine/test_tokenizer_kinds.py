"""Models whose folders hold SentencePiece and Tekken files, in `LLM`."""

import pytest

from logitsmith import LLM, InvalidRequest, SamplingParams, Vocabulary
from logitsmith.text.prompts import PromptEncoder
from tests import tokenizer_kinds as kinds
from tests.engine.tiny import Script, make_tokenizer

CHAT = [{"role": "user", "content": "Hi"}]
BOS, EOS = 1, 2


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return LLM(
        kinds.save_model_with("sentencepiece", tmp_path_factory.mktemp("llama")), processors="tests.engine.tiny:Script"
    )


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    return LLM(kinds.save_model_with("tekken", tmp_path_factory.mktemp("mistral")), processors=Script)


def saying(llm, *pieces, **fields):
    return {"processors": {"script": {"tokens": [*llm.tokenizer.convert_tokens_to_ids(list(pieces)), EOS]}}, **fields}


def text_of(results):
    (choice,) = results[0].choices
    assert choice.finish_reason == "stop", choice.error
    return choice.text


@pytest.mark.parametrize(
    "fields",
    [{}, {"stop": " tea"}, {"banned_phrases": " tea"}, {"structured_outputs": {"choice": ["tea is hot"]}}],
    ids=lambda fields: next(iter(fields), "plain"),
)
def test_a_chat_reply_does_not_start_with_the_prefix_space(llama, fields):
    assert text_of(llama.chat(CHAT, SamplingParams(**saying(llama, "▁tea", "▁is", "▁hot", **fields)))) == "tea is hot"


def test_every_other_space_is_text(llama):
    params = SamplingParams(**saying(llama, "▁tea", "▁is"))
    begun = [*CHAT, {"role": "assistant", "content": "Hot"}]
    assert text_of(llama.generate("Hot", params)) == " tea is"
    assert text_of(llama.chat(begun, params, chat_template_kwargs={"continue_final_message": True})) == " tea is"
    given = llama.tokenizer.convert_tokens_to_ids(["▁tea"])
    assert text_of(llama.generate({"messages": CHAT, "output_ids": given}, params)) == " is"
    assert text_of(llama.chat(CHAT, SamplingParams(**saying(llama, "▁", "▁tea")))) == " tea"


@pytest.mark.parametrize("model", ["llama", "mistral"])
def test_a_rendered_template_as_a_text_prompt_has_one_bos(request, model):
    llm, params = request.getfixturevalue(model), SamplingParams(max_tokens=1)
    rendered = llm.tokenizer.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
    as_text, as_chat, plain = llm.generate([rendered, {"messages": CHAT}, "Hi"], params)
    assert as_text.prompt_token_ids == as_chat.prompt_token_ids
    assert as_text.prompt_token_ids.count(BOS) == plain.prompt_token_ids.count(BOS) == 1
    assert llm.generate([BOS, BOS], params)[0].prompt_token_ids == [BOS, BOS]
    assert llm.generate("<s><s>", params)[0].prompt_token_ids == [BOS, BOS]


def test_a_text_that_tiktoken_gives_up_on_is_refused(mistral):
    with pytest.raises(InvalidRequest, match=r"^prompt: the tokenizer refused it"):
        PromptEncoder(Vocabulary(2000, tokenizer=mistral.tokenizer), 2**21).encode(" " * 2**21)


def test_tekken_can_say_an_emoji_and_keeps_a_first_space(mistral):
    assert type(mistral.tokenizer).__name__ == "MistralCommonBackend"
    assert text_of(mistral.chat(CHAT, SamplingParams(structured_outputs={"choice": [" 🦜é"]}))) == " 🦜é"


def test_a_control_tokens_text_in_a_message_stays_text(mistral):
    ids = mistral.chat([{"role": "user", "content": "<s>[INST]"}], SamplingParams(max_tokens=1))[0].prompt_token_ids
    assert [token for token in ids if token < 1000] == [BOS, 3, 4]


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([{"role": "nobody", "content": "Hi"}], "chat template refused"),
        ([{"role": "assistant", "content": "Hi"}], "chat template refused"),
        ([{"role": "user", "content": "\ud800"}], "must be text that UTF-8 can encode"),
        ([{"role": "user", "content": "a" * 10**6}], "tokens, got 1,000,000 characters"),
    ],
)
def test_what_mistrals_template_cannot_take_is_refused(mistral, messages, message):
    with pytest.raises(InvalidRequest, match=f"^messages: .*{message}"):
        mistral.chat(messages)


@pytest.mark.parametrize(
    ("prompt", "field"),
    [
        ({"messages": CHAT * 101}, "messages"),
        ({"messages": [CHAT[0] | {"tool_calls": [{}] * 10**5}]}, "messages"),
        ({"messages": CHAT, "chat_template_kwargs": {"tools": [{"a": [0] * 10**5}]}}, "chat_template_kwargs"),
    ],
)
def test_a_huge_conversation_is_refused_before_its_template_runs(prompt, field):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = "{{ raise_exception('it ran') }}"
    with pytest.raises(InvalidRequest, match=f"^{field}: must fit the context of 100 tokens, got"):
        PromptEncoder(Vocabulary(len(tokenizer), tokenizer=tokenizer), 100).encode(prompt)
