"""The order in which a grammar's rules depend on each other."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter


def without_recursion(uses: Mapping[str, Iterable[str]]) -> Iterator[str]:
    """The rules that lead to no cycle, each after those that it uses."""
    sorter = TopologicalSorter(uses)
    with suppress(CycleError):  # it still gives the other rules
        sorter.prepare()
    while ready := sorter.get_ready():
        yield from ready
        sorter.done(*ready)
