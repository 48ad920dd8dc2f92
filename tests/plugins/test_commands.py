import json

import pytest

from tests.engine.tiny import save_model

SPECIMENS = "tests.testing.specimens"
OBSERVERS = "tests.testing.observers"


def test_check_passes_a_sound_processor(cli):
    status, out, _ = cli("check", "mine:Pick", "--config", '{"token": 70}', "--schedules", "1")
    assert status == 0 and out.startswith("Passed: ") and "changed 0 " not in out


def test_check_prints_a_shrunk_schedule_and_exits_with_1(cli):
    status, out, _ = cli("check", f"{SPECIMENS}:CountsCalls")
    assert status == 1
    assert "joins, asking for the processor" in out and "is discarded" in out and "  4. " not in out


def test_check_warns_if_the_processor_never_acted(cli):
    status, _, err = cli("check", f"{SPECIMENS}:Cycle", "--schedules", "1")
    assert status == 0 and "changed no logits" in err


def test_check_takes_the_parameters_of_a_built_in(cli):
    status, _, err = cli("check", "--params", '{"no_repeat_ngram_size": 2}', "--favour", "3,4", "--schedules", "1")
    assert status == 0 and "warning" not in err


def test_check_credits_a_processor_only_with_its_own_changes(cli):
    status, out, err = cli("check", f"{SPECIMENS}:DoesNothing", "--params", '{"min_p": 0.2}', "--schedules", "1")
    assert status == 0 and "changed 0 " in out and "changed no logits" in err


def test_check_takes_a_function_as_it_is(cli):
    assert cli("check", "mine:function", "--schedules", "1")[0] == 0


def test_check_reads_an_observers_side_output(cli):
    options = ["--config", '{"name": "{request}"}', "--side-output", f"{OBSERVERS}:read_log", "--schedules", "1"]
    status, out, err = cli("check", f"{OBSERVERS}:LogsItsTokens", *options)
    assert status == 0 and "It left a record, a note or a side output" in out and "warning" not in err


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ([], "name a processor"),
        (["absent:Pick"], "cannot load the processor"),
        (["mine:Pick"], "processors.pick.token"),
        (["mine:Pick", "--config", "{"], "--config"),
        (["mine:Pick", "--config", "[]"], "must be a JSON object"),
        (["mine:Pick", "--config", '{"token": 1, "token": 2}'], "--config: must not repeat the key"),
        (["--params", ""], "--params: must be JSON"),
        (["--params", '{"min_tokens": 1}', "--config", "{}"], "a config needs a processor"),
        (["mine:Pick", "--config", '{"token": 1}', "--favour", "word"], "needs a tokenizer"),
        (["mine:Pick", "--config", '{"token": 1}', "--side-output", "mine:function"], "{request}"),
        (["--params", '{"top_p": 7}'], "top_p"),
    ],
)
def test_check_tells_bad_input_from_a_fault(cli, args, words):
    status, out, err = cli("check", *args)
    assert (status, out) == (2, "") and words in err


def test_processors_lists_every_kind_with_its_arguments(cli, install):
    install(pick="mine:Pick", keyed="mine:Keyed")
    status, out, _ = cli("processors", "--processor", f"{SPECIMENS}:Cycle")
    assert status == 0 and "not listed" not in out
    for line in (
        "golden_token_injector (dense)",
        "- expected_token_ids: [integer], required",
        "pick (sparse)  mine:Pick\n    Forces one token.",
        "- token: integer, required  The token to force.",
        "- tags: [string] | null = null",
        "Cycle (batch)",
        "keyed (sparse, off until its settings are given)",
    ):
        assert line in out


def test_processors_as_json_shows_the_names_of_settings_but_not_their_values(cli):
    _, out, _ = cli("processors", "--json", "--processor", "mine:Keyed?always&key=hunter2")
    entry = json.loads(out)[-1]
    assert (entry["name"], entry["always"], entry["settings"]) == ("keyed", True, ["key", "token"])
    assert "hunter2" not in out


def test_generate_loads_a_processor_or_says_why_not(cli, folder):
    save_model(folder / "model")
    command = ["generate", "model", "--prompt", "hi", "--max-tokens", "3", "--json", "--processor", "mine:Pick"]
    _, out, _ = cli(*command, "--params", '{"processors": {"pick": {"token": 7}}}')
    assert json.loads(out)["choices"][0]["token_ids"] == [7, 7, 7]
    status, _, err = cli(*command, "--processor", "mine:Rival")
    assert status == 1 and "two processors are named 'pick'" in err
