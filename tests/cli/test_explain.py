import json
import re
import shlex

import pytest

from logitsmith.cli import main
from tests import manual
from tests.engine.tiny import make_tokenizer

COLOUR = re.compile(r"\x1b\[[\d;]*m")


@pytest.fixture
def run(capsys, monkeypatch):
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "COLORTERM"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm-256color")

    def run(*args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, args)))
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def explain(run, model):
    return lambda *args: run("generate", model, "-p", "hi", "--explain", *args)


def saying(text, extra=0):
    tokens = make_tokenizer().encode(text)
    params = json.dumps({"processors": {"script": {"tokens": tokens}}})
    return "--processor", "tests.engine.tiny:Script", "--params", params, "--max-tokens", len(tokens) + extra


def test_the_table_says_what_moved_and_what_removed_each_candidate(explain):
    params = {"allowed_token_ids": [64, 65], "logit_bias": {64: 40}}
    status, out, _ = explain("--max-tokens", 2, "--top-k", 1, "--params", json.dumps(params))
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert (status, lines[0], out.count('token 2 "a"')) == (0, "aa", 1) and "\x1b" not in out
    for pattern in (
        r"allowed_token_ids 2 \S+% \S+ removed 260",
        r'> "a" 64 \S+% 100.00% logit_bias \+40',
        r'"b" 65 \S+% - removed by top_k',
    ):
        assert sum(bool(re.fullmatch(pattern, line)) for line in lines) == 2, pattern


def test_on_a_terminal_the_colour_is_the_entropys_and_model_text_stays_text(explain, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    _, out, _ = explain(*saying("[red]:smile:\x1b[2J\r\u202e"))
    plain = COLOUR.sub("", out)
    assert plain.startswith("[red]:smile:\\x1b[2J\\r\\u202e\n") and "\x1b" not in plain and "\r" not in plain
    entropies = map(float, re.findall(r"model +262 +100.00% +(\S+)", plain))
    shades = re.findall(r"token \d+ \x1b\[0m\x1b\[38;5;16;48;5;(\d+)m", out)
    assert shades == ["209" if entropy >= 4 else "215" if entropy >= 2.5 else "222" for entropy in entropies]
    assert out.startswith(f"\x1b[38;5;16;48;5;{shades[0]}m[")


def test_choices_come_in_turn_and_are_those_of_a_plain_run(explain, run, model):
    flags = ["-p", "ho", "--n", 2, "--max-tokens", 3, "--seed", 1, "--params", '{"allowed_token_ids": [64, 65, 66]}']
    _, plain, _ = run("generate", model, "-p", "hi", *flags)
    choices = re.findall(r"--- \d of 4 ---\n\w{3}\n", explain(*flags)[1])
    assert len(choices) == 4 and "\n".join(choices) == plain


def test_a_failure_keeps_the_tokens_before_it(explain):
    status, out, err = explain(*saying("ab", extra=1))
    assert status == 1 and 'token 2 "b"' in out and "error: processor 'script' failed" in err


def test_a_stages_remark_follows_its_effect_and_stays_text(explain):
    quoter = "--processor", "tests.cli.parts:Quoter", "--params", '{"processors": {"quoter": {}}}'
    status, out, _ = explain("--mirostat", 2, "--mirostat-tau", 2, *quoter)
    effects = dict(re.findall(r"^  (\w+) +\d+ +\S+% +\S+  (.*)$", out, re.MULTILINE))
    assert status == 0 and re.fullmatch(r"removed \d+; set by mirostat", effects["epsilon_cutoff"])
    assert re.fullmatch(r"set epsilon_cutoff to 0.0625; kept [\d.]+", effects["mirostat"])
    assert effects["quoter"] == r"kept '\x1b[2J\n\u202e'; stopped: [red]enough"


def test_json_is_refused(explain):
    status, _, err = explain("--json")
    assert status == 1 and "--explain" in err


def test_the_manuals_command_prints_the_manuals_table(run):
    page = manual.page("docs/explain.md")
    command, shown = re.search(r"```sh\nlogitsmith (generate.*?)```\s*```text\n(.*?)```", page, re.DOTALL).groups()
    status, out, _ = run(*shlex.split(command.replace("\\\n", "")))
    words = re.compile(r"[A-Za-z_]+")  # a figure's last digit may differ between processors
    assert status == 0 and words.findall(out) == words.findall(shown)
