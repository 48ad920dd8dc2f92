"""Each format of a file of requests, in the forms that people and spreadsheets save it."""

import json

import pytest

from logitsmith.cli._request_file import RequestLine, read_requests
from logitsmith.cli._source import Source

REQUESTS = [
    {"id": "007", "prompt": 'Say "hi", café', "max_tokens": 12, "top_p": 0.5, "ignore_eos": True},
    {"id": "b", "prompt": " two\nlines"},
]
JSON_LINES = "\n".join(map(json.dumps, REQUESTS))
HEADER = "id,prompt,max_tokens,top_p,ignore_eos\n"
FIRST, SECOND = '007,"Say ""hi"", café",12,0.5,true\n', 'b," two\nlines",,,\n'
CSV = HEADER + FIRST + SECOND
TSV = 'id\tprompt\tmax_tokens\ttop_p\tignore_eos\n007\tSay "hi", café\t12\t0.5\ttrue\nb\t" two\nlines"\n'


def read(name, content, **options):
    data = content if isinstance(content, bytes) else content.encode()
    return list(read_requests(data, {}, "model", Source(name, **options)))


def outcomes(name, content, **options):
    lines = read(name, content, **options)
    return [line.fields if isinstance(line, RequestLine) else f"{line.place}: {line.problem}" for line in lines]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *((name, JSON_LINES) for name in ("a.txt", "a.csv", "a.tsv", "a.json", "a", "-")),
        *((name, json.dumps(REQUESTS, indent=2)) for name in ("a.json", "a.jsonl", "a.txt", "-")),
        ("a.json", "[\n" + JSON_LINES.replace("\n", ",\n") + "\n]"),
        ("A.CSV", CSV),
        ("a.csv", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", CSV.replace("\n", "\r") + "\x1a"),
        ("a.csv", "Prompts for May,,,,\n# exported, by hand\n\n" + HEADER + FIRST + ",,,,\n\n" + SECOND),
        ("a.csv", HEADER + FIRST + "\ufeff" + HEADER + SECOND),
        ("a.csv", "ID,Prompt,Max tokens,Top-P,ignore_eos,,\n" + FIRST + SECOND),
        ("a.csv", "," + HEADER + '0,007,"Say ""hi"", café",12.0,5e-1,True\n1,' + SECOND),
        ("a.csv", "sep=;\n" + HEADER.replace(",", ";") + '007;"Say ""hi"", café";12;0,5;TRUE\nb;" two\nlines";;;'),
        ("a.csv", "Request,,Settings,,\n" + CSV),
        ("a.csv", "Prompts, May\t\t\t\t\n" + TSV),
        ("a.csv", TSV),
        ("a.tsv", TSV.encode("utf-16")),
    ],
)
def test_every_form_gives_the_requests_and_keys_of_json_lines(name, content):
    expected = [(line.fields, line.key) for line in read("a.jsonl", JSON_LINES)]
    assert [(line.fields, line.key) for line in read(name, content)] == expected
    assert [fields for fields, _ in expected] == REQUESTS


@pytest.mark.parametrize(
    ("name", "content", "given"),
    [
        ("a.txt", "One, two\r\n\r\n  [3]\t\r\n", None),
        ("-", "One, two\n[3]", "text"),
        ("a.json", '["One, two", "[3]"]', None),
        ("-", 'prompt\n"One, two"\n[3]', "csv"),
        ("a.csv", "prompt\nOne, two\n[3]", None),
        ("a.csv", 'label, prompt \nx, "One, two"\ny, [3]  ', None),
    ],
)
def test_prompts_alone(name, content, given):
    assert outcomes(name, content, format=given) == [{"prompt": "One, two"}, {"prompt": "[3]"}]


@pytest.mark.parametrize(
    ("column", "cell", "value"),
    [
        ("stop", "12", "12"),
        ("stop", "true", "true"),
        ("stop", "[1]", "[1]"),
        ("stop", "\n", "\n"),
        ("stop", '["a", "b"]', ["a", "b"]),
        ("guided_regex", '["a"]', '["a"]'),
        ("prediction", '{"a": 1}', '{"a": 1}'),
        ("seed", str(2**63 - 1), 2**63 - 1),
        ("temperature", " .5 ", 0.5),
        ("temperature", "1.250", 1.25),
        ("temperature", "0,5", 0.5),
        ("max_completion_tokens", "3", 3),
        ("stats", "FALSE", False),
        ("logprobs_mode", "raw", "raw"),
        ("output_ids", "[1, 2]", [1, 2]),
        ("response_format", '{"type": "json_object"}', {"type": "json_object"}),
        ("messages", '[{"role": "user"}]', [{"role": "user"}]),
    ],
)
def test_a_cell_is_typed_by_its_column(column, cell, value):
    quoted = cell.replace('"', '""')
    (fields,) = outcomes("a.csv", f'prompt,{column}\n12,"{quoted}"')
    assert json.dumps(fields) == json.dumps({"prompt": "12", column: value})


def test_a_table_of_one_column_keeps_a_comma_at_the_end_of_a_prompt():
    assert outcomes("a.csv", 'prompt\nDear Ann,\n"a;\nb"') == [{"prompt": "Dear Ann,"}, {"prompt": "a;\nb"}]


