"""Tokens a second through a whole vLLM engine: its own sampler beside logitsmith's `Worker`.

python -m benchmarks.vllm_end_to_end [--rounds 3] [--threads 1] [--cpu-time]

Run it where vLLM is installed, such as the environment of `make test-hosts`. One engine serves both samplers, which
take turns, so that a change in the machine's load falls on both. `Worker` swaps the class of vLLM's sampler object and
does nothing else to the engine, so swapping that back gives the stock engine.
"""

import argparse
import contextlib
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.common import parser_with, print_table, varied_prompts
from benchmarks.end_to_end import FULL
from logitsmith.bench.rows import MODEL

WORKLOADS = {
    "greedy": {"temperature": 0},
    "full": {name: value for name, value in FULL.items() if name != "stats"},
}
STOCK, OURS = "vLLM", "Worker"


def start(args: argparse.Namespace) -> Any:
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_LOGGING_LEVEL="ERROR")
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    import torch
    import vllm

    torch.set_num_threads(args.threads)
    options = {"max_model_len": 128 + args.tokens, "kv_cache_memory_bytes": 2**30, "enable_prefix_caching": False}
    return vllm.LLM(
        args.model, dtype=args.dtype, enforce_eager=True, worker_cls="logitsmith.hosts.vllm.Worker", **options
    )


@contextlib.contextmanager
def sampling_with(llm: Any, name: str) -> Iterator[None]:
    (sampler,) = llm.collective_rpc(lambda worker: worker.model_runner.sampler)
    ours = type(sampler)
    if not hasattr(ours, "attach"):
        raise SystemExit("Worker has left vLLM's sampler in place: on a GPU, set LOGITSMITH_BACKEND")
    sampler.__class__ = ours if name == OURS else ours.__bases__[-1]
    yield
    sampler.__class__ = ours


def generated(llm: Any, prompts: list[str], fields: dict, tokens: int) -> int:
    import vllm

    params = vllm.SamplingParams(max_tokens=tokens, ignore_eos=True, **fields)
    return sum(len(result.outputs[0].token_ids) for result in llm.generate(prompts, params, use_tqdm=False))


def speed(llm: Any, prompts: list[str], fields: dict, tokens: int, clock: Callable[[], float]) -> float:
    begun = clock()
    return generated(llm, prompts, fields, tokens) / (clock() - begun)


def median_speeds(llm: Any, args: argparse.Namespace) -> dict[tuple[str, str], float]:
    prompts = varied_prompts(args.requests)
    speeds: dict[tuple[str, str], list[float]] = {(load, name): [] for load in WORKLOADS for name in (STOCK, OURS)}
    for tokens in [2, *[args.tokens] * args.rounds]:  # the first round warms up
        for (load, name), taken in speeds.items():
            with sampling_with(llm, name):
                taken.append(speed(llm, prompts, WORKLOADS[load], tokens, args.clock))
    return {key: statistics.median(taken[1:]) for key, taken in speeds.items()}


def main() -> None:
    parser = parser_with(__doc__, model=MODEL, dtype="bfloat16", threads=1, requests=32, tokens=48, rounds=3)
    clocks = {"dest": "clock", "const": time.process_time, "default": time.perf_counter}
    parser.add_argument("--cpu-time", action="store_const", **clocks, help="for one thread on a busy machine")
    args = parser.parse_args()
    speeds = median_speeds(start(args), args)
    import vllm

    print(f"{args.model}, {args.dtype}, vLLM {vllm.__version__}, eager, threads: {args.threads}")
    rows = []
    for load in WORKLOADS:
        stock, ours = speeds[load, STOCK], speeds[load, OURS]
        rows.append(
            [load, f"{stock:.0f}", f"{ours:.0f}", f"{ours / stock:.2f}", f"{ours / speeds['greedy', STOCK]:.2f}"]
        )
    headings = ["Workload", "vLLM, tokens/s", "Worker, tokens/s", "Times vLLM", "Times vLLM's greedy"]
    title = f"{args.requests} requests of {args.tokens} tokens, median of {args.rounds} rounds by {args.clock.__name__}"
    print_table(title, headings, rows)


if __name__ == "__main__":
    main()
