"""One sampling step in every cell, beside vLLM, transformers and llama.cpp: the tables and chart of the manual.

    LLAMA_CPP_LIB=path/to/libllama.so .venv-hosts/bin/python -m benchmarks.step --chart docs/images/step.svg

A peer that is not installed is left out. `make test-hosts` builds the environment that has vLLM.
"""

from collections.abc import Iterable
from pathlib import Path

from benchmarks.chart import bar_chart
from benchmarks.common import parser_with, print_table
from benchmarks.peers import llama_cpp, vllm_sampler
from logitsmith.bench import transformers_peer
from logitsmith.bench.cells import OURS, Cell, machine, measure
from logitsmith.bench.timing import FLOOR, one_thread

Results = dict[str, dict[str, float]]
MAIN = Cell("real", 64, 128_256)
CELLS = [
    *(MAIN._replace(batch=batch) for batch in (1, 8, 64, 256)),
    *(MAIN._replace(vocab_size=size) for size in (49_152, 262_144)),
    *(MAIN._replace(rows=rows) for rows in ("bfloat16", "flat")),
]


def figure(value: float | None) -> str:
    return "" if value is None else f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def main_table(together: Results, alone: Results, peers: Iterable[str]) -> None:
    def row(name: str) -> list[str]:
        columns = [*(together[name].get(key) for key in (OURS, *peers)), *map(alone[name].get, (OURS, "llama.cpp"))]
        ratio = together[name][OURS] / together[name][FLOOR]
        return [name, figure(ratio), *(figure(seconds and seconds * 1e3) for seconds in columns)]

    headings = ["Workload", "x floor", OURS, *peers, f"{OURS}, one thread", "llama.cpp, one thread"]
    print_table(f"{MAIN}, in ms", headings, map(row, together))


def cell_tables(cells: dict[Cell, Results], peers: Iterable[str]) -> None:
    def ratios(results: Results) -> list[str]:
        return [figure(results["greedy"][FLOOR] * 1e3), *(figure(s[OURS] / s[FLOOR]) for s in results.values())]

    def gains(results: Results) -> list[str]:
        return [figure(min((s[peer] / s[OURS] for peer in peers if peer in s), default=None)) for s in results.values()]

    names = list(cells[MAIN])
    print_table("x floor", ["Cell", "Floor, ms", *names], ([str(c), *ratios(r)] for c, r in cells.items()))
    print_table("The faster peer's time over ours", ["Cell", *names], ([str(c), *gains(r)] for c, r in cells.items()))


def main() -> None:
    parser = parser_with(__doc__)
    parser.add_argument("--chart", type=Path, help="write the main cell's chart here, as SVG")
    options = parser.parse_args()
    peers = {f"vLLM {vllm_sampler.version()}": vllm_sampler} if vllm_sampler.available() else {}
    peers["transformers"] = transformers_peer
    print(machine())
    with one_thread():
        alone = measure(MAIN, {"llama.cpp": llama_cpp} if llama_cpp.available() else {})
    cells = {cell: measure(cell, peers) for cell in CELLS}
    main_table(cells[MAIN], alone, peers)
    cell_tables(cells, peers)
    if options.chart:
        groups = {name: {key: s[key] * 1e3 for key in (OURS, *peers) if key in s} for name, s in cells[MAIN].items()}
        options.chart.write_text(bar_chart(f"One step, {MAIN}: ms", groups, cells[MAIN]["greedy"][FLOOR] * 1e3))


if __name__ == "__main__":
    main()