def test_other_columns_are_data_and_the_command_says_which(capsys):
    (line,) = read("a.csv", "prompt,n,Label,temprature,model,body,stream\na,2,01,0,m,b,s", keep=["label", "n"])
    assert (line.fields, line.carried) == ({"prompt": "a", "n": 2}, {"kept": {"label": "01", "n": "2"}})
    parameters, unused = capsys.readouterr().err.splitlines()
    assert (parameters.endswith(": n"), unused.endswith(": temprature, model, body, stream")) == (True, True)


def test_a_cell_may_be_longer_than_the_csv_modules_limit():
    prompt = "a" * 200_000
    assert outcomes("a.txt", prompt) == outcomes("a.csv", f"prompt\n{prompt}") == [{"prompt": prompt}]


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.txt", '{"text": "a"}', "looks like JSON; name its format with --input-format"),
        ("a.txt", '["a",\n"b",]', "looks like JSON"),
        ("a.txt", TSV, "looks like a table"),
        ("a.txt", "Prompt\na", "looks like a table"),
        ("a.csv", "text,kind\na,b", "has no header with a column named prompt"),
        ("a.csv", "text,kind\nhello,prompt\na,b", "line 1 looks like a header, .* if the header is line 2"),
        ("a.csv", "text;kind\nhello;prompt\na;b", "line 1 looks like a header"),
        ("a.csv", ",text,kind\n0,hello,prompt\n1,a,b", "line 1 looks like a header"),
        ("a.csv", "prompt,Prompt\na,b", "has more than one column named 'prompt'"),
        ("a.csv", 'prompt\n"a\nb"\n"c\nd', "line 4: a cell opens with a quote"),
        ("a.tsv", 'prompt\n"Hi," she said', "line 2: a cell opens with a quote"),
        ("a.csv", HEADER, "holds no requests"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": "b"}\n', "must be JSON .* at line 4, column 1"),
        ("a.json", '[\n"café"]'.encode("cp1252"), "line 2 is not valid UTF-8"),
        ("a.xlsx", b"PK\3\4\0", "line 1 holds a NUL"),
    ],
)
def test_a_file_that_is_ambiguous_or_broken_is_refused_with_the_cause(name, content, problem):
    with pytest.raises(ValueError, match=f"^{name}: {problem}"):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.csv", "prompt,\nOne, two\nok", "line 2: has 2 cells, but the header has 1"),
        ("a.csv", "id,prompt\nTotal,\n,ok", "line 2: prompt: its cell is empty"),
        ("a.csv", "prompt;max_tokens\na;1.200\nok", "line 2: max_tokens: must be written like 1200 or 1.2"),
        ("a.csv", 'prompt,max_tokens\na,"1,200"\nok', "line 2: max_tokens: must be written like 1200 or 1.2"),
        ("a.csv", "prompt,search\na,{beam}\nok", "line 2: search: must be JSON"),
        ("a.csv", "prompt\ncafé\nok".encode("cp1252"), "line 2: not valid UTF-8"),
        ("a.txt", "café\nok".encode("cp1252"), "line 1: not valid UTF-8"),
        ("a.json", '[5, "ok"]', "item 1: must be a JSON object"),
        ("a.json", '[INFO] saved\n{"prompt": "ok"}', "line 1: must be JSON"),
        ("a.txt", 'hello\n{"prompt": "ok"}', "line 1: must be JSON (expecting value at column 1); if the file is"),
    ],
)
def test_a_bad_row_spares_the_next(name, content, problem):
    bad, good = outcomes(name, content)
    assert (bad[: len(problem)], good) == (problem, {"prompt": "ok"})


def test_kept_fields_are_data_unless_they_are_parameters():
    content = '{"prompt": "a", "seed": 1, "gold": {"x": NaN}}\n{"body": {"prompt": "a", "seed": 2}}'
    plain, batch = read("-", content, keep=["gold", "seed"])
    assert (plain.fields, plain.carried) == ({"prompt": "a", "seed": 1}, {"kept": {"gold": {"x": None}, "seed": 1}})
    assert batch.carried == {"kept": {"gold": None, "seed": 2}}
    with pytest.raises(ValueError, match="--keep: the input has no column or field 'glod'"):
        read("-", content, keep=["glod"])


def test_a_kept_field_inside_a_body_is_data_too():
    (line,) = read("-", '{"body": {"prompt": "a", "seed": 2, "gold": 1}}', keep=["gold", "seed"])
    assert (line.fields, line.carried) == ({"body": {"prompt": "a", "seed": 2}}, {"kept": {"gold": 1, "seed": 2}})


def test_a_kept_body_is_data_only_beside_a_prompt():
    content = '{"body": {"prompt": "a"}}\n{"prompt": "a", "body": "b"}'
    assert outcomes("-", content, keep=["body"]) == [{"body": {"prompt": "a"}}, {"prompt": "a"}]


def test_rows_with_one_prompt_keep_their_own_keys_when_they_move():
    first, second = (read("a.csv", f"prompt,x\na,{one}\na,{two}", keep=["x"]) for one, two in ("12", "21"))
    assert [line.key for line in first] == [line.key for line in reversed(second)]
