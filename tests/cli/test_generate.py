import errno
import importlib.metadata
import io
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from logitsmith.cli import main
from logitsmith.cli._request_file import read_requests
from logitsmith.cli._result_file import open_results
from logitsmith.cli._terminal import json_line, write_json
from logitsmith.engine import assembly
from tests import manual
from tests.engine.tiny import make_tokenizer

LINES = [json.dumps({"id": name, "prompt": f"é\u2028{name}", "seed": 1}, ensure_ascii=False) for name in "abc"]


def results():
    return [json.loads(line) for line in Path("out.jsonl").read_text(encoding="utf-8").splitlines()]


def saying(text):
    tokens = make_tokenizer().encode(text)
    params = json.dumps({"processors": {"script": {"tokens": tokens}}})
    return "--processor", "tests.engine.tiny:Script", "--params", params, "--max-tokens", str(len(tokens))


def test_help_loads_neither_torch_nor_transformers():
    command = [sys.executable, "-X", "importtime", "-m", "logitsmith", "generate", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "greedy" in done.stdout
    assert not re.search(r"\| +(torch|transformers|numba)$", done.stderr, re.MULTILINE)


def test_version_needs_no_command(capsys):
    with pytest.raises(SystemExit) as ended:
        main(["--version"])
    assert (ended.value.code, capsys.readouterr().out) == (
        0,
        f"logitsmith {importlib.metadata.version('logitsmith')}\n",
    )


def test_model_text_cannot_act_on_the_terminal_but_json_is_exact(generate):
    text = "[bold]é\x1b[2J\r\x9b\u202e\n\tz"
    assert generate("--prompt", "a", *saying(text)) == (0, "[bold]é\\x1b[2J\\r\\x9b\\u202e\n\tz\n", [])
    _, out, _ = generate("--prompt", "a", "--json", *saying(text))
    assert out[:-1].isprintable()
    assert json.loads(out)["choices"][0]["text"] == text


def test_several_choices_print_in_turn(generate):
    _, out, _ = generate("--prompt", "a", "--prompt", "b", "--n", "2", "--stop", "!", *saying("abc!d"))
    assert out == "\n".join(f"--- {number} of 4 ---\nabc\n" for number in range(1, 5))


def test_flags_override_params_and_numbers_come_as_json(generate):
    params = '{"temperature": 5, "prompt_logprobs": 0, "ignore_eos": true}'
    args = "--prompt", "q", "--system", "s", "--params", params, "--temperature", "0", "--logprobs", "2", "--stats"
    result = json.loads(generate(*args)[1])
    (choice,) = result["choices"]
    assert make_tokenizer().decode(result["prompt_token_ids"]) == "<turn>system:s<end><turn>user:q<end><turn>"
    assert [entry and entry["token_id"] for entry in result["prompt_logprobs"]] == [
        None,
        *result["prompt_token_ids"][1:],
    ]
    assert [(entry["rank"], len(entry["top"])) for entry in choice["logprobs"]] == [(1, 2)] * 4
    logprobs = [stats["logit"] - stats["log_z"] for stats in choice["token_stats"]]
    assert logprobs == pytest.approx([entry["logprob"] for entry in choice["logprobs"]], abs=1e-4)


def test_a_processors_stop_is_reported_and_a_stop_string_is_not(generate):
    loop = "--prompt", "a", "--repetition-detection", '{"max_pattern_size": 2, "min_count": 2}', *saying("xababab")
    assert generate(*loop) == (0, "xabab\n", ["stopped: repetition_detected"])
    assert generate(*loop, "--stop", "b") == (0, "xa\n", [])
    (choice,) = json.loads(generate(*loop, "--json")[1])["choices"]
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", "repetition_detected")


@pytest.mark.parametrize(
    "fields",
    [
        {"mirostat": 2, "mirostat_tau": 1.5, "mirostat_eta": 0.5},
        {"adaptive_target": 0.4, "adaptive_decay": 0.5},
        {"confidence_stop": {"threshold": 1000, "window": 2}, "after_thinking": {"top_k": 1}},
    ],
)
def test_a_flag_sets_the_field_of_its_name(generate, fields):
    plain = "--prompt", "a", "--seed", "1", "--return-sampling-mask"
    flags = [f"--{name.replace('_', '-')}={json.dumps(value)}" for name, value in fields.items()]
    assert generate(*plain, *flags) == generate(*plain, "--params", json.dumps(fields)) != generate(*plain)


def test_a_file_with_masks_is_continued(run_file):
    flags = "--return-sampling-mask", "--top-k", "3", "--n", "2"
    assert run_file(LINES[:2], *flags)[0] == 0
    assert run_file(LINES, *flags) == (0, ["3 of 3 requests done (2 in an earlier run)"])
    for choice in (choice for result in results() for choice in result["choices"]):
        pairs = zip(choice["token_ids"], choice["sampling_mask"], strict=True)
        assert all(token in mask and len(mask) == 3 for token, mask in pairs)


@pytest.mark.parametrize("size", [0, 3, 2**22])
def test_a_line_written_in_pieces_is_the_same_line(size):
    items, file = ["é\x1b" + "x" * size, {}, [1.5, None]], io.BytesIO()
    write_json({"a": 1, "b": iter([{"c": iter(items)}, {"d": iter([])}])}, file)
    assert file.getvalue() == json_line({"a": 1, "b": [{"c": items}, {"d": []}]}).encode()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "either --prompt"),
        (["--prompt", "a", "--mirostat", "1"], "mirostat: must be 0 or 2"),
        (["--prompt", "a", "--confidence-stop", "17"], "--confidence-stop: must be a JSON object"),
        (["--prompt", "a", "--after-thinking", ""], "--after-thinking: must be JSON"),
        (["--prompt", ""], "prompt: must not be empty"),
        (["--prompt", "a" * 300], "must fit the context of 256 tokens, got 300 tokens"),
        (["--prompt", "a", "--top-p", "2"], "top_p"),
        (["--prompt", "a", "--params", "{top_p: 1}"], "--params: must be JSON"),
        (["--prompt", "a", "--params", '{"top_q": 1}'], "top_q: unknown field"),
        (["--prompt", "a", "--dtype", "int4"], "dtype"),
        (["--prompt", "a", "--backend", "abacus"], "backend"),
        (["--prompt", "a", "--processor", "nowhere:Nothing"], "nowhere"),
        (["--prompt", "a", "--output", "out"], "--output needs --input"),
        (["--prompt", "a", "--keep", "label"], "--keep need --input"),
        (["--input", "absent\x1b.jsonl"], "absent\\x1b.jsonl: No such file"),
    ],
)
def test_a_mistake_gets_one_line(generate, args, message):
    status, out, (line,) = generate(*args)
    assert (status, out) == (1, "")
    assert line.startswith("error: ")
    assert message in line


