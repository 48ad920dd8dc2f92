"""Thinking before calls, and `separate_reasoning`."""

from unittest import mock

import pytest

from tests.chat.formats import BOTH, GEMMA, GET, HARMONY, HERMES, TOOLS
from tests.chat.harness import calls_of

THOUGHT = "A <tool_call> is needed."
OPENED = {"chat_template_kwargs": {"opened": "<think>\n"}}
SHIPPED = {
    "start_anchor": "<turn>assistant:",
    "fields": {
        "thinking": {"open": "<|channel>thought\n", "close": "<channel|>"},
        "tool_calls": {
            "open_pattern": r"<\|tool_call>call:(?P<name>\w+)",
            "close": "<tool_call|>",
            "repeats": True,
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            "transform": {"name": "{name}", "arguments": "{content}"},
        },
        "content": {"close": "<EOS>"},
    },
}


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
@pytest.mark.parametrize(("start", "keys"), [("<think>\n", {}), ("\n<think>", {}), ("", OPENED)])
def test_thinking_is_free_and_holds_no_call(chats, tool_choice, start, keys):
    thinking = f"{start}{THOUGHT}\n</think>"
    keys = keys | {"tools": TOOLS, "tool_choice": tool_choice}
    together = chats("hermes").script(f"{thinking}\n\n{HERMES.reply}", **keys)
    assert (together.text, together.reasoning, calls_of(together)) == (thinking, None, BOTH)
    apart = chats("hermes").script(f"{thinking}\n\n{HERMES.reply}", separate_reasoning=True, **keys)
    assert (apart.text, apart.reasoning, calls_of(apart)) == ("", THOUGHT, BOTH)


def test_thinking_does_not_excuse_a_required_call(chats):
    chat = chats("hermes")
    assert chat.script("<think>a</think>No.", tools=TOOLS, tool_choice="required").refused == "No.<EOS>"
    assert chat.script("<think>a", tools=TOOLS, tool_choice="required").refused == "<EOS>"


def test_a_model_that_does_not_think_may_do_so_only_if_the_request_says_so(chats):
    chat, keys = chats("described"), {"tools": [TOOLS[1]], "tool_choice": "required", "separate_reasoning": True}
    reply = '<think>a</think><tool_calls>[{"name": "get_all", "arguments": {}}]</tool_calls>'
    assert chat.script(reply, **keys).refused.startswith("hink>")
    choice = chat.script(reply, params={"thinking_start": "<think>"}, **keys)
    assert (choice.reasoning, calls_of(choice)) == ("a", [("get_all", {})])


def test_a_thinking_budget_leads_on_to_the_call(chats):
    params = {"thinking_token_budget": 5, "thinking_end": ["</think>", "<tool_call>"]}
    keys = {"tools": [TOOLS[1]], "tool_choice": "required", "parallel_tool_calls": False, **OPENED}
    choice = chats("hermes").random(1, params=params, separate_reasoning=True, **keys)
    assert calls_of(choice) == [("get_all", {})]


@pytest.mark.parametrize(
    ("reply", "keys", "reasoning", "text"),
    [
        ("<think>\na b\n</think>\n\nc <think>d\n", {}, "a b", "c <think>d\n"),
        ("a\n</think>\n\nc", OPENED, "a", "c"),
        ("<think></think> c", {}, None, "c"),
        ("<think>a </th", {}, "a </th", ""),
        (" c </think> d", {}, None, " c </think> d"),
        ("<thi", {}, None, "<thi"),
        ("[a]b", {"params": {"thinking_start": "[", "thinking_end": ["]"]}}, "a", "b"),
    ],
)
@pytest.mark.parametrize("name", ["hermes", "described"])
def test_reasoning_is_separated_without_tools(chats, name, reply, keys, reasoning, text):
    choice = chats(name).script(reply, separate_reasoning=True, **keys)
    assert (choice.reasoning, choice.text, choice.finish_reason) == (reasoning, text, "stop")


def test_a_schema_waits_for_the_thinking_that_the_prompt_opens(chats):
    params = {"structured_outputs": {"json": {"type": "integer"}}}
    choice = chats("hermes").script("a</think>12", separate_reasoning=True, params=params, **OPENED)
    assert (choice.reasoning, choice.text) == ("a", "12")


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_channels_are_thinking_answer_and_calls(chats, tool_choice):
    thinking = "<|channel|>analysis<|message|>Use to=functions.x<|end|><|start|>assistant"
    keys = {"tools": TOOLS, "separate_reasoning": True}
    called = chats("harmony").script(thinking + HARMONY.reply, tool_choice=tool_choice, **keys)
    assert (called.reasoning, called.text, calls_of(called)) == ("Use to=functions.x", "", [GET])
    answered = chats("harmony").script(thinking + "<|channel|>final<|message|>Hi", **keys)
    assert (answered.reasoning, answered.text) == ("Use to=functions.x", "Hi")
    named_late = chats("harmony").script(thinking + "<|channel|>commentary" + HARMONY.reply, **keys)
    assert (named_late.text, calls_of(named_late)) == ("", [GET])


def test_a_channel_needs_no_thinking_before_it_and_leaves_no_header_in_the_text(chats):
    keys = {"tools": TOOLS, "separate_reasoning": True}
    assert chats("harmony").script("<|channel|>final<|message|>Hi", **keys).text == "Hi"
    preamble = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
    called = chats("harmony").script(preamble + HARMONY.reply, **keys)
    assert (called.text, calls_of(called)) == ("Wait.", [GET])


def test_the_parser_that_a_model_ships_sorts_its_text_and_agrees_on_its_calls():
    chat = GEMMA.chat(response_template=SHIPPED)
    reply = f"<|channel>thought\nA call then.\n<channel|>Wait.\n{GEMMA.reply}"
    with mock.patch.object(chat.tokenizer, "get_response_parser", wraps=chat.tokenizer.get_response_parser) as used:
        choice = chat.script(reply, tools=TOOLS, separate_reasoning=True)
    assert used.call_args.kwargs["prefix"] == "<turn>assistant:"
    assert (choice.reasoning, choice.text, calls_of(choice)) == ("A call then.", "Wait.", BOTH)
    parsed = chat.tokenizer.parse_response(GEMMA.reply, prefix="")
    assert [(call["name"], call["arguments"]) for call in parsed["tool_calls"]] == BOTH


def test_a_parser_for_another_version_of_transformers_is_passed_over():
    chat = HERMES.chat(response_template=SHIPPED | {"version": 99})
    choice = chat.script("<|channel>thought a<channel|>b", separate_reasoning=True)
    assert (choice.reasoning, choice.text) == ("a", "b")


def test_a_block_that_a_shipped_parser_finds_inside_the_answer_joins_no_words():
    reply = "One <|channel>thought\na<channel|>two"
    choice = GEMMA.chat(response_template=SHIPPED).script(reply, separate_reasoning=True)
    assert (choice.reasoning, choice.text) == ("a", "One two")


def test_thinking_is_streamed_though_a_shipped_parser_would_wait_for_its_end():
    fields = {"thinking": {"open_pattern": r"(?:<think>)?(?=[\s\S]*?</think>)", "close": "</think>"}, "content": {}}
    choice = HERMES.chat(response_template=SHIPPED | {"fields": fields}).script("<think>ab", separate_reasoning=True)
    assert ([delta.reasoning for delta in choice.deltas if delta.reasoning], choice.text) == (["a", "b"], "")
