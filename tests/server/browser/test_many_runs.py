"""Keeping the form and the runs, comparing two, and branching."""

import json
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.sync_api import expect

from tests.manual import ROOT
from tests.server.browser.steps import (
    branch,
    control,
    copied,
    field,
    generate,
    is_uncovered,
    pane,
    press,
    script,
    set_fields,
    texts,
    tokens_of,
    turn_on,
    wait_for_the_end,
)
from tests.server.live import KEY

pytestmark = pytest.mark.browser


PROMPT = "a & b #1\n<i>é</i> 100% + more"
LETTERS = [*range(64, 90)]  # "a" to "z", so that a token's text names it


def fill_in(page):
    page.get_by_label("Prompt").fill(PROMPT)
    page.get_by_label("System message").fill("be brief")
    set_fields(page, top_p="", stop="\n", seed=2**63 - 1, mirostat=2)
    control(page, "skip_special_tokens").uncheck()
    turn_on(page, "script", tokens="64")
    press(page, "Dark")


def assert_filled_in(page):
    expect(page.get_by_label("Prompt")).to_have_value(PROMPT)
    expect(page.get_by_label("System message")).to_have_value("be brief")
    values = {"top_p": "", "stop": "\n", "seed": str(2**63 - 1), "mirostat": "2", "processors.script.tokens": "64"}
    assert {name: field(page, name).input_value() for name in values} == values
    assert field(page, "processors.script").is_checked() and not field(page, "skip_special_tokens").is_checked()
    expect(page.get_by_role("button", name="Dark", pressed=True)).to_be_visible()


def test_the_form_and_the_theme_survive_a_reload_back_and_a_new_visit(page, server):
    fill_in(page)
    page.reload()
    assert_filled_in(page)
    page.goto(f"{server.url}/health")
    page.go_back()
    assert_filled_in(page)
    page.goto(server.url)
    assert_filled_in(page)


def test_a_link_carries_the_form_to_another_browser_and_runs_nothing(page, visit):
    fill_in(page)
    other = visit(copied(page, "Copy link"))
    assert_filled_in(other)
    assert not urlsplit(other.url).query and other.locator("#run-list li").count() == 0


def test_a_link_names_the_settings_that_this_server_cannot_take(server, visit):
    left_out = ["processors.<b>absent", "mirostat", "constructor", "__proto__", "skip_special_tokens"]
    page = visit(f"{server.url}/#prompt=hi&top_k=3&{'&'.join(f'{name}=1' for name in left_out)}")
    expect(page.get_by_role("alert")).to_contain_text(f"take them: {', '.join(left_out)}.")
    assert field(page, "skip_special_tokens").is_checked()
    expect(field(page, "top_k")).to_have_value("3")


def test_the_api_key_is_in_no_link_and_no_store(keyed_page):
    page = keyed_page
    set_fields(page, max_tokens=2)
    generate(page)
    assert set(parse_qs(urlsplit(copied(page, "Copy link")).fragment)) == {"prompt", "max_tokens"}
    kept = json.dumps([page.context.storage_state(indexed_db=True), page.evaluate("history.state"), page.url])
    assert "max_tokens" in kept and "candidates" in kept and KEY.split()[0] not in kept
    page.reload()
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type(f"{KEY}\n")
    expect(pane(page, 1)).to_be_visible()


def two_runs(page):
    script(page, "abcd")
    generate(page)
    page.get_by_label("Prompt").fill("other")
    script(page, "abxde")
    generate(page)


def test_back_and_forward_find_each_run_with_its_form(page):
    two_runs(page)
    for move, number, prompt, text in [(page.go_back, 1, "hi", "abcd"), (page.go_forward, 2, "other", "abxde")]:
        move()
        expect(tokens_of(pane(page, number))).to_have_text([*text])
        expect(page.get_by_label("Prompt")).to_have_value(prompt)
        expect(field(page, "max_tokens")).to_have_value(str(len(text)))


def test_two_runs_are_side_by_side_with_what_differs_and_where_they_part(either_page):
    page = either_page
    two_runs(page)
    page.reload()
    assert is_uncovered(page.get_by_label("Compare with run 1"))
    press(page, "Compare with run 1")
    expect(page.locator("#partings")).to_have_text("The runs part at token 3: c and x")
    rows = [row.locator("th, td").all_text_contents() for row in page.locator("#differences tbody tr").all()]
    assert rows[:2] == [["prompt", '"hi"', '"other"'], ["max_tokens", "4", "5"]]
    assert [row[0] for row in rows[2:]] == ["processors.script.tokens"]
    left, right = (box.bounding_box() for box in page.get_by_role("listbox").all())
    assert left["y"] == right["y"] and left["x"] + left["width"] < right["x"]
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.locator(".parting").all_text_contents() == ["c", "x"]
    page.locator("#partings").get_by_role("button", name="c").click()
    expect(page.locator("#summary")).to_contain_text("Run 1")
    expect(page.get_by_role("heading", name="Token 3 c")).to_be_visible()