def test_a_wrong_model_gets_one_line(generate):
    status, _, (line,) = generate("--prompt", "a", model="./no/such/model")
    assert status == 1
    assert line.startswith("error: cannot load the model './no/such/model'")


@pytest.mark.parametrize("mode", [(), ("--json",)])
def test_a_failure_part_way_keeps_the_text_and_sets_the_status(generate, mode):
    status, out, (line,) = generate("--prompt", "a", *saying("xyz"), "--max-tokens", "9", *mode)
    assert (status, "xyz" in out, "script" in line) == (1, True, True)


def test_the_manuals_request_file_runs(run_file):
    assert run_file(manual.blocks("docs/request-files.md", "json")[0].encode()) == (0, ["3 of 3 requests done"])
    assert {(result["line"], result["id"]) for result in results()} == {(1, "story"), (2, "quiz"), (3, None)}


@pytest.mark.parametrize(
    ("encoding", "separator"),
    [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\n"), ("utf-32", "\r"), ("utf-8", "\n \t\n\ufeff")],
)
def test_untidy_files_are_the_same_requests(run_file, encoding, separator):
    run_file(LINES)
    untidy = (separator.join(LINES) + separator).encode(encoding)
    assert run_file(untidy) == (0, ["3 of 3 requests done (3 in an earlier run)"])


def test_bad_lines_are_reported_while_the_rest_run_and_can_be_put_right(run_file):
    bad = {
        b'{"prompt": "a", "top_p": 2}': "top_p: ",
        b'{"prompt": "a"': "must be JSON",
        b'"a"': "must be a JSON object",
        b'{"prompt": ""}': "prompt: must not be empty",
        b'{"promt": "a"}': "promt: unknown field",
        b'{"prompt": "caf\xe9"}': "not valid UTF-8",
        b'{"prompt": "a", "prompt": "b"}': "must not repeat the key",
        b'{"prompt": "a", "id": NaN}': "id: ",
        b'{"prompt": "a", "logit_bias": {"999": 1}}': "logit_bias",
        b"[" * 100_000: "must be JSON",
    }
    status, err = run_file(b"\n".join([LINES[0].encode(), b"", *bad, LINES[1].encode()]))
    assert (status, err[-1]) == (1, "2 of 12 requests done, 10 failed")
    for number, problem in enumerate(bad.values(), start=3):
        assert any(line.startswith(f"line {number}: {problem}") for line in err)
    assert run_file(LINES) == (0, ["3 of 3 requests done (2 in an earlier run)"])
    assert sorted(result["id"] for result in results()) == ["a", "b", "c"]


@pytest.mark.parametrize("kept", [0, 3, 60, -1])
def test_a_rerun_mends_a_half_written_last_line(run_file, kept):
    lines = [LINES[0]] * 3
    run_file(lines)
    whole = Path("out.jsonl").read_bytes()
    first, second, _ = whole.splitlines(keepends=True)
    Path("out.jsonl").write_bytes(first + second[:kept])
    assert run_file(lines) == (0, [f"3 of 3 requests done ({2 if kept == -1 else 1} in an earlier run)"])
    assert Path("out.jsonl").read_bytes() == whole


@pytest.mark.parametrize(
    ("content", "problem"), [(b"\n", "no requests"), (b"[]", "no requests"), (b"PK\3\4\0", "not text")]
)
def test_a_file_that_is_wrong_as_a_whole_gets_one_line(run_file, content, problem):
    status, (line,) = run_file(content)
    assert (status, problem in line) == (1, True)


def test_other_settings_are_other_requests(run_file):
    run_file(LINES)
    _, err = run_file(LINES, "--max-tokens", "1")
    assert "3 results of other lines or settings" in err[0]
    assert [len(result["choices"][0]["token_ids"]) for result in results()] == [4, 4, 4, 1, 1, 1]


def test_the_models_recommended_settings_reach_the_engine_and_make_other_requests(run_file, monkeypatch):
    given, load = [], assembly.load_engine
    monkeypatch.setattr(
        assembly, "load_engine", lambda model, **options: given.append(options) or load(model, **options)
    )
    run_file(LINES)
    assert run_file(LINES, "--generation-config")[1][-1] == "3 of 3 requests done"
    assert [options["generation_config"] for options in given] == [False, True]


def test_a_failed_result_is_kept_and_reported_again(run_file):
    stuck = ['{"prompt": "a", "allowed_token_ids": [2], "bad_words_ids": [[2, 2]]}']
    assert (run_file(stuck)[0], run_file(stuck)[0]) == (1, 1)
    assert [result["choices"][0]["finish_reason"] for result in results()] == ["error"]


@pytest.mark.parametrize("content", ["my notes", LINES[0], LINES[0] + "\n", '{"line": 1}', '{"line": 1}\r{"li'])
def test_a_file_that_is_not_results_is_left_alone(run_file, content):
    Path("out.jsonl").write_bytes(content.encode())
    status, (line,) = run_file(LINES)
    assert (status, "not a result" in line) == (1, True)
    assert Path("out.jsonl").read_bytes() == content.encode()


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_an_interrupt_loses_nothing_and_a_rerun_finishes(model, generate):
    lines = [{"id": at, "prompt": "a", "max_tokens": 1 if at < 5 else 250, "ignore_eos": True} for at in range(45)]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    files = "--input", "in.jsonl", "--output", "out.jsonl"
    # A shell's background jobs inherit an ignored SIGINT.
    program = "import signal, logitsmith.cli as c; signal.signal(signal.SIGINT, signal.default_int_handler); c.main()"
    command = [sys.executable, "-c", program, "generate", model, *files, "--max-tokens", "4", "--max-batch-size", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not (Path("out.jsonl").exists() and Path("out.jsonl").read_bytes()):
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
        err = process.communicate()[1]
    assert process.returncode == 130
    assert "run the same command to continue" in err
    assert "Traceback" not in err
    before = results()
    assert generate(*files)[0] == 0
    assert results()[: len(before)] == before
    assert sorted(result["id"] for result in results()) == list(range(45))


def test_results_saved_as_utf_16_are_not_appended_to(run_file):
    run_file(LINES[:1])
    Path("out.jsonl").write_bytes(saved := Path("out.jsonl").read_text("utf-8").strip().encode("utf-16"))
    status, (line,) = run_file(LINES)
    assert (status, "not a result" in line, Path("out.jsonl").read_bytes()) == (1, True, saved)


def test_a_half_written_character_is_cut_from_results_saved_with_a_byte_order_mark(run_file):
    run_file(LINES[:1])
    saved = Path("out.jsonl").read_text("utf-8").encode("utf-8-sig")
    Path("out.jsonl").write_bytes(saved + '{"line": 2, "id": "é€'.encode()[:-1])
    assert run_file(LINES[:1]) == (0, ["1 of 1 requests done (1 in an earlier run)"])
    assert Path("out.jsonl").read_bytes() == saved


def test_a_flag_is_no_id_even_after_a_million_carriage_returns(run_file):
    status, err = run_file(b"\r" * 10**6 + b'{"id": true, "prompt": "a"}')
    assert (status, err[0]) == (1, "line 1000001: id: must be text or a whole number, got true")


def test_null_is_an_empty_cell(run_file):
    empty = dict.fromkeys(["max_tokens", "logprobs", "top_p", "messages", "output_ids", "id", "another_column"])
    lines = [json.dumps({"prompt": "Hi"} | empty)]
    assert run_file(lines, "--max-tokens", "3", "--params", '{"logprobs": 1, "ignore_eos": true}')[0] == 0
    (choice,) = results()[0]["choices"]
    assert (len(choice["token_ids"]), len(choice["logprobs"])) == (3, 3)


def test_a_null_that_no_option_replaces_keeps_the_key_of_the_first_release():
    (line,) = read_requests(b'{"prompt": "Hi", "seed": null}', {"max_tokens": 3}, "model")
    assert line.key == "434dfc7acc5a3433-1"


HOLDER = """
import sys
from logitsmith.cli import _options, main

def load_engine(*_, **__):
    print("loading", flush=True)
    sys.stdin.read()

_options.load_engine = load_engine
main(["generate", "model", "--input", "in.jsonl", "--output", "out.jsonl"])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="makes a symbolic link")
def test_a_second_run_on_one_output_is_refused_and_a_killed_run_leaves_no_lock(generate, run_file):
    Path("in.jsonl").write_text(LINES[0], encoding="utf-8")
    with subprocess.Popen([sys.executable, "-c", HOLDER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        try:
            assert first.stdout.readline() == b"loading\n"
            Path("out.jsonl").write_bytes(unfinished := b'{"line": 1, "id": ')
            Path("soft.jsonl").symlink_to("out.jsonl")
            Path("hard.jsonl").hardlink_to("out.jsonl")
            for name in ("out.jsonl", "soft.jsonl", "hard.jsonl"):
                status, _, (line,) = generate("--input", "in.jsonl", "--output", name)
                assert (status, f"{name}: another run is writing to it" in line) == (1, True)
            assert Path("out.jsonl").read_bytes() == unfinished
        finally:
            first.kill()
    assert run_file(LINES) == (0, ["3 of 3 requests done"])
    assert len(results()) == 3


def test_a_device_is_written_to_without_a_lock(generate):
    Path("in.jsonl").write_text(LINES[0], encoding="utf-8")
    with open_results(Path(os.devnull)):
        assert generate("--input", "in.jsonl", "--output", os.devnull) == (0, "", ["1 of 1 requests done"])


@pytest.mark.skipif(sys.platform != "linux", reason="opens /dev/stdout by name")
def test_messages_do_not_overwrite_results_in_a_redirected_standard_output(tmp_path):
    with (log := tmp_path / "log").open("wb", buffering=0) as file:
        saved = os.dup(1)
        os.dup2(file.fileno(), 1)
        try:
            with open_results(Path("/dev/stdout")) as output:
                output.write({"line": 1})
                file.write(b"done\n")
        finally:
            os.dup2(saved, 1)
            os.close(saved)
    assert log.read_text() == '{"line": 1}\ndone\n'


def test_a_file_system_without_locks_gets_a_warning(run_file, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("filelock.lock_descriptor", refuse)
    status, (warning, _) = run_file(LINES)
    assert (status, "cannot be locked" in warning, len(results())) == (0, True, 3)
