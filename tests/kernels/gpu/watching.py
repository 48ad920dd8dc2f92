"""Sees what a step asks of the device: its launches, and every torch call between them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from triton.runtime import KernelInterface

READS = {"item", "tolist", "numpy", "cpu", "nonzero", "__array__", "__bool__", "__int__", "__index__", "__float__"}


class Launched(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    options: dict[str, Any]

    def run(self) -> None:
        self.kernel.run(*self.args, grid=self.grid, warmup=False, **self.options)


class Watch(TorchFunctionMode):
    """With `execute` off, launches are only recorded, as they are while a graph is captured."""

    def __init__(self, *, execute: bool = True) -> None:
        super().__init__()
        self.launches, self.calls, self.largest = [], [], 0
        self._execute, self._launching = execute, False

    @property
    def names(self):
        return [launch.kernel.__name__ for launch in self.launches]

    @property
    def reads(self):
        return [name for name in self.calls if name in READS]

    def __enter__(self):
        self._original = KernelInterface.__getitem__
        KernelInterface.__getitem__ = lambda kernel, grid: (
            lambda *args, **options: self.launch(Launched(kernel, grid, args, options))
        )
        return super().__enter__()

    def __exit__(self, *error):
        KernelInterface.__getitem__ = self._original
        return super().__exit__(*error)

    def launch(self, launched):
        self.launches.append(launched)
        if self._execute:
            self._launching = True
            launched.run()
            self._launching = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not self._launching and function.__name__ not in ("__get__", "__len__"):
            self.calls.append(function.__name__)
            self.largest = max(self.largest, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


class Graph:
    """A CUDA graph of some work, or in the interpreter its launches, to be run again with the same arguments."""

    def __init__(self, work: Callable[[], object], device: str) -> None:
        self._work = work  # keeps alive the memory that the launches point to
        self._graph = torch.cuda.CUDAGraph() if device == "cuda" else None
        with torch.cuda.graph(self._graph) if self._graph else Watch(execute=False) as self._watch:
            work()
        assert self._graph or not self._watch.calls, "a graph must hold nothing but launches"

    def replay(self):
        for run in [self._graph.replay] if self._graph else [launch.run for launch in self._watch.launches]:
            run()
