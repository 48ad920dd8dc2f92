"""`generate --explain`: the text coloured by entropy, then what each stage did at each token."""

from bisect import bisect
from collections.abc import Iterable, Iterator
from itertools import pairwise

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from logitsmith.cli._terminal import json_line, printable, report
from logitsmith.contracts import TokenDetail
from logitsmith.engine import Delta
from logitsmith.sampler.observers.explain import Explanation, StageReport
from logitsmith.sampler.observers.explained import NOTE

_BOUNDS = (0.5, 1.5, 2.5, 4.0)  # nats
# Each style sets the text's colour and the background, so it can be read on a light terminal and on a dark one.
_STYLES = ("", *(f"color(16) on color({shade})" for shade in (230, 222, 215, 209)))


def print_explained(deltas: Iterable[Delta], total: int) -> bool:
    """Print `total` choices, whose deltas come one choice after another. Returns whether they all succeeded."""
    # Only `Text` is printed, so rich reads no markup in what the model wrote.
    console, stream = Console(soft_wrap=True), iter(deltas)
    errors = []
    for number in range(1, total + 1):
        if number > 1:
            console.print()
        if total > 1:
            console.print(Text(f"--- {number} of {total} ---"))
        errors.append(_print_choice(console, stream))
    return not any(errors)


def _print_choice(console: Console, deltas: Iterator[Delta]) -> str | None:
    details: list[TokenDetail] = []
    for delta in deltas:
        details += delta.details
        for detail in delta.details:
            console.print(_coloured(printable(detail.notes[NOTE]["piece"]), detail.notes[NOTE]), end="")
        if delta.finish_reason:
            break
    console.print(Text("\n\n") + _legend() if console.color_system and not console.no_color else Text())
    for position, detail in enumerate(details, start=1):
        console.print(Text("\n").join([Text(), *_table(position, detail)]))
    if delta.error:
        report(f"error: {delta.error}")
    return delta.error


def _coloured(text: str, explanation: Explanation) -> Text:
    return Text.assemble((text, _STYLES[bisect(_BOUNDS, explanation["stages"][0]["entropy"])]))


def _legend() -> Text:
    names = [*(f" under {bound:g} " for bound in _BOUNDS), " more "]
    return Text.assemble(("entropy, nats:", "dim"), *zip(names, _STYLES, strict=True))


def _table(position: int, detail: TokenDetail) -> Iterator[Text]:
    explanation: Explanation = detail.notes[NOTE]
    drawn = explanation["candidates"][explanation["drawn"]]
    yield Text.assemble((f"token {position} ", "bold"), _coloured(_quoted(drawn["text"]), explanation))
    stages = [("stage", "left", "mass", "entropy", "effect"), *map(_stage_row, explanation["stages"])]
    candidates = [_candidate_row(explanation, index) for index in range(len(explanation["candidates"]))]
    rows = [*stages, ("candidate", "id", "model", "final", "changed by"), *candidates]
    styles = {0: "dim", len(stages): "dim", len(stages) + 1 + explanation["drawn"]: "bold"}
    width = max(22, *(cell_len(row[0]) for row in rows))
    for at, (name, *numbers, effect) in enumerate(rows):
        mark, padding = ">" if styles.get(at) == "bold" else " ", " " * (width - cell_len(name))
        line = f"{mark} {name}{padding}{''.join(f'{number:>9}' for number in numbers)}  {effect}"
        yield Text.assemble((line.rstrip(), styles.get(at, "")))
    for name, note in detail.notes.items():
        if name != NOTE:
            yield Text(f"  note from {name}: {json_line(note).rstrip()}")


def _stage_row(stage: StageReport) -> tuple[str, ...]:
    effects = [f"T = {stage['temperature']:.3g}"] if stage["temperature"] is not None else []
    if stage["removed"]:
        effects.append(f"removed {stage['removed']:,}")
    if stage["moved"]:
        effects.append(f"moved {stage['moved']:,}")
    effect = "; ".join(filter(None, [", ".join(effects), _one_line(stage["remark"])]))
    return stage["name"], f"{stage['left']:,}", _percent(stage["mass"]), f"{stage['entropy']:.2f}", effect


def _candidate_row(explanation: Explanation, index: int) -> tuple[str, ...]:
    candidate, stages = explanation["candidates"][index], explanation["stages"]
    changes = []
    for before, stage in pairwise(stages):
        if shift := stage["shifts"][index]:
            changes.append(f"{stage['name']} {shift:+.3g}")
        if stage["probabilities"][index] is None and before["probabilities"][index] is not None:
            changes.append(f"removed by {stage['name']}")
    model, final = (_percent(stage["probabilities"][index]) for stage in (stages[0], stages[-1]))
    return _quoted(candidate["text"]), str(candidate["id"]), model, final, ", ".join(changes)


def _quoted(text: str) -> str:
    return f'"{_one_line(text)}"'


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def _percent(share: float | None) -> str:
    if share is None:
        return "-"
    if share < 0.00005:
        return "<0.01%"
    return ">99.99%" if 0.99995 <= share < 1 - 1e-12 else f"{share:.2%}"
