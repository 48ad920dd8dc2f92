"""One run: its tokens, its chart, its table and why it ended."""

import pytest
from playwright.sync_api import expect

from tests.engine.tiny import save_model
from tests.server.browser.steps import (
    branch,
    control,
    generate,
    is_uncovered,
    pane,
    press,
    script,
    set_fields,
    texts,
    tokens_of,
    turn_on,
)
from tests.server.live import LiveServer

pytestmark = pytest.mark.browser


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


def test_model_text_stays_text(page):
    script(page, "<b>é&amp;</b>\x1b\u202e<turn>")
    generate(page).last.click()
    assert page.get_by_role("listbox").text_content() == "<b>é&amp;</b>\\u001b\\u202e<turn>"
    assert page.locator("#detail-title bdi").text_content() == "<turn>"
    assert page.locator("[role=listbox] b, #detail b, main turn").count() == 0


def test_the_keyboard_alone_does_it_all(server, visit):
    page = visit(server.url)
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
        assert page.get_by_role("option", selected=True).get_attribute("id").endswith(f"-0-{position - 1}")


def tab_to(page, selector, key):
    for _ in range(30):
        page.keyboard.press(key)
        if page.locator(f"{selector}:focus").count():
            return
    pytest.fail(f"{key} does not reach {selector}")


def test_tokens_show_as_they_come_and_escape_frees_the_server(page, server, tmp_path):
    turn_on(page, "slow", until=tmp_path / "never")
    set_fields(page, max_tokens=200, min_tokens=200)
    press(page, "Generate")
    expect(tokens_of(page).nth(1)).to_be_attached()
    page.keyboard.press("Escape")
    expect(page.locator(".progress")).to_contain_text("stopped by you")
    before = server.metrics()["generated_tokens_total"]
    server.wait_until_idle()
    assert server.metrics()["generated_tokens_total"] - before < 100


def test_each_choice_has_its_own_tokens(page):
    set_fields(page, n=2, max_tokens=3, min_tokens=3)
    generate(page).last.click()
    assert [box.get_by_role("option").count() for box in page.get_by_role("listbox").all()] == [3, 3]
    assert page.locator("#chart g rect").count() == 3 and page.get_by_role("option", selected=True).count() == 1


def test_a_failure_in_the_stream_is_shown_with_its_run_and_the_tokens_stay(page):
    turn_on(page, "script", tokens="64, 65")
    expect(generate(page)).to_have_text(["a", "b"])
    expect(page.locator(".progress")).to_contain_text("2 tokens · failed: processor 'script' failed")


def test_the_theme_follows_the_system_until_it_is_switched(page):
    def is_dark():
        return int(page.evaluate("getComputedStyle(document.body).backgroundColor")[4:].split(",")[0]) < 128

    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    page.get_by_role("button", name="Dark", pressed=True).wait_for()
    assert is_dark()
    page.get_by_role("button", name="Dark").click()
    assert not is_dark()


def test_remarks_and_a_processors_stop_are_shown(page):
    control(page, "mirostat").select_option("2")
    expect(control(page, "confidence_stop.threshold")).to_have_attribute("placeholder", "off")
    set_fields(page, mirostat_tau=1, seed=1, **{"confidence_stop.threshold": 1000, "confidence_stop.window": 2})
    tokens = generate(page)
    expect(page.locator(".progress")).to_have_text('2 tokens · confidence_stop stopped it: "low_confidence"')
    expect(page.get_by_role("columnheader", name="set by mirostat")).to_contain_text("epsilon_cutoff")
    expect(page.get_by_role("columnheader", name="set epsilon_cutoff to 0.25")).to_contain_text("mirostat")
    tokens.last.click()
    expect(page.get_by_role("columnheader", name="stopped: low_confidence")).to_contain_text("confidence_stop")


