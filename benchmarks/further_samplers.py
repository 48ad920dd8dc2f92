"""Time each of the further samplers against the floor and llama.cpp, and the repeat rules as the history grows.

    python -m benchmarks.further_samplers

Set LLAMA_CPP_LIB to the path of libllama to fill its column.
"""

import time

import numpy as np
import torch

from benchmarks.common import ms, parser_with, print_table
from benchmarks.peers import llama_cpp
from logitsmith import Sampler, SamplingParams
from logitsmith.bench.rows import flat_rows, real_rows
from logitsmith.bench.timing import FLOOR, Contender, one_thread, side_by_side
from logitsmith.bench.workloads import history, stepper

WARM = SamplingParams(temperature=0.8)
PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.2}
SAMPLERS = {
    "top-n-sigma": WARM.replace(top_n_sigma=1),
    "typical": WARM.replace(typical_p=0.9),
    "epsilon": WARM.replace(epsilon_cutoff=3e-4),
    "eta": WARM.replace(eta_cutoff=3e-4),
    "XTC": WARM.replace(xtc_probability=0.5),
    "dynamic temperature": WARM.replace(dynatemp_range=0.5),
    "temperature last": WARM.replace(temperature=1.5, top_p=0.95, temperature_last=True),
    "mirostat 2": WARM.replace(mirostat=2),
    "adaptive-p, with min-p": WARM.replace(adaptive_target=0.5, min_p=0.05),
    "DRY": WARM.replace(dry_multiplier=0.8),
    "no-repeat n-gram": WARM.replace(no_repeat_ngram_size=3),
    "penalty window": WARM.replace(**PENALTIES, penalty_last_n=64),
    "penalty exempt ids": WARM.replace(**PENALTIES, penalty_exempt_ids=range(100)),
}
REPEAT_RULES = {
    "neither": WARM,
    "DRY": SAMPLERS["DRY"],
    "DRY, window 2,048": SAMPLERS["DRY"].replace(dry_penalty_last_n=2048),
    "no-repeat n-gram": SAMPLERS["no-repeat n-gram"],
}
SHORT, LONG = 3_000, 30_000
ROUNDS = 31


def on_one_thread(params: SamplingParams, logits: torch.Tensor) -> dict[str, float]:
    contenders = {"logitsmith": stepper([params] * len(logits), logits.shape[1])}
    if llama_cpp.available() and llama_cpp.supports(params) and not params.penalty_exempt_ids:
        contenders["llama.cpp"] = llama_cpp.stepper(params, logits)
    with one_thread():
        return side_by_side(contenders, logits, rounds=11, seconds_each=0.5)


def sampler_table(logits: torch.Tensor) -> None:
    lines = []
    for name, params in SAMPLERS.items():
        times = side_by_side({name: stepper([params] * len(logits), logits.shape[1])}, logits, rounds=ROUNDS)
        alone = on_one_thread(params, logits)
        ours, theirs = alone["logitsmith"], alone.get("llama.cpp")
        peer = (ms(theirs), f"{theirs / ours:.1f}") if theirs else ("-", "-")
        lines.append([name, ms(times[name]), f"{times[name] / times[FLOOR]:.2f}", ms(ours), *peer])
    print_table("Samplers", ["Sampler", "ms", "x floor", "One thread, ms", "llama.cpp, ms", "Speed-up"], lines)


def scripted_stepper(params: SamplingParams, scripts: np.ndarray, length: int, size: int) -> tuple[Contender, float]:
    """A step that then commits each script's next token, not the drawn one, so that a loop goes on being a loop.

    Also returns the median seconds that admitting a request took.
    """
    sampler, ids, admissions = Sampler(size, seed=0), list(range(len(scripts))), []
    for row, script in enumerate(scripts):
        began = time.perf_counter()
        sampler.add(row, params, prompt_ids=script[:length])
        admissions.append(time.perf_counter() - began)
    columns = iter(scripts[:, length:].T)

    def step(logits: torch.Tensor) -> None:
        sampler.step(logits, ids, commit=False)
        sampler.commit(ids, next(columns))

    return step, float(np.median(admissions))


def history_table(logits: torch.Tensor) -> None:
    rows, size = logits.shape
    text = np.array([history(row, size, LONG + ROUNDS + 1, 0)[0] for row in range(rows)])
    lines = []
    for name, params in REPEAT_RULES.items():
        for kind, scripts in {"Zipf's law": text, "one token": np.full_like(text, 7)}.items():
            short, _ = scripted_stepper(params, scripts, SHORT, size)
            long, admission = scripted_stepper(params, scripts, LONG, size)
            times = side_by_side({"short": short, "long": long}, logits, rounds=ROUNDS)
            ratio = times["long"] / times["short"]
            lines.append([name, kind, ms(times["short"]), ms(times["long"]), f"{ratio:.2f}", ms(admission)])
    headings = ["Rule", "History", f"{SHORT:,}, ms", f"{LONG:,}, ms", "Ratio", f"Admitting {LONG:,}, ms"]
    print_table("Repeat rules, by the length of the history", headings, lines)


def main() -> None:
    parser = parser_with(__doc__, batch=64, vocab=128_256)
    parser.add_argument("--flat", action="store_true", help="standard normal logits, the worst case, for a model's")
    parser.add_argument("--only", choices=["samplers", "history"], help="print one of the two tables")
    options = parser.parse_args()
    logits = (flat_rows if options.flat else real_rows)(options.batch, options.vocab)
    print(f"One step of {options.batch} x {options.vocab:,} float32 logits; threads: {torch.get_num_threads()}")
    for name, table in {"samplers": sampler_table, "history": history_table}.items():
        if options.only in (None, name):
            table(logits)


if __name__ == "__main__":
    main()
