"""The form: what is typed and what is sent, errors, finding a field, and copying."""

import json
import os
import shutil
import subprocess

import pytest
from playwright.sync_api import expect

from logitsmith import SamplingParams
from tests.server.browser.steps import (
    DESKTOP,
    PHONE,
    PLAIN_HOST,
    control,
    copied,
    field,
    generate,
    is_uncovered,
    pane,
    press,
    remark,
    set_fields,
    tokens_of,
    turn_on,
)
from tests.server.live import KEY

pytestmark = pytest.mark.browser


def test_every_sampling_parameter_has_a_field(page):
    names = page.locator("#settings [name]").evaluate_all("controls => controls.map(control => control.name)")
    fields = SamplingParams.model_fields
    assert {name.partition(".")[0] for name in names} == {
        name for name, field in fields.items() if field.json_schema_extra["stage"] != "observe"
    }


def test_a_wrong_key_is_asked_for_again(guarded_server, visit):
    page = visit(guarded_server.url)
    page.get_by_label("API key").fill("wröng☃")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("did not accept")
    page.keyboard.type(KEY)
    page.keyboard.press("Enter")
    expect(page.get_by_label("Prompt")).to_be_focused()


def test_a_processors_form_comes_from_its_config(keyed_page, guarded_server):
    page = keyed_page
    turn_on(page, "echo", token=64, words="<i>\ntwo words", **{"tree.depth": 2, "tree.child": '{"depth": 3}'})
    control(page, "processors.echo.mode").select_option("down")
    control(page, "processors.echo.loud").uncheck()
    set_fields(page, max_tokens=1, **{"processors.opaque.config": '{"ratio": 0.5}'})
    expect(generate(page)).to_have_text(["a"])
    tree = {"depth": 2, "child": {"depth": 3}}
    config = {"token": 64, "mode": "down", "loud": False, "words": ["<i>", "two words"], "tree": tree}
    assert json.loads(page.locator("#notes dd").text_content()) == config
    assert page.locator("thead code").all_text_contents()[1] == "echo"
    expect(control(page, "processors.opaque")).to_be_disabled()
    assert "password" not in guarded_server.http.get("/inspector/schema").text


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl on PATH")
@pytest.mark.parametrize("chat", [True, False])
def test_the_copied_command_gives_the_same_text_and_holds_no_key(keyed_page, chat):
    page = keyed_page
    page.get_by_label("Prompt").fill('it\'s "$HOME"\n`date` \\ é')
    page.get_by_label("Chat template").set_checked(chat)
    set_fields(page, max_tokens="", temperature=5, seed=2**63 - 1, **{"structured_outputs.regex": "[a-z]{20}"})
    shown, command = "".join(generate(page).all_text_contents()), copied(page)
    assert KEY not in command and str(2**63 - 1) in command
    environment = os.environ | {"LOGITSMITH_API_KEY": KEY, "no_proxy": "*"}
    reply = subprocess.run(["sh", "-c", command], env=environment, capture_output=True, check=True)
    (choice,) = json.loads(reply.stdout)["choices"]
    assert (choice["message"]["content"] if chat else choice["text"]) == shown[:20] and len(shown) >= 20


def test_finding_shows_only_the_members_that_match(page):
    page.get_by_label("Find a parameter").fill("top_p")
    shown = page.locator("#settings [name]:visible")
    assert shown.evaluate_all("controls => controls.map(control => control.name)") == ["after_thinking.top_p", "top_p"]
    shown.first.focus()
    expect(page.locator("#help")).to_contain_text("nucleus")
    expect(page.locator("#help")).to_contain_text("thinking")


TYPED = [
    ("stop", "\\n", ["\n"]),
    ("stop", "\n", ["\n"]),
    ("stop", "\n\n", ["\n\n"]),
    ("stop", "User:\n\\n\\n\n", ["User:", "\n\n"]),
    ("stop", ",", [","]),
    ("stop", " ", [" "]),
    ("stop", '"', ['"']),
    ("stop", "[INST], [", ["[INST]", "["]),
    ("stop", '"a, b ", c', ["a, b ", "c"]),
    ("stop", '["a",\n "\\u00e9"]', ["a", "é"]),
    ("bad_words", "Paris ", ["Paris"]),
    ("bad_words", "Paris, London", ["Paris", "London"]),
    ("bad_words", "Paris,New York,\n 1,000", ["Paris", "New York", " 1,000"]),
    ("bad_words", "C:\\dir", ["C:\\dir"]),
    ("stop_token_ids", "1, 2", [1, 2]),
    ("bad_words_ids", "[1, 2], [3]", [[1, 2], [3]]),
]


