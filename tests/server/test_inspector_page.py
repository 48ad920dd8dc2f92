"""The inspector in headless Chromium, against real servers."""

import json
import os
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from logitsmith import SamplingParams
from tests.engine.tiny import make_tokenizer
from tests.server.live import KEY

PATIENCE = 120_000  # milliseconds; it only keeps a broken page from hanging the tests
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
expect.set_options(timeout=PATIENCE)


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        give_up = pytest.fail if os.environ.get("LOGITSMITH_REQUIRE_BROWSER") else pytest.skip
        give_up("the inspector's tests need chromium or google-chrome on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def visit(browser):
    """Opens a server's page. The test fails if a script throws, the policy is broken, or anything else is fetched."""
    context, faults = browser.new_context(permissions=["clipboard-read", "clipboard-write"]), []
    context.set_default_timeout(PATIENCE)

    def open_page(server):
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Failed to load resource" in message.text or faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request.url))
        page.goto(server.url)
        return page

    yield open_page
    context.close()
    assert not faults


@pytest.fixture
def page(server, visit):
    page = visit(server)
    page.get_by_label("Prompt").fill("hi")
    return page


@pytest.fixture
def keyed_page(guarded_server, visit):
    page = visit(guarded_server)
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    page.get_by_label("Prompt").fill("hi")
    return page


def control(page, name):
    page.get_by_label("Find a parameter").fill(name)
    return page.locator(f"[name='{name}']")


def set_fields(page, **values):
    for name, value in values.items():
        control(page, name).fill(str(value))


def turn_on(page, processor, **config):
    control(page, f"processors.{processor}").check()
    set_fields(page, **{f"processors.{processor}.{name}": value for name, value in config.items()})


def script(page, text):
    tokens = make_tokenizer().encode(text)
    turn_on(page, "script", tokens=tokens)
    set_fields(page, max_tokens=len(tokens))


def generate(page):
    """Returns the tokens, once they have all come."""
    with page.expect_request("**/completions"):
        page.keyboard.press("Control+Enter")
    expect(page.get_by_role("button", name="Stop")).to_be_disabled()
    return page.get_by_role("listbox").get_by_role("option")


def copied(page):
    page.get_by_role("button", name="Copy as curl").click()
    expect(page.get_by_role("status")).to_have_text("Copied")
    return page.evaluate("navigator.clipboard.readText()")


def test_tokens_are_coloured_and_charted_by_the_entropy_that_the_api_reports(page, server):
    set_fields(page, max_tokens=6, seed=1)
    tokens = generate(page)
    body = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 6, "seed": 1, "stats": True}
    reply = server.http.post("/v1/chat/completions", json=body | {"temperature": 0.8, "top_p": 0.95}).json()
    entropies = [stats["entropy"] for stats in reply["choices"][0]["token_stats"]]
    bars = page.locator("#chart g rect").evaluate_all("bars => bars.map(bar => bar.height.baseVal.value)")
    heats = tokens.evaluate_all("tokens => tokens.map(token => +token.style.getPropertyValue('--heat'))")
    colours = tokens.evaluate_all("tokens => tokens.map(token => getComputedStyle(token).backgroundColor)")
    assert bars == pytest.approx(entropies, abs=1e-3)
    assert heats == pytest.approx([min(entropy / 5, 1) for entropy in entropies], abs=1e-3)
    assert len(set(colours)) == len(set(heats)) > 1


def test_a_click_shows_a_tokens_candidates_before_and_after_each_stage(page):
    set_fields(page, max_tokens=3, allowed_token_ids="64, 65, 66", logit_bias='{"64": 40}', top_k=2)
    generate(page).nth(1).click()
    expect(page.get_by_role("heading", name="Token 2 a")).to_be_visible()
    stages = ["model", "allowed_token_ids", "logit_bias", "temperature", "top_k", "top_p"]
    assert page.locator("thead code").all_text_contents() == stages
    assert page.locator("tr.drawn td").all_text_contents()[2::3] == ["100%+40", "100%"]
    assert page.locator("tbody tr").first.locator("td").all_text_contents()[1:] == ["removed", "", "", "", ""]
    assert page.locator("tfoot tr").first.locator("td").all_text_contents() == ["262", "3", "3", "3", "2", "1"]
    page.locator("#chart g rect").nth(2).click()
    expect(page.get_by_role("heading", name="Token 3 a")).to_be_visible()


