"""Stream six completions at once, each sampled its own way, all in one running batch. One uses a custom processor."""

import re
import time
from collections.abc import Hashable, Iterator
from typing import Any

import transformers
from rich.console import Console, Group
from rich.live import Live
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from logitsmith import LLM, Delta, Edits, History, Processor, SamplingParams, Vocabulary

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The old lighthouse keeper opened the door and saw"
COMMON: dict[str, Any] = {"max_tokens": 48, "seed": 7, "stats": True}
SETTINGS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 1.3},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 1.4, "min_p": 0.1},
    {"temperature": 0.9, "top_k": 40, "stop": "."},
    {"processors": {"alliteration": {}}, "temperature": 0.8},
]


class Alliteration(Processor):
    """Every word starts with a w, and no word comes twice."""

    name = "alliteration"

    @classmethod
    def prepare(cls, config: object, vocabulary: Vocabulary) -> list[int]:
        words = [token for token, text in enumerate(vocabulary.token_bytes) if re.fullmatch(rb" w[a-z]{2,}|,", text)]
        return [*words, *vocabulary.eos_token_ids]

    def edit(self, history: History, edits: Edits) -> None:
        edits.allow(self.prepared)
        edits.ban(history.output_ids)


def describe(name: str, value: Any) -> str:
    return f"custom processor: {', '.join(value)}," if name == "processors" else f"{name}={value!r}"


class Completion:
    """One request's text so far, tinted where the model was unsure."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.title = " ".join(describe(name, value) for name, value in settings.items())
        self.text = Text()
        self.entropies: list[float] = []
        self.ending = ""

    def add(self, delta: Delta) -> None:
        self.entropies += [detail.entropy for detail in delta.details if detail.entropy is not None]
        shown = "".join(letter if letter.isprintable() else " " for letter in delta.text)
        self.text.append(shown, "yellow" if self.entropies and self.entropies[-1] > 4 else "")
        self.ending = delta.error or delta.finish_reason or ""

    @property
    def summary(self) -> str:
        if not self.entropies:
            return self.ending
        entropy = sum(self.entropies) / len(self.entropies)
        return f"{len(self.entropies)} tokens, mean entropy {entropy:.2f}" + (f", {self.ending}" if self.ending else "")

    def __rich__(self) -> Panel:
        title, summary = Text(self.title, "bold cyan"), Text(self.summary)
        return Panel(self.text, title=title, title_align="left", subtitle=summary, subtitle_align="right")


def warm_up(llm: LLM) -> None:
    """Take a step with every setting, so that all kernels are compiled and all processors prepared before the timing.

    The prompt is not the demo's own, which would then be in the prefix cache.
    """
    params = [SamplingParams(**settings, **COMMON).replace(max_tokens=1) for settings in SETTINGS]
    llm.generate(["Hello"] * len(params), params)


def stream(llm: LLM, completions: list[Completion]) -> Iterator[Completion]:
    """Run all the settings as one batch, and yield each completion as it ends."""
    params = [SamplingParams(**settings, **COMMON) for settings in SETTINGS]
    by_request_id: dict[Hashable, Completion] = dict(enumerate(completions))
    for delta in llm.stream([PROMPT] * len(params), params):
        by_request_id[delta.request_id].add(delta)
        if delta.finish_reason:
            yield by_request_id[delta.request_id]


def show_live(console: Console, llm: LLM, completions: list[Completion]) -> None:
    grid = Table.grid(expand=True)
    grid.add_column(ratio=1)
    grid.add_column(ratio=1)
    for left, right in zip(completions[::2], completions[1::2], strict=True):
        grid.add_row(left, right)
    with Live(grid if console.width >= 110 else Group(*completions), console=console, refresh_per_second=15):
        for _ in stream(llm, completions):
            pass
    console.print("[yellow]Yellow[/] marks tokens drawn where the model's entropy was above 4 nats.")


def show_plain(llm: LLM, completions: list[Completion]) -> None:
    for completion in stream(llm, completions):
        print(f"[{completion.title}] {completion.summary}\n  {completion.text.plain.strip()}\n", flush=True)


def main() -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    console.print(f"Loading {MODEL} (a download of 270 MB the first time)", style="dim", soft_wrap=True)
    llm = LLM(MODEL, processors=[Alliteration])
    console.print("Warming up (the first run compiles the sampler's kernel, which is not timed)", style="dim")
    warm_up(llm)
    console.print(f"\n[bold]{PROMPT}[/] ...\n")
    completions = [Completion(settings) for settings in SETTINGS]
    start = time.perf_counter()
    if console.is_terminal:
        show_live(console, llm, completions)
    else:
        show_plain(llm, completions)
    tokens, seconds = sum(len(completion.entropies) for completion in completions), time.perf_counter() - start
    console.print("The custom processor is the class Alliteration, in examples/demo.py.")
    console.print(f"{len(completions)} requests in one batch: {tokens} tokens in {seconds:.1f} s")


if __name__ == "__main__":
    main()
