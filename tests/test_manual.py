"""The pages that belong to no one package, and the links between all of them."""

import re

import pytest

from tests import manual

PAGES = ["README.md", "CONTRIBUTING.md", *(f"docs/{path.name}" for path in sorted((manual.ROOT / "docs").glob("*.md")))]


def test_the_readmes_code_runs():
    choice = manual.run("README.md")["choice"]
    assert choice.text and all(detail.entropy >= 0 for detail in choice.details)


def test_the_samplers_page_runs():
    assert len(manual.run("docs/sampler.md")["tokens"]) == 3


def test_the_search_pages_example_shows_what_it_says():
    names = manual.run("docs/search.md")
    assert names["masked"][" New Delhi."] > 90 and names["corrected"][" Chicago."] > 90


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", manual.page(name), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = (manual.ROOT / name).parent / file if file else manual.ROOT / name
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_index_links_to_every_page():
    linked = set(re.findall(r"\]\(([\w-]+\.md)", manual.page("docs/README.md")))
    assert linked == {path.name for path in (manual.ROOT / "docs").glob("*.md")} - {"README.md"}