def test_a_prediction_is_plain_text_and_a_search_is_refused_but_can_be_copied(page):
    set_fields(page, max_tokens=2, prediction="a, b", seed=1)
    expect(generate(page)).to_have_count(2)
    assert control(page, "search").get_attribute("placeholder") == '{"method": "beam"}'
    set_fields(page, search='{"method": "smc"}')
    generate(page)
    expect(page.get_by_role("alert")).to_contain_text("not a search")
    expect(page.locator("[name='search']")).to_be_focused()
    assert '"prediction": "a, b"' in (command := copied(page)) and '"search": {"method": "smc"}' in command


def test_stages_that_do_not_fit_are_pointed_out(page):
    set_fields(page, max_tokens=1, top_k=50, min_p=0.01)
    generate(page)
    more = page.get_by_role("button", name="Later stages")
    expect(more).to_be_hidden()
    page.set_viewport_size({"width": 500, "height": 800})
    more.click()
    expect(more).to_be_hidden()
    expect(page.get_by_role("columnheader", name="top_p")).to_be_in_viewport()


def test_model_text_stays_text(page):
    script(page, "<b>é&amp;</b>\x1b\u202e<turn>")
    generate(page).last.click()
    assert page.get_by_role("listbox").text_content() == "<b>é&amp;</b>\\u001b\\u202e<turn>"
    assert page.locator("#detail-title bdi").text_content() == "<turn>"
    assert page.locator("main b, main turn").count() == 0


def test_the_keyboard_alone_does_it_all(server, visit):
    page = visit(server)
    expect(page.get_by_label("Prompt")).to_be_focused()
    page.keyboard.type("hi")
    for wanted, keys in [
        ("#filter", "max_tokens"),
        ("[name=max_tokens]", "4"),
        ("#filter", "seed"),
        ("[name=seed]", "1"),
    ]:
        tab_to(page, wanted, "Shift+Tab" if keys == "seed" else "Tab")
        page.keyboard.type(keys)  # tabbing into a field selects what it holds
    expect(generate(page)).to_have_count(4)
    tab_to(page, "[role=listbox]", "Shift+Tab")
    for key, position in [("ArrowRight", 2), ("End", 4), ("ArrowRight", 4), ("ArrowLeft", 3), ("Home", 1)]:
        page.keyboard.press(key)
        assert page.locator("#detail-title").text_content().startswith(f"Token {position}")
        assert page.get_by_role("option", selected=True).get_attribute("id") == f"token-0-{position - 1}"


def tab_to(page, selector, key):
    for _ in range(10):
        page.keyboard.press(key)
        if page.locator(f"{selector}:focus").count():
            return
    pytest.fail(f"{key} does not reach {selector}")


def test_tokens_show_as_they_come_and_escape_frees_the_server(page, server, tmp_path):
    turn_on(page, "slow", until=tmp_path / "never")
    set_fields(page, max_tokens=200, min_tokens=200)
    page.get_by_role("button", name="Generate").click()
    expect(page.locator("#token-0-1")).to_be_attached()
    page.keyboard.press("Escape")
    expect(page.get_by_role("status")).to_have_text("Stopped")
    before = server.metrics()["generated_tokens_total"]
    server.wait_until_idle()
    assert server.metrics()["generated_tokens_total"] - before < 100


def test_each_choice_has_its_own_tokens(page):
    set_fields(page, n=2, max_tokens=3, min_tokens=3)
    generate(page).last.click()
    assert [box.get_by_role("option").count() for box in page.get_by_role("listbox").all()] == [3, 3]
    assert page.locator("#chart g rect").count() == 3 and page.get_by_role("option", selected=True).count() == 1


