"""What a request says of tools: the choice among them, the conversation so far, and what is refused."""

import copy
import json
from unittest import mock

import pytest

from logitsmith import InvalidRequest
from logitsmith.chat.reading import checks
from tests.chat.formats import BOTH, FAMILIES, GET, HERMES, LLAMA, TOOLS, Family, template
from tests.chat.harness import QUESTION, calls_of, tool

FIRST, SECOND = HERMES.reply.replace("</tool_call>\n", "</tool_call>|").split("|")
NOTE = {"type": "function", "function": {"name": "note"}}
CALL = {"id": "c1", "type": "function", "function": {"name": "get", "arguments": '{"city": "Ås"}'}}
HISTORY = [
    *QUESTION,
    {"role": "assistant", "content": None, "tool_calls": [CALL, CALL | {"id": "c2"}]},
    {"role": "tool", "tool_call_id": "c1", "content": "rain"},
    {"role": "tool", "tool_call_id": "c2", "content": "snow"},
]


def naming(name):
    return {"type": "function", "function": {"name": name}}


def test_a_named_tool_is_called_once(chats):
    chat, keys = chats("hermes"), {"tools": TOOLS, "tool_choice": naming("get")}
    assert calls_of(chat.script(FIRST, **keys)) == [GET]
    assert chat.script(SECOND, **keys).refused.startswith("_all")
    assert chat.script(f"{FIRST}\n{FIRST}", **keys).refused.startswith("<tool_call>")
    assert chat.script(HERMES.reply, tools=TOOLS, parallel_tool_calls=False).refused.startswith("<tool_call>")


def test_a_subset_limits_the_calls_and_not_the_prompt(chats):
    subset = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [naming("get_all")]}}
    chat = chats("hermes")
    assert chat.prompt(tools=TOOLS, tool_choice=subset) == chat.prompt(tools=TOOLS)
    assert calls_of(chat.script(SECOND, tools=TOOLS, tool_choice=subset)) == BOTH[1:]
    assert chat.script(FIRST, tools=TOOLS, tool_choice=subset).refused is not None


@pytest.mark.parametrize("keys", [{"tools": TOOLS, "tool_choice": "none"}, {"tools": []}, {"tool_choice": "auto"}])
def test_a_request_that_can_call_nothing_is_a_plain_one(chats, keys):
    request = chats("hermes").request(**keys)
    assert (request.reply_format, request.params.structured_outputs) == (None, None)
    assert chats("hermes").prompt(**keys) == "<turn>user:Hello<EOS><turn>assistant:"


def test_calls_and_results_reach_the_template_in_its_own_form(chats):
    given = copy.deepcopy(HISTORY)
    call = '<tool_call>\n{"name": "get", "arguments": {"city": "Ås"}}\n</tool_call>'
    ending = f"assistant:{call}\n{call}<EOS><turn>tool:get=rain<EOS><turn>tool:get=snow<EOS><turn>assistant:"
    assert chats("hermes").prompt(given, tools=TOOLS).endswith(ending)
    assert chats("hermes").prompt(given).endswith(ending)
    assert given == HISTORY


def test_a_template_that_ignores_tools_gets_them_as_text(chats):
    prompt = chats("described").prompt([{"role": "system", "content": "Be brief."}, *HISTORY], tools=TOOLS)
    system, question, calls, results, _ = prompt.split("<EOS>")
    assert system.startswith("<turn>system:Be brief.\n\nYou have these tools")
    assert json.dumps(TOOLS[0]["function"]["parameters"]) in system
    assert question == "<turn>user:Hello"
    listed = json.loads(calls.removeprefix("<turn>assistant:<tool_calls>").removesuffix("</tool_calls>"))
    assert listed == [{"name": "get", "arguments": {"city": "Ås"}}] * 2
    assert results.startswith("<turn>user:The result of get: rain\nThe result of get: snow")


@pytest.mark.parametrize("keys", [{}, {"chat_template_kwargs": {"tools": TOOLS}}])
def test_without_tools_a_template_that_wants_arguments_as_text_gets_them_so(keys):
    chat = Family(template("<c>{{ name + arguments }}</c>"), "").chat()
    history = [*QUESTION, {"role": "assistant", "content": "", "tool_calls": [CALL]}]
    assert 'assistant:<c>get{"city": "Ås"}</c><EOS>' in chat.prompt(history, **keys)


def test_a_caller_that_gives_the_template_its_tools_keeps_the_templates_format():
    chat = Family(template("{{ name }}{{ arguments | tojson }}"), "").chat()
    assert 'assistant:get{"city": "Ås"}get' in chat.prompt(HISTORY, chat_template_kwargs={"tools": TOOLS})


def test_earlier_calls_are_shown_when_no_more_may_be_made(chats):
    call = {"function": {"name": "get", "arguments": {"city": "Ås"}}}
    history = [*QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}]
    assert '{"city": "Ås"}' in chats("described").prompt(history, tools=TOOLS, tool_choice="none")


def test_tools_that_the_template_fails_on_are_described():
    walking = (
        "{% for each in tools or [] %}{{ each.function.parameters.properties.items() | list | length }}{% endfor %}"
    )
    chat = Family(walking + HERMES.template, "").chat()
    assert "You have these tools" not in chat.prompt(tools=TOOLS)
    assert "You have these tools" in chat.prompt(tools=[{"name": "f", "parameters": {"type": "object"}}])


def test_a_template_with_no_system_role_gets_the_tools_from_the_user():
    refusing = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    prompt = Family(refusing + FAMILIES["described"].template, "").chat().prompt(tools=TOOLS)
    assert prompt.startswith("<turn>user:You have these tools")
    assert "\n\nHello<EOS>" in prompt


