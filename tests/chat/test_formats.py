"""Each family's format is learned from its template, enforced, and read back."""

import json

import jsonschema
import pytest

from tests.chat.formats import BOTH, FAMILIES, GET, HERMES, TOOLS, Family, template
from tests.chat.harness import QUESTION, Chat, calls_of, tool
from tests.tokenizer_kinds import tokenizer_of

each_family = pytest.mark.parametrize("name", FAMILIES)


def expected(name):
    return BOTH if "get_all" in FAMILIES[name].reply else [GET]


@each_family
@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_a_family_calls_in_its_own_words(chats, name, tool_choice):
    choice = chats(name).script(FAMILIES[name].reply, tools=TOOLS, tool_choice=tool_choice)
    assert choice.refused is None
    assert (calls_of(choice), choice.text, choice.finish_reason) == (expected(name), "", "tool_calls")
    assert len({call["id"] for call in choice.tool_calls}) == len(choice.tool_calls)


@each_family
def test_text_is_free_and_may_come_before_calls(chats, name):
    text = "Ö <tool <b>to=x [TOOL] {}\n"
    plain = chats(name).script(text, tools=TOOLS)
    assert (plain.text, plain.tool_calls, plain.finish_reason) == (text, [], "stop")
    both = chats(name).script(text + FAMILIES[name].reply, tools=TOOLS)
    if name == "llama":  # its calls are plain JSON, which an answer may hold too
        assert (both.text, both.tool_calls) == (text + FAMILIES[name].reply, [])
    else:
        assert (both.text, calls_of(both)) == (text.rstrip(), expected(name))


@each_family
def test_a_call_cannot_leave_its_schema_or_name_another_tool(chats, name):
    reply = FAMILIES[name].reply
    assert chats(name).script(reply.replace("3", "0"), tools=TOOLS).refused.startswith("0")
    assert chats(name).script(reply.replace("get", "got"), tools=TOOLS).refused.startswith("ot")
    assert chats(name).script(reply.replace("Å", "Å" * 8), tools=TOOLS).refused is not None
    assert chats(name).script(reply[: reply.index("days")], tools=TOOLS).refused == "<EOS>"
    assert chats(name).script("No.", tools=TOOLS, tool_choice="required").refused == "No.<EOS>"


@each_family
def test_a_random_model_makes_only_valid_calls(chats, name):
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
    strict = [{"function": each["function"] | {"strict": True}} for each in TOOLS]  # so that the grammar is whole
    for seed in range(4):
        choice = chats(name).random(seed, '"}]<>/\n', tools=strict, tool_choice="required", parallel_tool_calls=False)
        [(called, arguments)] = calls_of(choice)
        jsonschema.validate(arguments, schemas[called] | {"additionalProperties": False})
        assert choice.finish_reason == "tool_calls"


@pytest.mark.parametrize("name", ["hermes", "xml", "gemma", "python"])
def test_a_reply_that_is_cut_anywhere_holds_only_whole_calls(chats, name):
    chat, reply = chats(name), FAMILIES[name].reply
    counts = []
    for length in range(1, len(chat.tokenizer.encode(reply)), 5):
        choice = chat.script(reply, tools=TOOLS, params={"max_tokens": length})
        assert (calls_of(choice), choice.finish_reason) == (BOTH[: len(choice.tool_calls)], "length")
        counts.append(len(choice.tool_calls))
    assert counts == sorted(counts)
    assert {0, 1} <= set(counts)


@each_family
def test_arguments_are_streamed_while_they_come(chats, name):
    deltas = chats(name).script(FAMILIES[name].reply, tools=TOOLS).deltas
    first, *later = [piece for delta in deltas for piece in delta.tool_calls if piece["index"] == 0]
    assert (first["type"], first["function"]["name"]) == ("function", "get")
    assert len(later) > 8
    assert all(piece.keys() == {"index", "function"} for piece in later)
    assert json.loads("".join(piece["function"]["arguments"] for piece in [first, *later])) == GET[1]


def test_a_tag_that_is_spelled_out_starts_a_call_too(chats):
    chat = chats("hermes")
    assert chat.script('<tool_call>\n{"name": "x', spelled=True, tools=TOOLS).refused == "x<EOS>"


def test_a_call_that_the_grammar_took_for_text_is_checked_though_its_tool_is_strict(chats):
    strict = TOOLS[0]["function"] | {"strict": True}
    reply = '<tool_<turn>call>\n{"name": "get", "arguments": {"city": 1}}\n</tool_call>'
    choice = chats("hermes").script(reply, tools=[strict])
    assert (choice.finish_reason, choice.tool_calls) == ("error", [])


