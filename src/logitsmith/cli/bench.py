"""`logitsmith bench`: the time of one sampling step on this machine."""

from enum import StrEnum
from itertools import product
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

from logitsmith.cli import _options
from logitsmith.cli._terminal import write_json

_MOST_LOGITS = 2**30


class Rows(StrEnum):
    REAL = "real"
    BFLOAT16 = "bfloat16"
    FLAT = "flat"


def command(
    batch: Annotated[list[int] | None, typer.Option(min=1, help="Rows in a step: 64. May be repeated.")] = None,
    vocab_size: Annotated[list[int] | None, typer.Option(min=2, help="128,256 by default. May be repeated.")] = None,
    rows: Annotated[
        list[Rows] | None, typer.Option(help="A small model's logits (the default), the same in bfloat16, or noise.")
    ] = None,
    threads: Annotated[int | None, typer.Option(min=1, max=1024, help="By default, torch's number.")] = None,
    peers: Annotated[bool, typer.Option(help="Time transformers' sampling too; its top-p is a torch sort.")] = True,
    device: _options.Device = "cpu",
    backend: _options.Backend = None,
    json: Annotated[bool, typer.Option("--json", help="Print a line of JSON, in seconds, for each table.")] = False,
) -> None:
    """Time `Sampler.step` on the standard workloads, as a multiple of the floor: one read of the logits."""
    import torch

    from logitsmith.bench import cells, transformers_peer
    from logitsmith.kernels.devices import make_backend, usable_device

    shapes = list(product(vocab_size or [128_256], batch or [64]))
    if (most := max(size * count for size, count in shapes)) > _MOST_LOGITS:
        raise ValueError(f"--batch times --vocab-size must be at most {_MOST_LOGITS:,}, got {most:,}")
    make_backend(backend, usable_device(device))  # refuses a bad device or back end before any slow work
    torch.set_num_threads(threads or torch.get_num_threads())
    console, machine = Console(markup=False, highlight=False), cells.machine(device)
    if not json:
        console.print(machine, soft_wrap=True)
    for kind, (size, count) in product(rows or [Rows.REAL], shapes):
        cell = cells.Cell(kind.value, count, size)
        results = cells.measure(cell, {"transformers": transformers_peer} if peers else {}, device, backend=backend)
        if json:
            write_json({"machine": machine, **cell._asdict(), "seconds": results})
        else:
            console.print(_table(str(cell), results, peers))


def _table(title: str, results: dict[str, dict[str, float]], peers: bool) -> Table:
    headings = ["ms", "x floor", *(["transformers, ms", "x ours"] if peers else [])]
    floor = next(iter(results.values()))["floor"]
    columns = (Column(heading, justify="right") for heading in headings)
    table = Table("workload", *columns, title=f"\n{title}; floor {floor * 1e3:.3f} ms", box=box.SIMPLE_HEAD)
    for name, seconds in results.items():
        ours, peer = seconds["logitsmith"], seconds.get("transformers")
        peer_cells = [f"{peer * 1e3:,.2f}", f"{peer / ours:,.1f}"] if peer else []
        table.add_row(name, f"{ours * 1e3:.3f}", f"{ours / floor:.2f}", *peer_cells)
    return table
