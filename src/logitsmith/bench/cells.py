"""One cell of the step benchmark: every workload on one kind and shape of logits, beside the floor and any peers."""

import importlib.metadata
import platform
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from logitsmith.bench.rows import flat_rows, real_rows
from logitsmith.bench.timing import FLOOR, Contender, side_by_side
from logitsmith.bench.workloads import stepper, workloads
from logitsmith.params import SamplingParams

OURS = "logitsmith"


class Peer(Protocol):
    def supports(self, params: SamplingParams) -> bool: ...

    def stepper(self, params: SamplingParams, logits: torch.Tensor) -> Contender: ...


class Cell(NamedTuple):
    rows: str  # real, bfloat16 (the real ones, rounded) or flat
    batch: int
    vocab_size: int

    def __str__(self) -> str:
        return f"{self.rows} rows, {self.batch:,} x {self.vocab_size:,}"

    def logits(self) -> torch.Tensor:
        logits = (flat_rows if self.rows == "flat" else real_rows)(self.batch, self.vocab_size)
        return logits.bfloat16() if self.rows == "bfloat16" else logits


def measure(cell: Cell, peers: Mapping[str, Peer], device: str = "cpu", **options: Any) -> dict[str, dict[str, float]]:
    """For each workload, the median seconds of the floor, of `Sampler.step` with `options`, and of each peer."""
    logits = cell.logits().to(device)
    requests, contenders = workloads(cell.vocab_size), {}
    for name, params in requests.items():
        contenders[f"{name}/{OURS}"] = stepper([params] * cell.batch, cell.vocab_size, device=device, **options)
        for key, peer in peers.items():
            if peer.supports(params):
                contenders[f"{name}/{key}"] = peer.stepper(params, logits)
    times = side_by_side(contenders, logits, rounds=max(31, 256 // cell.batch), seconds_each=0.3)
    results = {name: {FLOOR: times[FLOOR]} for name in requests}
    for label in contenders:
        name, _, key = label.partition("/")
        results[name][key] = times[label]
    return results


def machine(device: str = "cpu") -> str:
    """The hardware and the versions that figures depend on."""
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "numba", "transformers"))
    if torch.device(device).type == "cuda":
        return f"{torch.cuda.get_device_name(device)}; {versions}"
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{_cpu_name()} ({vectors}), threads: {torch.get_num_threads()}; {versions}"


def _cpu_name() -> str:
    path = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", path.read_text()) if path.exists() else None
    return found[1] if found else platform.processor() or platform.machine()
