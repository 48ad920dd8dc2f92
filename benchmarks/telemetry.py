"""What statistics add to a sampler step, and what logging every request to Valkey takes from the engine's throughput.

python -m benchmarks.telemetry [--rounds 15] [--only step]

It starts its own server, from PATH or from `make valkey`, so the server competes for the same cores.
"""

import argparse
import statistics
import sys
import tempfile
import time

import torch
import transformers

from benchmarks.common import TOP_P, ms, parser_with, print_table
from logitsmith import LLM, SamplingParams
from logitsmith.bench.rows import MODEL, real_rows
from logitsmith.bench.timing import FLOOR, side_by_side
from logitsmith.bench.workloads import stepper
from logitsmith.telemetry import Telemetry, ValkeySink, read_valkey
from tests.valkey_server import ValkeyServer

BATCH, VOCAB = 64, 128_256
PLAIN = SamplingParams(**TOP_P)


def logged(params: SamplingParams, count: int) -> list[SamplingParams]:
    flags = {"normalization_constants": True, "entropy": True}
    return [params.replace(extra_args={"req_id": f"request-{at}", **flags}) for at in range(count)]


def time_steps(url: str) -> None:
    with Telemetry(ValkeySink(url)) as telemetry:
        contenders = {
            "top-p": stepper([PLAIN] * BATCH, VOCAB),
            "top-p, a sink but no request logged": stepper([PLAIN] * BATCH, VOCAB, telemetry=telemetry),
            "top-p, stats": stepper([PLAIN.replace(stats=True)] * BATCH, VOCAB),
            "top-p, every request logged": stepper(logged(PLAIN, BATCH), VOCAB, telemetry=telemetry),
        }
        seconds = side_by_side(contenders, real_rows(BATCH, VOCAB), rounds=101)
    floor = seconds.pop(FLOOR)
    rows = ([name, f"{t / floor:.2f}", f"{(t - seconds['top-p']) / floor:+.2f}"] for name, t in seconds.items())
    title = f"One step at {BATCH} x {VOCAB:,}; the floor is {ms(floor)} ms. Target: stats add at most 1.5."
    print_table(title, ["Step", "Times the floor", "Added to top-p"], rows)


def time_engine(url: str, args: argparse.Namespace) -> None:
    prompts = [f"Story number {at} begins" for at in range(args.requests)]
    plain = PLAIN.replace(max_tokens=args.tokens, ignore_eos=True, seed=0)
    runs = {"nothing logged": [plain] * len(prompts), "every request logged": logged(plain, len(prompts))}
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    with Telemetry(ValkeySink(url)) as telemetry:
        llm = LLM(args.model, max_batch_size=len(prompts), telemetry=telemetry)
        llm.generate(prompts, logged(plain.replace(max_tokens=2), len(prompts)))
        for turn in range(args.rounds):
            for name in sorted(runs, reverse=bool(turn % 2)):
                start = time.perf_counter()
                llm.generate(prompts, runs[name])
                seconds[name].append(time.perf_counter() - start)
    if telemetry.lost or any(len(read_valkey(url, f"request-{at}")) != args.tokens for at in range(len(prompts))):
        sys.exit("records were lost, so the timing says nothing")
    report_engine(seconds, args)


def report_engine(seconds: dict[str, list[float]], args: argparse.Namespace) -> None:
    speeds = {name: [args.requests * args.tokens / each for each in taken] for name, taken in seconds.items()}
    rows = ([name, f"{statistics.median(each):.0f}", f"{max(each):.0f}"] for name, each in speeds.items())
    title = f"{args.model}: {args.requests} requests of {args.tokens} tokens, {args.rounds} rounds."
    print_table(title, ["Run", "Tokens/s, median", "Best"], rows)
    costs = [1 - without / with_log for without, with_log in zip(*seconds.values(), strict=True)]
    spread = f"from {min(costs):+.1%} to {max(costs):+.1%}"
    print(f"\nLogging costs {statistics.median(costs):+.1%}, the median of the rounds ({spread}). Target: under 3%.")


def main() -> None:
    parser = parser_with(__doc__, model=MODEL, requests=32, tokens=32, rounds=15)
    parser.add_argument("--only", choices=["step", "engine"], help="default: both")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as folder, ValkeyServer(folder) as server:
        if args.only != "engine":
            time_steps(server.url)
        if args.only != "step":
            time_engine(server.url, args)


if __name__ == "__main__":
    main()