@pytest.mark.parametrize(
    ("text", "fields", "ending"),
    [
        ("ab", {}, "2 tokens · reached max_tokens"),
        ("a<eos>b", {}, "2 tokens · the model ended it with <eos>"),
        ("a\nb", {"stop": "\\n"}, '2 tokens · reached the stop string "\\n"'),
        ("abc", {"stop_token_ids": 65}, "2 tokens · reached the stop token 65"),
    ],
)
def test_a_choice_says_why_it_ended(page, text, fields, ending):
    script(page, text)
    set_fields(page, **fields)
    generate(page)
    expect(page.locator(".progress")).to_have_text(ending)


def test_records_are_a_line_on_the_chart(page, server):
    set_fields(page, mirostat=2, mirostat_tau=2, max_tokens=8, min_tokens=8, seed=1)
    with page.expect_response("**/completions") as sent:
        generate(page)
    reply = server.http.post("/inspector/chat/completions", json=sent.value.request.post_data_json | {"stream": False})
    records = [token["records"]["mirostat"] for token in reply.json()["choices"][0]["tokens"]]
    heights = page.locator("#chart .record-1").evaluate("line => [...line.points].slice(1).map(({ y }) => -y)")
    assert shares(heights) == pytest.approx(shares(records), abs=1e-4)
    expect(page.locator("#record-keys")).to_have_text(f"mirostat's record, {min(records):.3g} to {max(records):.3g}")


def shares(values):
    return [(value - min(values)) / (max(values) - min(values)) for value in values]


@pytest.mark.parametrize(("method", "name"), [("beam", "beam score"), ("best_of", "mean logprob"), ("smc", "log p")])
def test_a_search_shows_the_choices_and_scores_that_the_api_gives(page, server, method, name):
    set_fields(page, n=2, max_tokens=4, seed=1, **{"search.method": method})
    with page.expect_request("**/completions") as sent:
        generate(page)
    body = sent.value.post_data_json | {"stream": False, "return_token_ids": True}
    choices = server.http.post("/v1/chat/completions", json=body).json()["choices"]
    expect(page.locator("h3 .badge")).to_have_text([f"{name} {choice['score']:.3f}" for choice in choices])
    for box, choice in zip(page.get_by_role("listbox").all(), choices, strict=True):
        assert [id_of(page, token) for token in box.get_by_role("option").all()] == choice["token_ids"]


def id_of(page, token):
    token.click()
    return int(page.locator("tr.drawn th small").text_content())


def test_a_click_opens_its_own_token_in_any_choice_and_nothing_moves(either_page):
    page = either_page
    set_fields(page, n=3, max_tokens=6, min_tokens=6, seed=1, repetition_penalty=2, allowed_token_ids=[*range(64, 90)])
    generate(page)
    for choice, position in [(2, 4), (0, 1), (1, 5), (2, 0), (1, 2), (0, 3)]:
        page.locator("#detail").evaluate("card => card.scrollIntoView({ block: 'end' })")
        token = page.get_by_role("listbox").nth(choice).get_by_role("option").nth(position)
        token.scroll_into_view_if_needed()
        place = token.bounding_box()
        page.mouse.click(place["x"] + place["width"] / 2, place["y"] + place["height"] / 2, delay=30)
        expect(token).to_have_attribute("aria-selected", "true")
        assert token.bounding_box() == place
        expect(page.locator("#charted")).to_have_text(f"Run 1, choice {choice + 1}")
        expect(page.locator("#summary")).to_contain_text(f"Run 1, choice {choice + 1}")


def test_no_choice_of_several_lines_is_inside_a_scroll_box(either_page):
    script(either_page, "a\n" * 8 + "b")
    set_fields(either_page, n=3)
    generate(either_page)
    clipped = "nodes => nodes.filter(node => node.scrollHeight > node.clientHeight + 4).length"
    assert either_page.get_by_role("listbox").count() == 3
    assert either_page.locator("#output, #output div").evaluate_all(clipped) == 0


