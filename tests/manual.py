"""Reads code out of the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def page(name):
    return (ROOT / name).read_text(encoding="utf-8")


def blocks(name, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page(name), re.DOTALL | re.MULTILINE)


def run(name):
    """Run a page's Python from top to bottom, and return the names that it made."""
    code, names = blocks(name), {"__name__": "manual"}
    assert code, f"{name} has no Python"
    exec("\n".join(code), names)
    return names