def test_a_list_is_sent_as_it_was_meant_and_shown_as_it_is_sent(page):
    for name, typed, meant in TYPED:
        set_fields(page, **{name: typed})
        assert json.loads(remark(page, name).text_content().removeprefix("Sent as ")) == meant
        assert json.loads(copied(page).partition("-d ")[2].strip("'"))[name] == meant


def test_a_prediction_is_plain_text_or_token_ids(page):
    for typed, meant in [("a, b", "a, b"), ('["a"]', '["a"]'), ("[64, 65]", [64, 65])]:
        set_fields(page, prediction=typed)
        assert json.loads(copied(page).partition("-d ")[2].strip("'"))["prediction"] == meant


BAD = [
    ("top_p", "2", "top_p: "),
    ("temperature", "0,5", "temperature: must be a number such as 0.5, got 0,5"),
    ("logit_bias", "{1: 2}", "line 1, column 2 should have a name in double quotes"),
    ("logit_bias", '{"999": 2}', "logit_bias: "),
    ("structured_outputs.json", '{"type":\n  object}', "line 2, column 3 should have a value"),
    ("structured_outputs.json", '{"type": "object"', "line 1, column 18 should have a comma or }"),
    ("stop_token_ids", "1 2", "line 1, column 3 should have a comma or ]"),
    ("bad_words", '["a]', "line 1, column 2 should have a string that ends"),
    ("structured_outputs.regex", "(", "structured_outputs"),
]


@pytest.mark.parametrize(("button", "viewport"), [("Generate", PHONE), ("Copy as curl", DESKTOP)])
def test_a_bad_value_gets_a_message_at_its_field_until_it_is_mended(page, button, viewport):
    page.set_viewport_size(viewport)
    for name, value, message in BAD:
        set_fields(page, **{name: value})
        page.get_by_label("Find a parameter").fill("")
        press(page, button)
        expect(page.get_by_role("alert")).to_contain_text(message)
        expect(field(page, name)).to_be_focused()
        assert is_uncovered(remark(page, name)) and page.get_by_role("status").text_content() == ""
        field(page, name).fill("")
        expect(page.get_by_role("alert")).to_have_count(0)
    assert page.locator("#run-list li").count() == 0


def test_each_fault_of_a_refusal_is_at_its_own_field_and_the_last_run_stays(page):
    set_fields(page, max_tokens=2, min_tokens=2)
    generate(page)
    set_fields(page, min_p=2, **{"search.method": "mh", "search.mh.block": 0})
    generate(page)
    expect(remark(page, "min_p")).to_contain_text("min_p: ")
    expect(remark(page, "search.mh.block")).to_contain_text("block: ")
    expect(tokens_of(pane(page, 1))).to_have_count(2)


def test_the_json_check_agrees_with_the_browsers(page):
    """Every edit of one character, to a text that has each kind of value."""
    disagreeing = r"""async () => {
        const { checkJson } = await import("./inspector/static/json.js");
        const whole = '{"a": [0, -1.5e3, true, null], "b\\n\\u00e9": {"": []}} ';
        const passes = (check, text) => { try { check(text); return true; } catch { return false; } };
        const edits = (at) => ["", ...' \n\u00a0"\\,:[]{}0.ex'].flatMap(
            (put) => [0, 1].map((cut) => whole.slice(0, at) + put + whole.slice(at + cut)));
        const texts = [...whole].flatMap((_, at) => edits(at));
        return [texts.length, texts.filter((text) => passes(checkJson, text) !== passes(JSON.parse, text))];
    }"""
    count, found = page.evaluate(disagreeing)
    assert count > 1000 and found == []


@pytest.mark.parametrize(
    ("words", "wanted"),
    [
        ("schema", {"structured_outputs.json"}),
        ("ban", {"bad_words", "bad_words_ids", "banned_phrases"}),
        ("length", {"max_tokens", "min_tokens"}),
        ("top p", {"top_p"}),
    ],
)
def test_a_field_is_found_by_what_it_does(page, words, wanted):
    page.get_by_label("Find a parameter").fill(words)
    shown = page.locator("#settings [name]:visible").evaluate_all("controls => controls.map(({ name }) => name)")
    assert wanted <= set(shown) and len(shown) <= 12