def test_runs_with_one_seed_are_the_same_and_runs_with_none_say_so(page):
    set_fields(page, seed=1, max_tokens=3)
    generate(page)
    generate(page)
    press(page, "Compare with run 1")
    expect(page.locator("#partings")).to_have_text("The runs have the same tokens.")
    expect(page.locator("#differences")).to_have_text("The prompts and the settings are the same.")
    set_fields(page, seed="")
    generate(page)
    press(page, "Compare with run 1")
    expect(page.locator("#differences")).to_contain_text("by chance")


def test_an_earlier_runs_settings_can_be_used_again_and_runs_can_be_deleted(page):
    two_runs(page)
    page.locator("#run-list [aria-pressed=false]").click()
    press(page, "Use settings: Run 1")
    expect(page.get_by_label("Prompt")).to_have_value("hi")
    expect(generate(page)).to_have_text([*"abcd"])
    press(page, "Delete: Run 3")
    expect(pane(page, 2)).to_be_visible()
    page.reload()
    expect(page.locator("#run-list b")).to_have_text(["Run 2", "Run 1"])
    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Delete all")
    expect(page.locator("#welcome")).to_be_visible()
    page.reload()
    expect(page.locator("#welcome")).to_be_visible()
    assert page.locator("#run-list li").count() == 0


def test_a_run_that_version_1_stored_opens_whole(page):
    stored = json.loads((ROOT / "tests/surface/samples/inspector-run-v1.json").read_text("utf-8"))
    put = """async ({ summary, choices }) => {
        const done = (request, event) => new Promise((resolve) => request.addEventListener(event, resolve));
        const opening = indexedDB.open("logitsmith", 1);
        await done(opening, "success");
        const transaction = opening.result.transaction(["summaries", "choices"], "readwrite");
        transaction.objectStore("summaries").put(summary, summary.id);
        transaction.objectStore("choices").put(choices, summary.id);
        await done(transaction, "complete");
    }"""
    page.evaluate(put, stored)
    page.reload()
    page.locator("#run-list button").click()
    expect(tokens_of(pane(page, 1))).to_have_text([token["piece"] for token in stored["choices"][0]["tokens"]])
    expect(page.locator("#record-keys")).to_contain_text("mirostat")
    press(page, "Use settings: Run 1")
    expect(field(page, "mirostat")).to_have_value("2")


def test_a_browser_that_blocks_storage_still_runs(server, visit):
    page = visit(f"{server.url}/health")
    page.add_init_script("""for (const name of ["localStorage", "sessionStorage", "indexedDB"]) {
        Object.defineProperty(window, name, { get() { throw new DOMException("blocked", "SecurityError"); } });
    }""")
    page.goto(f"{server.url}/#prompt=hi&max_tokens=2&min_tokens=2")
    expect(page.get_by_role("alert")).to_contain_text("only until the page is left")
    expect(page.get_by_label("Prompt")).to_be_focused()
    expect(generate(page)).to_have_count(2)


def test_a_branch_goes_on_as_the_model_would_after_that_token_and_keeps_the_first_run(page, server):
    page.get_by_label("Chat template").uncheck()
    set_fields(page, temperature=0, max_tokens=8, allowed_token_ids=LETTERS)
    generate(page).nth(3).click()
    first = texts(page, 1)
    set_fields(page, max_tokens=2)  # a branch has its run's settings, whatever the form holds
    button = page.locator("tbody tr:has(td:last-child .removed)").get_by_label("Branch at").first
    picked = button.get_attribute("aria-label").removeprefix("Branch at ")
    start = branch(page, button)["chosen_ids"]
    prompt = server.http.post("/v1/completions", json={"prompt": "hi", "max_tokens": 1, "return_token_ids": True})
    body = {"prompt": prompt.json()["choices"][0]["prompt_token_ids"] + start, "allowed_token_ids": LETTERS}
    rest = server.http.post("/v1/completions", json=body | {"temperature": 0, "max_tokens": 4}).json()["choices"][0]
    assert texts(page, 1) == first and texts(page, 2) == [*first[:3], picked, *rest["text"]]
    expect(page.locator("#partings")).to_have_text(f"The runs part at token 4: {first[3]} and {picked}")
    expect(page.locator("tr.drawn .badge")).to_have_text("chosen")
    expect(page.locator("#summary")).to_contain_text("removed by greedy")


def test_a_branch_of_a_later_choice_carries_its_records_on_and_can_branch_again(page):
    set_fields(page, n=2, mirostat=2, max_tokens=6, seed=1, allowed_token_ids=LETTERS)
    generate(page).nth(6 + 3).click()
    second = page.get_by_role("listbox").nth(1).get_by_role("option").all_text_contents()
    possible = page.locator("tbody tr:not(:has(.removed))").get_by_label("Branch at")
    assert branch(page, possible.first)["explain_from"] == 0
    assert texts(page, 2)[:3] == second[:3] and page.locator("#chart .record-1").evaluate("l => l.points.length") == 7
    expect(page.locator("#partings")).to_contain_text("Choice 2: the runs part at token 4")
    tokens_of(pane(page, 2)).nth(4).click()
    branch(page, possible.first)
    assert texts(page, 3)[:4] == texts(page, 2)[:4] and texts(page, 3)[4] != texts(page, 2)[4]


