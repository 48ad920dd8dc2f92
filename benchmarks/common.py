"""What the benchmarks share: their flags, their tables and their prompts."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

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


def median_seconds(runs: Mapping[str, Callable[[int], object]], rounds: int) -> dict[str, float]:
    """The runs take turns, so that a change in the machine's load falls on all of them. Each is given the round."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for number in range(rounds):
        for name, run in runs.items():
            start = time.perf_counter()
            run(number)
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in seconds.items()}


def chat_ids(tokenizer: Any, *turns: str) -> list[int]:
    """The prompt of a conversation in which the user speaks first and last."""
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]
    return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))
