"""What a user does on the inspector's page."""

from playwright.sync_api import expect

from tests.engine.tiny import make_tokenizer

DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 720}
PLAIN_HOST = "inspector.test"  # the browser resolves it to loopback, but does not trust it as it does localhost


def field(page, name):
    return page.locator(f"[name='{name}']")


def control(page, name):
    page.get_by_label("Find a parameter").fill(name)
    return field(page, name)


def remark(page, name):
    """The line under a field: its error, or the JSON that it will send."""
    return page.locator(f"[name='{name}'] + .remark")


def set_fields(page, **values):
    for name, value in values.items():
        found = control(page, name)
        is_menu = found.evaluate("control => control.localName") == "select"
        found.select_option(str(value)) if is_menu else found.fill(str(value))


def turn_on(page, processor, **config):
    control(page, f"processors.{processor}").check()
    set_fields(page, **{f"processors.{processor}.{name}": value for name, value in config.items()})


def script(page, text):
    tokens = make_tokenizer().encode(text)
    turn_on(page, "script", tokens=tokens)
    set_fields(page, max_tokens=len(tokens))


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def tokens_of(place):
    return place.locator("[role=listbox] > [role=option]")  # `get_by_role` is slow on a thousand tokens


def generate(page):
    """Returns the tokens, once they have all come."""
    with page.expect_request("**/completions"):
        page.keyboard.press("Control+Enter")
    wait_for_the_end(page)
    return tokens_of(page)


def branch(page, button):
    with page.expect_request("**/completions") as sent:
        button.click()
    wait_for_the_end(page)
    return sent.value.post_data_json


def wait_for_the_end(page):
    expect(page.get_by_role("button", name="Stop", exact=True)).to_be_disabled()


def pane(page, number):
    return page.get_by_role("region", name=f"Run {number}", exact=True)


def texts(page, number):
    return tokens_of(pane(page, number)).all_text_contents()


def copied(page, button="Copy as curl"):
    press(page, button)
    expect(page.get_by_role("status")).to_have_text("Copied")
    return page.evaluate("navigator.clipboard.readText()")


def is_uncovered(locator):
    """Whether the middle of an element is on the screen, with nothing over it."""
    return locator.evaluate("""node => {
        const { x, y, width, height } = node.getBoundingClientRect();
        return node.contains(document.elementFromPoint(x + width / 2, y + height / 2));
    }""")