def test_every_sampling_parameter_has_a_field(page):
    names = page.locator("#settings [name]").evaluate_all("controls => controls.map(control => control.name)")
    fields = SamplingParams.model_fields
    assert {name.partition(".")[0] for name in names} == {
        name for name, field in fields.items() if field.json_schema_extra["stage"] != "observe"
    }


def test_a_bad_value_is_named_and_its_field_gets_the_cursor(page):
    for name, value, message in [
        ("temperature", "0,5", "temperature: must be a number"),
        ("bad_words", "one, two", "bad_words: must be JSON"),
        ("logit_bias", "{1: 2}", "logit_bias: must be JSON"),
        ("repetition_penalty", "-1", "repetition_penalty: "),
        ("structured_outputs.regex", "(", "structured_outputs"),
    ]:
        set_fields(page, **{name: value})
        page.get_by_role("button", name="Generate").click()
        expect(page.get_by_role("alert")).to_contain_text(message)
        expect(page.locator(f"[name='{name}']")).to_be_focused()
        page.get_by_role("button", name="Reset").click()


def test_a_failure_in_the_stream_is_shown_below_the_prompt_and_the_tokens_stay(page):
    turn_on(page, "script", tokens="64, 65")
    expect(generate(page)).to_have_text(["a", "b"])
    expect(page.get_by_role("alert")).to_contain_text("processor 'script' failed")


def test_the_theme_follows_the_system_until_it_is_switched(page):
    def is_dark():
        return int(page.evaluate("getComputedStyle(document.body).backgroundColor")[4:].split(",")[0]) < 128

    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    page.get_by_role("button", name="Dark", pressed=True).wait_for()
    assert is_dark()
    page.get_by_role("button", name="Dark").click()
    assert not is_dark()


def test_a_wrong_key_is_asked_for_again(guarded_server, visit):
    page = visit(guarded_server)
    page.get_by_label("API key").fill("wröng☃")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("did not accept")
    page.keyboard.type(KEY)
    page.keyboard.press("Enter")
    expect(page.get_by_label("Prompt")).to_be_focused()
    assert page.evaluate("localStorage.length + sessionStorage.length + document.cookie.length") == 0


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


def test_without_a_clipboard_the_command_is_shown_to_copy(page):
    page.evaluate("delete Navigator.prototype.clipboard")
    page.get_by_role("button", name="Copy as curl").click()
    expect(page.get_by_label("curl command")).to_be_focused()
    assert page.get_by_label("curl command").input_value().startswith(f"curl '{page.url}v1/chat/completions'")


def test_remarks_and_a_processors_stop_are_shown(page):
    control(page, "mirostat").select_option("2")
    expect(control(page, "confidence_stop.threshold")).to_have_attribute("placeholder", "off")
    set_fields(page, mirostat_tau=1, seed=1, **{"confidence_stop.threshold": 1000, "confidence_stop.window": 2})
    tokens = generate(page)
    expect(page.get_by_role("status")).to_have_text('2 tokens · stopped: "low_confidence"')
    expect(page.get_by_role("columnheader", name="set by mirostat")).to_contain_text("epsilon_cutoff")
    expect(page.get_by_role("columnheader", name="set epsilon_cutoff to 0.25")).to_contain_text("mirostat")
    tokens.last.click()
    expect(page.get_by_role("columnheader", name="stopped: low_confidence")).to_contain_text("confidence_stop")


def test_a_search_shows_only_the_members_that_match(page):
    page.get_by_label("Find a parameter").fill("top_p")
    shown = page.locator("#settings [name]:visible")
    assert shown.evaluate_all("controls => controls.map(control => control.name)") == ["after_thinking.top_p", "top_p"]
    shown.first.focus()
    expect(page.locator("#help")).to_contain_text("whose mass reaches this")
    expect(page.locator("#help")).to_contain_text("once thinking ends")
