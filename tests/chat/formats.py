"""Small chat templates that write tool calls as the model families do, each with a reply that it would give."""

from typing import NamedTuple

from tests.chat.harness import Chat, byte_tokenizer, tool

TOOLS = [
    tool(
        "get",
        ["city"],
        city={"type": "string", "maxLength": 12},
        days={"type": "integer", "minimum": 1, "maximum": 9},
        unit={"enum": ["c", "cf"]},
        wet={"type": "boolean"},
    ),
    tool("get_all"),
    tool(
        "note",
        ["a"],
        a={"anyOf": [{"type": "string", "minLength": 1, "maxLength": 5}, {"type": "null"}]},
        b={"type": "string", "pattern": "^[0-9]{2}$"},
        c={"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    ),
]
GET = ("get", {"city": ' "Å"\\\n', "days": 3, "wet": True})
BOTH = [GET, ("get_all", {})]
_JSON = r'{"city": " \"Å\"\\\n", "days": 3, "wet": true}'
_BARE = ' "Å"\\\n'


def template(call, opening="", between="", closing="", header="", extra=""):
    """`call` is Jinja for one call, whose `name` and `arguments` are set."""
    return (
        extra + "{% if tools %}<turn>tools:{{ tools | tojson }}<EOS>{% endif %}"
        "{% for m in messages %}<turn>{{ m.role }}:{% if m.role == 'tool' %}{{ m.name }}={% endif %}"
        "{% if m.tool_calls %}{{ m.content }}" + _text(opening) + "{% for call in m.tool_calls %}"
        "{% set name = call.function.name %}{% set arguments = call.function.arguments %}"
        "{% if not loop.first %}" + _text(between) + "{% endif %}" + call + "{% endfor %}" + _text(closing)
        + "{% else %}" + _text(header) + "{{ m.content }}{% endif %}<EOS>{% endfor %}"
        "{% if add_generation_prompt %}<turn>assistant:{{ opened }}{% endif %}"
    )  # fmt: skip


def _text(text):
    return "{{ " + repr(text) + " }}"


class Family(NamedTuple):
    template: str
    reply: str  # with the calls in `BOTH`, or with `GET` alone if the family has no parallel calls
    special: tuple = ()
    added: tuple = ()

    def chat(self, **options):
        return Chat(byte_tokenizer(self.template, ("<turn>", *self.special), self.added, **options))


_NAMED_JSON = """{{ '{"name": "' ~ name ~ '", "arguments": ' ~ arguments | tojson ~ '}' }}"""
_VALUE = "{{ value if value is string else value | tojson }}"
_ONE_AT_A_TIME = "{% if not loop.first %}{{ raise_exception('one call at a time') }}{% endif %}"
HERMES = Family(
    template("{{ '<tool_call>\\n' }}" + _NAMED_JSON + "{{ '\\n</tool_call>' }}", between="\n"),
    f'<tool_call>\n{{"name": "get", "arguments": {_JSON}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "get_all", "arguments": {}}\n</tool_call>',
    added=("<tool_call>", "</tool_call>", "<think>", "</think>"),
)
XML = Family(
    template(
        "{{ '<tool_call>\\n<function=' ~ name ~ '>\\n' }}{% for key, value in arguments.items() %}"
        "{{ '<parameter=' ~ key ~ '>\\n' }}{{ value if value is string or value is boolean else value | tojson }}"
        "{{ '\\n</parameter>\\n' }}{% endfor %}{{ '</function>\\n</tool_call>' }}",
        between="\n",
    ),
    f"<tool_call>\n<function=get>\n<parameter=city>\n{_BARE}\n</parameter>\n<parameter=days>\n3\n</parameter>\n"
    "<parameter=wet>\nTrue\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=get_all>\n</function>\n</tool_call>",
    added=("<tool_call>", "</tool_call>"),
)
LLAMA = Family(template(_ONE_AT_A_TIME + _NAMED_JSON), f'{{"name": "get", "arguments": {_JSON}}}', ("<|python_tag|>",))
GEMMA = Family(
    template(
        "<|tool_call>call:{{ name ~ '{' }}{% for key, value in arguments | dictsort %}{{ ',' if not loop.first }}"
        """{{ key }}:{{ '<|"|>' ~ value ~ '<|"|>' if value is string else value | tojson }}{% endfor %}}<tool_call|>"""
    ),
    f'<|tool_call>call:get{{city:<|"|>{_BARE}<|"|>,days:3,wet:true}}<tool_call|><|tool_call>call:get_all{{}}<tool_call|>',
    ("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
)
HARMONY = Family(
    template(
        _ONE_AT_A_TIME + " to=functions.{{ name }}<|channel|>commentary json<|message|>{{ arguments | tojson }}",
        header="<|channel|>final<|message|>",
        extra="{# <|channel|>analysis<|message|> #}",
    ),
    f" to=functions.get<|channel|>commentary json<|message|>{_JSON}",
    ("<|channel|>", "<|message|>", "<|start|>", "<|end|>"),
)
FAMILIES = {
    "hermes": HERMES,
    "hermes without tokens for its tags": HERMES._replace(added=()),
    "xml": XML,
    "llama": LLAMA,
    "gemma": GEMMA,
    "harmony": HARMONY,
    "mistral": Family(
        template("[TOOL_CALLS]{{ name }}[ARGS]{{ arguments | tojson }}"),
        f"[TOOL_CALLS]get[ARGS]{_JSON}[TOOL_CALLS]get_all[ARGS]{{}}",
        ("[TOOL_CALLS]", "[ARGS]"),
    ),
    "glm": Family(
        template(
            "<call>{{ name }}{% for key, value in arguments.items() %}<key>{{ key }}</key><value>"
            + _VALUE
            + "</value>{% endfor %}</call>"
        ),
        f"<call>get<key>city</key><value>{_BARE}</value><key>days</key><value>3</value>"
        "<key>wet</key><value>true</value></call><call>get_all</call>",
        added=("<call>", "</call>", "<key>", "</key>", "<value>", "</value>"),
    ),
    "a token inside each tag": Family(
        template(
            "<|X|call {{ name }}>{% for key, value in arguments.items() %}<|X|arg {{ key }} {{ value is string }}>"
            + _VALUE
            + "</|X|arg>{% endfor %}</|X|call>"
        ),
        f"<|X|call get><|X|arg city True>{_BARE}</|X|arg><|X|arg days False>3</|X|arg>"
        "<|X|arg wet False>true</|X|arg></|X|call><|X|call get_all></|X|call>",
        ("|X|",),
    ),
    "python": Family(
        template(
            "{{ name }}({% for key, value in arguments.items() %}{{ ', ' if not loop.first }}"
            "{{ key }}={{ value if value is boolean else value | tojson }}{% endfor %})",
            *("<|calls|>[", ", ", "]<|end_calls|>"),
        ),
        r'<|calls|>[get(city=" \"Å\"\\\n", days=3, wet=True), get_all()]<|end_calls|>',
        ("<|calls|>", "<|end_calls|>"),
    ),
    "described": Family(
        "{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}<EOS>{% endfor %}<turn>assistant:{{ opened }}",
        f'<tool_calls>[{{"name": "get", "arguments": {_JSON}}}, {{"name": "get_all", "arguments": {{}}}}]</tool_calls>',
    ),
}