def test_escape_clears_the_search_box_and_leaves_the_run(page, tmp_path):
    turn_on(page, "slow", until=tmp_path / "done")
    set_fields(page, max_tokens=100, min_tokens=100)
    press(page, "Generate")
    box = page.get_by_label("Find a parameter")
    box.fill("no such thing")
    expect(page.locator("#no-match")).to_be_visible()
    box.press("Escape")
    expect(box).to_have_value("")
    box.press("Escape")
    expect(field(page, "top_p")).to_be_visible()
    (tmp_path / "done").touch()
    expect(page.locator(".progress")).to_have_text("100 tokens · reached max_tokens")


def test_tab_never_leaves_the_focus_under_the_help(phone):
    page = phone
    is_clear = """() => {
        const [focused, help] = [":focus", "#help"].map(each => document.querySelector(each).getBoundingClientRect());
        return focused.top >= 0 && focused.bottom <= help.top + 1;
    }"""
    page.locator("#settings details").evaluate_all("groups => groups.forEach(group => group.open = true)")
    press(page, "Reset")
    for _ in range(page.locator("#settings :is([name], summary):visible").count()):
        page.keyboard.press("Tab")
        assert page.evaluate(is_clear)


def test_copying_works_on_plain_http(server, visit):
    page = visit(server.url.replace("127.0.0.1", PLAIN_HOST))
    page.get_by_label("Prompt").fill("hi")
    assert page.evaluate("[isSecureContext, 'clipboard' in navigator]") == [False, False]
    for button, start in [("Copy as curl", f"curl 'http://{PLAIN_HOST}"), ("Copy link", f"http://{PLAIN_HOST}")]:
        press(page, button)
        expect(page.get_by_role("status")).to_have_text("Copied")
        page.get_by_label("System message").fill("")
        page.keyboard.press("Control+V")
        assert page.get_by_label("System message").input_value().startswith(start)


def test_tab_into_the_search_box_does_not_leave_it_under_the_help(phone):
    set_fields(phone, max_tokens=1)
    generate(phone)
    box = phone.get_by_label("Find a parameter")
    box.fill("")
    phone.get_by_label("Branch at").last.focus()
    box.evaluate("box => scrollBy(0, box.getBoundingClientRect().bottom + 10 - innerHeight)")
    assert not is_uncovered(box)
    phone.keyboard.press("Tab")
    expect(box).to_be_focused()
    assert is_uncovered(box)


def test_holding_the_key_down_makes_one_run(page):
    set_fields(page, max_tokens=1)
    for _ in range(3):
        page.keyboard.down("Enter")
    expect(page.locator("#run-list b")).to_have_text(["Run 1"])


def reload_with_schema(page, server, **changes):
    schema = server.http.get("/inspector/schema").json() | changes
    page.route("**/schema", lambda route: route.fulfill(json=schema))
    page.reload()


def test_names_that_every_javascript_object_has_are_names_like_any_other(page, server):
    config = {"properties": {"constructor": {"type": "integer"}}}
    processor = {"name": "__proto__", "description": "", "always": False, "config": config}
    reload_with_schema(page, server, processors=[processor])
    turn_on(page, "__proto__", constructor=3)
    with page.expect_request("**/completions") as sent:
        press(page, "Generate")
    assert sent.value.post_data_json["processors"] == {"__proto__": {"constructor": 3}}


def test_a_server_that_now_has_another_model_makes_no_run(page, server):
    reload_with_schema(page, server, model="earlier")
    press(page, "Generate")
    expect(page.get_by_role("alert")).to_contain_text("Reload the page")
    assert page.locator("#run-list li").count() == 0


def test_a_badge_stays_inside_a_heading_that_is_too_long_for_it(page):
    set_fields(page, mirostat=2)
    heading = page.locator("details:has([name='mirostat']) > summary")
    outer, badge = heading.bounding_box(), heading.get_by_text("1 set").bounding_box()
    assert badge["y"] + badge["height"] <= outer["y"] + outer["height"]
