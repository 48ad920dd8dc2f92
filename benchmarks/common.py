"""What the benchmarks share: their flags, their tables and their prompts."""

import argparse
from collections.abc import Iterable

TOPICS = (
    *("the sea", "an old clock", "how bread rises", "a city at night"),
    *("chess", "the first railways", "bees", "Mars"),
)
_TASKS = ("Write a story about {}.", "Explain {} to a child.", "Here is a long poem on {}:", "Ten facts about {}:")
TOP_P = {"temperature": 0.8, "top_p": 0.95}


def parser_with(description: str, **defaults: int | str) -> argparse.ArgumentParser:
    """A parser that has a flag for each default, of its type."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help=f"default: {default}")
    return parser


def markdown_table(headings: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    headings = list(headings)
    lines = (headings, ["---", *["--:"] * (len(headings) - 1)], *rows)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def print_table(title: str, headings: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    """In Markdown, ready for the manual."""
    print(f"\n{title}\n", markdown_table(headings, rows), sep="\n", flush=True)


def ms(seconds: float, digits: int = 2) -> str:
    return f"{seconds * 1e3:.{digits}f}"


def varied_prompts(count: int) -> list[str]:
    texts = [task.format(topic) for task in _TASKS for topic in TOPICS]
    return [texts[at % len(texts)] for at in range(count)]