def test_no_branch_is_offered_at_a_token_that_the_grammar_forbids(page):
    set_fields(page, seed=1, top_p="", bad_words="x", **{"structured_outputs.regex": "ab|cd"})
    generate(page)
    expect(page.get_by_label("Branch at")).to_have_count(1)
    branch(page, page.get_by_label("Branch at"))
    assert {"".join(texts(page, number)[:2]) for number in (1, 2)} == {"ab", "cd"}


def test_the_last_keys_typed_survive_a_reload(page):
    page.keyboard.type(" there")
    page.reload()
    expect(page.get_by_label("Prompt")).to_have_value("hi there")


def test_long_prompts_are_compared_where_they_differ(page):
    set_fields(page, max_tokens=1)
    for middle in (" ", "  "):
        page.get_by_label("Prompt").fill("a" * 80 + middle + "b" * 80)
        generate(page)
    press(page, "Compare with run 1")
    expect(page.locator("#differences td")).to_have_count(2)
    left, right = page.locator("#differences td").all_inner_texts()
    assert (left, right) == (f"…{'a' * 14} {'b' * 45}…", f"…{'a' * 14}  {'b' * 44}…")


def test_two_tabs_share_their_runs(page, server, tmp_path):
    other = page.context.new_page()
    other.goto(f"{server.url}/#prompt=other&max_tokens=1")
    expect(other.get_by_label("Prompt")).to_be_focused()
    turn_on(page, "slow", until=tmp_path / "done")
    set_fields(page, max_tokens=100, min_tokens=100)
    press(page, "Generate")
    other.locator("#run-list button").click()
    expect(other.locator(".progress")).to_contain_text("another tab")
    (tmp_path / "done").touch()
    wait_for_the_end(page)
    generate(other)
    expect(page.locator("#run-list b")).to_have_text(["Run 2", "Run 1"])
    press(other, "Compare with run 1")
    expect(pane(other, 1)).to_contain_text("100 tokens · reached max_tokens")
    press(other, "Delete: Run 1")
    expect(page.locator("#run-list b")).to_have_text(["Run 2"])
    expect(pane(page, 2)).to_be_visible()


def test_a_run_that_loads_slowly_does_not_replace_one_opened_later(page):
    two_runs(page)
    page.reload()
    expect(pane(page, 2)).to_be_visible()
    open_both = """async ([loaded, stored]) => {
        stored.click();
        loaded.click();
        await (await import("./inspector/static/store.js")).loadChoices("");
    }"""
    page.locator("#run-list li > :first-child").evaluate_all(open_both)
    assert pane(page, 2).is_visible()


def test_a_run_goes_on_and_says_so_while_another_is_opened_or_deleted(page, tmp_path):
    two_runs(page)
    control(page, "processors.script").uncheck()
    turn_on(page, "slow", until=tmp_path / "done")
    set_fields(page, max_tokens=100, min_tokens=100)
    press(page, "Generate")
    page.go_back()
    expect(pane(page, 2)).to_be_visible()
    expect(page.get_by_role("status")).to_have_text("Generating run 3…")
    press(page, "Delete: Run 2")
    expect(pane(page, 3)).to_contain_text("so far")
    (tmp_path / "done").touch()
    expect(pane(page, 3)).to_contain_text("100 tokens · reached max_tokens")


def test_a_late_refusal_leaves_the_run_that_was_opened_meanwhile(page):
    two_runs(page)
    held = []
    page.route("**/completions", lambda route: held.append(route))
    set_fields(page, top_p=2)
    with page.expect_request("**/completions"):
        press(page, "Generate")
    page.locator("#run-list li > :first-child").last.click()
    expect(pane(page, 1)).to_be_visible()
    held[0].continue_()
    expect(page.get_by_role("alert")).to_contain_text("top_p: ")
    assert pane(page, 1).is_visible() and page.locator("#run-list b").all_text_contents() == ["Run 2", "Run 1"]


def test_the_focus_goes_to_the_newest_pane_when_its_button_is_gone(page):
    set_fields(page, max_tokens=2, seed=1)
    generate(page)
    for button, focused in [
        ("Branch at", pane(page, 2)),
        ("Close: Run 2", pane(page, 1)),
        ("Delete: Run 1", pane(page, 2)),
        ("Delete: Run 2", page.get_by_role("button", name="Generate")),
    ]:
        page.get_by_label(button).first.press("Enter")
        expect(focused).to_be_focused()
        wait_for_the_end(page)
