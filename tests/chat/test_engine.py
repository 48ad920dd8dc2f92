"""Tools through `LLM`, beside the engine's other features."""

import pickle

import pytest

from logitsmith import LLM, InvalidRequest, SamplingParams
from tests import manual
from tests.chat.formats import TOOLS, XML
from tests.chat.harness import QUESTION, byte_tokenizer, calls_of, tool
from tests.engine.tiny import save_model

UNITS = [tool("unit", ["u", "v"], u={"enum": ["c", "f"]}, v={"type": "string", "maxLength": 4})]
ONE_CALL = {"tools": UNITS, "tool_choice": "required", "parallel_tool_calls": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calling")
    tokenizer = byte_tokenizer(XML.template, ["<turn>"], XML.added)
    eos = tokenizer.eos_token_id
    model = save_model(folder, vocab_size=len(tokenizer), max_position_embeddings=2048, eos_token_id=eos)
    model.generation_config.eos_token_id = eos
    model.generation_config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder)


def test_the_manuals_example_runs():
    assert calls_of(manual.run("docs/tools.md")["choice"]) == [("get_weather", {"city": "Rome"})]


def test_drafts_and_preemption_change_no_call(folder):
    params = SamplingParams(n=4, seed=1, max_tokens=200)
    plain = LLM(folder, speculation=False).chat(QUESTION, params, **ONE_CALL)[0]
    crowded = LLM(folder, kv_cache_tokens=len(plain.prompt_token_ids) + 200)
    choices = crowded.chat(QUESTION, params, **ONE_CALL)[0].choices
    assert list(map(calls_of, choices)) == list(map(calls_of, plain.choices))
    assert {choice.finish_reason for choice in choices} == {"tool_calls"}
    assert min(crowded._engine.counts().preemptions, crowded._engine.counts().accepted_draft_tokens) > 0


def test_a_stream_has_the_pieces_of_the_call(llm):
    params = SamplingParams(seed=1)
    [call] = llm.chat(QUESTION, params, **ONE_CALL)[0].choices[0].tool_calls
    pieces = [piece for delta in llm.stream({"messages": QUESTION, **ONE_CALL}, params) for piece in delta.tool_calls]
    assert "".join(piece["function"]["arguments"] for piece in pieces) == call["function"]["arguments"]


def test_a_search_finds_calls(llm):
    params = SamplingParams(seed=1, max_tokens=200, search={"method": "best_of", "samples": 2})
    choice = llm.chat(QUESTION, params, **ONE_CALL)[0].choices[0]
    assert (choice.finish_reason, choice.tool_calls[0]["function"]["name"]) == ("tool_calls", "unit")


def test_a_call_can_be_closed_in_time(llm):
    language = {"json_object": True, "finish_in_budget": True}
    params = SamplingParams(n=4, seed=1, max_tokens=90, structured_outputs=language)
    tools = [tool("say", ["text"], text={"type": "string"})]
    for choice in llm.chat(QUESTION, params, tools=tools, tool_choice="required")[0].choices:
        assert (choice.finish_reason, len(calls_of(choice)) > 0) == ("tool_calls", True)


def test_a_refusal_says_which_conversation(llm):
    with pytest.raises(InvalidRequest, match=r"messages\[0\].content: .*in request 1"):
        llm.chat([QUESTION, [{"role": "user"}]], tools=TOOLS)


def test_a_choice_that_was_pickled_before_tool_calls_has_none(llm):
    choice = llm.chat(QUESTION, SamplingParams(max_tokens=1))[0].choices[0]
    del choice.tool_calls, choice.reasoning
    loaded = pickle.loads(pickle.dumps(choice))
    assert (loaded.tool_calls, loaded.reasoning) == ([], None)
