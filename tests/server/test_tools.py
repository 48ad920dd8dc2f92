"""Tool calls and separate reasoning over HTTP. tests/chat has the formats, and tests/clients the agent libraries."""

import json

import openai
import pytest

from tests.chat.harness import tool
from tests.server.replies import only

UNIT = tool("unit", ["u"], u={"enum": ["c", "f"]})
CALLS = (
    '<tool_calls>[{"name": "unit", "arguments": {"u": "c"}}, {"name": "unit", "arguments": {"u": "f"}}]</tool_calls>'
)


@pytest.fixture
def saying(tokenizer):
    """Fields that make the real model write a text and end, as far as its grammar allows."""
    return lambda text: {
        "processors": {"golden_token_injector": {"expected_token_ids": tokenizer.encode(text + tokenizer.eos_token)}}
    }


def arguments(calls):
    return [json.loads(call["function"]["arguments"]) for call in calls]


def test_a_whole_reply_and_a_stream_have_the_same_parts(real_server, saying, conforms):
    fields = {"tools": [UNIT], "separate_reasoning": True, "thinking_start": "<think>", "temperature": 0}
    fields |= saying(f"<think>Both.</think>\nWait.\n{CALLS}")
    whole, chunks = real_server.chat(**fields), real_server.chat(stream=True, **fields)
    conforms("CreateChatCompletionResponse", whole)
    for chunk in chunks:
        conforms("CreateChatCompletionStreamResponse", chunk)
    message = only(whole)["message"]
    assert (message["reasoning_content"], message["content"]) == ("Both.", "Wait.")
    assert (arguments(message["tool_calls"]), only(whole)["finish_reason"]) == ([{"u": "c"}, {"u": "f"}], "tool_calls")
    deltas = [only(chunk)["delta"] for chunk in chunks]
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == "Both."
    assert "".join(delta["content"] or "" for delta in deltas) == "Wait."
    pieces = [piece for delta in deltas for piece in delta.get("tool_calls", ())]
    streamed = ["".join(piece["function"]["arguments"] for piece in pieces if piece["index"] == at) for at in (0, 1)]
    assert streamed == [call["function"]["arguments"] for call in message["tool_calls"]]
    assert only(chunks[-1])["finish_reason"] == "tool_calls"


def test_each_choice_has_its_own_call_and_no_content(real_server):
    reply = real_server.chat(tools=[UNIT], tool_choice={"type": "function", "function": {"name": "unit"}}, n=2)
    messages = [choice["message"] for choice in reply["choices"]]
    assert [(message["content"], len(message["tool_calls"])) for message in messages] == [(None, 1)] * 2
    assert messages[0]["tool_calls"][0]["id"] != messages[1]["tool_calls"][0]["id"]


def test_a_call_that_is_cut_short_is_left_out(real_server):
    choice = only(real_server.chat(tools=[UNIT], tool_choice="required", max_tokens=14))
    assert (choice["finish_reason"], choice["message"]) == (
        "length",
        {"role": "assistant", "refusal": None, "content": ""},
    )


def test_a_schema_that_is_refused_is_a_fault_of_tools(real_server):
    numbers = tool("f", x={"type": "array", "items": {"type": "number"}, "uniqueItems": True})
    numbers["function"]["strict"] = True
    with pytest.raises(openai.BadRequestError, match=r"tools: in the rule for-f-.*uniqueItems") as refused:
        real_server.chat(tools=[numbers])
    assert refused.value.param == "tools"