def test_a_run_that_is_stopped_before_its_first_token_is_empty(page, tmp_path):
    set_fields(page, max_tokens=3, min_tokens=3)
    generate(page)
    turn_on(page, "gate", until=tmp_path / "open")
    page.get_by_label("Prompt").fill("another")
    press(page, "Generate")
    expect(page.locator(".progress")).to_have_text("Waiting for the first token…")
    press(page, "Stop")
    (tmp_path / "open").touch()
    expect(pane(page, 2)).to_contain_text("another")
    expect(page.locator(".progress")).to_have_text("No tokens · stopped by you")
    assert tokens_of(page).count() == 0 and page.locator("#chart").is_hidden() and page.locator("#detail").is_hidden()


def test_later_stages_shows_every_stage_whole(phone):
    penalties = {"repetition_penalty": 1.2, "frequency_penalty": 0.1, "top_k": 50, "min_p": 0.01}
    set_fields(phone, max_tokens=1, **penalties)
    generate(phone)
    whole = """table => {
        const [first, ...stages] = table.rows[0].cells;
        const [left, right] = [first, table.parentNode].map(node => node.getBoundingClientRect().right);
        const isWhole = ({ x, width }) => x >= left - 1 && x + width <= right + 1;
        return stages.filter(cell => isWhole(cell.getBoundingClientRect())).map(cell => cell.firstChild.textContent);
    }"""
    seen, more = phone.locator("#stages").evaluate(whole), phone.get_by_role("button", name="Later stages")
    stages = phone.locator("thead code").all_text_contents()
    while stages[-1] not in seen:
        more.click()
        seen += phone.locator("#stages").evaluate(whole)
    assert list(dict.fromkeys(seen)) == stages and len(stages) >= 6
    expect(more).to_be_hidden()


def test_enter_in_a_field_brings_the_run_into_sight(phone):
    set_fields(phone, max_tokens=3, min_tokens=3)
    generate(phone)
    phone.get_by_label("Find a parameter").fill("")
    phone.locator("[name=xtc_threshold]").press("Enter")
    expect(tokens_of(pane(phone, 2))).to_have_count(3)
    assert is_uncovered(phone.get_by_role("status")) and is_uncovered(tokens_of(phone).first)


def test_a_thousand_tokens_of_a_model_with_no_chat_template(visit, tmp_path):
    save_model(tmp_path, max_position_embeddings=1100)
    (tmp_path / "chat_template.jinja").unlink()
    with LiveServer(tmp_path, tmp_path / "log") as server:
        page = visit(f"{server.url}/#prompt=hi&max_tokens=1000&ignore_eos=true&seed=1")
        expect(page.get_by_label("Chat template")).to_be_disabled()
        expect(page.get_by_label("System message")).to_be_hidden()
        expect(page.get_by_label("Prompt")).to_be_focused()
        expect(generate(page)).to_have_count(1000)
        tokens_of(page).nth(990).click()
        assert is_uncovered(page.locator("#chart")) and page.locator("#chart g rect").count() == 1000
        assert branch(page, page.get_by_label("Branch at").first)["explain_from"] == 990
        assert is_uncovered(page.locator("[aria-selected=true]"))
        first, second = texts(page, 1), texts(page, 2)
        assert first[:990] == second[:990] and len(second) == 1000
        page.reload()
        expect(tokens_of(page)).to_have_count(2000)
        expect(page.locator("#partings")).to_contain_text("part at token 991")


def test_a_search_that_is_stopped_while_it_is_explained_keeps_every_score(page):
    set_fields(page, n=3, max_tokens=2, **{"search.method": "beam"})
    page.evaluate("""() => {
        const send = fetch;
        window.fetch = (path, options) => /chosen_ids/.test(options.body) ? new Promise(() => {}) : send(path, options);
    }""")
    press(page, "Generate")
    expect(page.locator(".progress")).to_have_text(["Waiting for the first token…"] * 3)
    press(page, "Stop")
    expect(page.locator(".progress")).to_have_text(["No tokens · stopped by you"] * 3)
    expect(page.locator("h3 .badge")).to_contain_text(["beam score"] * 3)