@pytest.mark.parametrize("name", ["hermes", "llama"])
def test_beside_a_schema_the_reply_is_calls_or_a_valid_answer(chats, name):
    schema = {"type": "object", "properties": {"name": {"type": "string"}}, "additionalProperties": False}
    keys = {"tools": TOOLS, "params": {"structured_outputs": {"json": schema}}}
    answer = chats(name).script('{"name": "<tool_calls>"}', **keys)
    assert (answer.text, answer.finish_reason) == ('{"name": "<tool_calls>"}', "stop")
    assert chats(name).script("Hi", **keys).refused == "Hi<EOS>"
    reply = FAMILIES["described" if name == "llama" else name].reply  # Llama's own calls would look like the answer
    assert calls_of(chats(name).script(reply, **keys)) == BOTH


def test_a_tag_before_a_plain_json_call_is_not_text(chats):
    choice = chats("llama").script(f"<|python_tag|>{LLAMA.reply}", tools=TOOLS)
    assert (choice.text, calls_of(choice)) == ("", [GET])


def test_what_no_grammar_enforces_is_checked_at_the_end(chats):
    numbers = tool("f", ["x"], x={"type": "array", "items": {"type": "number"}, "uniqueItems": True})
    reply = '<tool_call>\n{"name": "f", "arguments": {"x": [1, 2]}}\n</tool_call>'
    assert calls_of(chats("hermes").script(reply, tools=[numbers])) == [("f", {"x": [1, 2]})]
    failed = chats("hermes").script(reply.replace("2", "1"), tools=[numbers])
    assert (failed.finish_reason, failed.tool_calls) == ("error", [])
    assert failed.error.startswith("the arguments for f do not fit its schema: $.x")


def test_slow_checks_use_up_a_requests_time_but_the_wait_for_the_first_does_not(chats):
    checker = checks.Checks(chats("hermes").vocabulary)
    with mock.patch.object(checks, "time", **{"monotonic.side_effect": [0, 5, 10]}):
        causes = [checker.violation({}, "1") for _ in range(3)]
    assert causes[:2] == [None, None]
    assert "used up its time" in causes[2]


def test_a_fault_beside_an_answers_schema_is_not_laid_on_the_tools_alone(chats):
    request = chats("hermes").request(tools=TOOLS, params={"structured_outputs": {"json": {"type": "wrong"}}})
    error = request.reply_format.reworded(InvalidRequest("structured_outputs: #/type is wrong", "structured_outputs"))
    assert str(error) == "tools, or the schema of the answer: #/type is wrong"


def test_a_stop_string_inside_a_call_leaves_no_call(chats):
    choice = chats("hermes").script(HERMES.reply, tools=TOOLS, params={"stop": ["days"]})
    assert (choice.tool_calls, choice.finish_reason, choice.stop_reason) == ([], "stop", "days")


def said(**fields):
    return {"tools": TOOLS, "messages": [*QUESTION, {"role": "assistant", "content": None, **fields}]}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tools": TOOLS[0]}, "tools: must be a list"),
        ({"tools": [NOTE] * 513}, "tools: must be a list of at most 512"),
        ({"tools": ["note"]}, r"tools\[0\]: must be"),
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\].type: must be"),
        ({"tools": [naming("a b")]}, r"tools\[0\].function.name: must be 1 to 128"),
        ({"tools": [NOTE, NOTE]}, r"tools\[1\].function.name: must differ"),
        ({"tools": [{"name": "f", "parameters": {"type": "string"}}]}, "parameters: must be the JSON schema of an obj"),
        ({"tools": [{"name": "f", "input_schema": {}}]}, "input_schema: must be named parameters"),
        ({"tools": [{"name": "f", "strict": 1}]}, "strict: must be true or false"),
        ({"tools": [{"name": "f", "description": "x" * 300_000}]}, "tools: must be at most 262,144 bytes"),
        ({"tools": [lambda city: 0]}, r"tools\[0\]: .*docstring"),
        ({"tool_choice": "required"}, "tool_choice: needs at least one tool in tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, 'tool_choice: must be "none"'),
        (
            {"tools": TOOLS, "tool_choice": naming("nope")},
            "tool_choice: must name a function that is in tools, got 'nope'",
        ),
        ({"tools": TOOLS, "tool_choice": {"allowed_tools": {"tools": []}}}, "allowed_tools: must have the mode"),
        ({"tools": TOOLS, "parallel_tool_calls": 2}, "parallel_tool_calls: must be true or false"),
        ({"separate_reasoning": "yes"}, "separate_reasoning: must be true or false"),
        ({"tools": TOOLS, "output_ids": [1]}, "output_ids: cannot be used with tools"),
        ({"tools": TOOLS, "params": {"structured_outputs": {"regex": "a"}}}, "structured_outputs: must be json or"),
        ({"tools": TOOLS, "messages": None, "prompt": "Hi"}, "tools: can be used only with messages"),
        (said(), r"messages\[1\].content: must be text"),
        (said(tool_calls=[NOTE["function"]]), r"messages\[1\].tool_calls\[0\]: must be"),
        (said(tool_calls=[{"function": {"name": "f", "arguments": "{"}}]), "arguments: must be JSON"),
        (said(tool_calls=[{"function": {"name": "f", "arguments": "[1]"}}]), "arguments: must be a JSON object"),
    ],
)
def test_a_refusal_names_its_cause(chats, keys, message):
    with pytest.raises(InvalidRequest, match=message):
        chats("hermes").request(**keys)