def test_a_closing_tag_inside_a_string_is_text(chats):
    arguments = {"text": '}\n</tool_call>"'}
    reply = f'<tool_call>\n{{"name": "say", "arguments": {json.dumps(arguments)}}}\n</tool_call>\n'
    choice = chats("hermes without tokens for its tags").script(reply, tools=[tool("say", text={"type": "string"})])
    assert calls_of(choice) == [("say", arguments)]


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "", ""),
        ({"type": "string"}, "null", "null"),
        ({"type": "string", "maxLength": 2**53}, "a", "a"),
        ({"type": "array", "items": {"type": "string", "maxLength": 2**53}}, '["a"]', ["a"]),
        ({"type": "string"}, "  12\n</param\n", "  12\n</param\n"),
        ({"type": "string", "minLength": 1, "maxLength": 65536}, "a", "a"),
        ({"type": "string", "example": "b", "x-order": 1}, "a", "a"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "Nonesuch", "Nonesuch"),
        ({"type": "string", "nullable": True}, "null", None),
        ({"$ref": "#/$defs/Unit"}, "cf", "cf"),
        ({"type": "array", "items": {"$ref": "#/$defs/Unit"}}, '["c"]', ["c"]),
        ({"type": "string", "format": "date"}, '"2020-01-02"', "2020-01-02"),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"enum": list(map(str, range(2500)))}, '"12"', "12"),
    ],
)
def test_a_value_that_is_written_by_itself_keeps_its_type(chats, schema, written, value):
    described = tool("f", ["x"], x=schema)
    described["function"]["parameters"]["$defs"] = {"Unit": {"type": "string", "enum": ["c", "cf"]}}
    reply = f"<tool_call>\n<function=f>\n<parameter=x>\n{written}\n</parameter>\n</function>\n</tool_call>"
    assert calls_of(chats("xml").script(reply, tools=[described])) == [("f", {"x": value})]


def test_arguments_come_in_the_order_of_a_template_that_sorts_them(chats):
    tools = [tool("f", ["z", "a"], z={"type": "integer"}, a={"type": "integer"})]
    choice = chats("gemma").script("<|tool_call>call:f{a:1,z:2}<tool_call|>", tools=tools)
    assert calls_of(choice) == [("f", {"a": 1, "z": 2})]


def test_a_schema_that_a_format_cannot_hold_gets_the_described_format(chats):
    counts = {"name": "f", "parameters": {"type": "object", "additionalProperties": {"type": "integer"}}}
    assert "You have these tools" in chats("xml").prompt(tools=[counts])
    choice = chats("xml").script('<tool_calls>[{"name": "f", "arguments": {"a": 1}}]</tool_calls>', tools=[counts])
    assert calls_of(choice) == [("f", {"a": 1})]


@pytest.mark.parametrize(
    "unfollowed",
    [
        template("<c>{{ name }}{% for k, v in arguments.items() %}<{{ k }}>{{ v }}</{{ k }}>{% endfor %}</c>"),
        template("{{ name }}{{ arguments | tojson }}"),  # nothing would tell a call from an answer
        template("<c>{{ name + arguments }}</c>"),
        template(""),
        HERMES.template.replace("{{ tools | tojson }}", ""),
    ],
)
def test_a_template_that_cannot_be_followed_gets_the_described_format(unfollowed):
    assert "You have these tools" in Family(unfollowed, "").chat().prompt(tools=TOOLS)


@pytest.mark.parametrize("kind", ["tekken in transformers", "mistral's sentencepiece"])
def test_mistrals_tokenizers_call_in_their_format_and_take_the_call_back(kind):
    chat, keys = Chat(tokenizer_of(kind)), {"tools": TOOLS[1:2]}
    choice = chat.random(0, '"}]', tool_choice="required", parallel_tool_calls=False, **keys)
    assert calls_of(choice) == BOTH[1:]
    assert chat.vocabulary.decode(choice.token_ids).lstrip().startswith("[TOOL_CALLS]")
    result = {"role": "tool", "tool_call_id": choice.tool_calls[0]["id"], "content": "rain"}
    assert "[TOOL_RESULTS]" in chat.prompt(
        [*QUESTION, {"role": "assistant", "tool_calls": choice.tool_calls}, result], **keys
    )


def test_the_most_tools_may_have_optional_arguments(chats):
    tools = [tool(f"t{at}", **{key: {"type": "boolean"} for key in "ab"}) for at in range(512)]
    reply = "<tool_call>\n<function=t51>\n<parameter=b>\nTrue\n</parameter>\n</function>\n</tool_call>"
    assert calls_of(chats("xml").script(reply, tools=tools)) == [("t51", {"b": True})]


def test_an_argument_takes_only_the_definitions_that_it_needs(chats):
    described = tool("f", **{f"x{at}": {"$ref": f"#/$defs/a~1{at}/properties/list"} for at in range(40)})
    described["function"]["parameters"]["$defs"] = {"Unit": {"enum": ["c"]}} | {
        f"a/{at}": {"description": "x" * 200, "properties": {"list": {"items": {"$ref": "#/$defs/Unit"}}}}
        for at in range(40)
    }
    reply = '<tool_call>\n<function=f>\n<parameter=x7>\n["c"]\n</parameter>\n</function>\n</tool_call>'
    assert calls_of(chats("xml").script(reply, tools=[described])) == [("f", {"x7": ["c"]})]
    assert chats("xml").request(tools=[described]).params.structured_outputs.grammar.count("x" * 200) == 40
