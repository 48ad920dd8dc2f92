"""What serving costs: throughput beside `LLM.generate`, and the gap between tokens while a slow schema compiles.

python -m benchmarks.server [--rounds 3] [--dtype float32]
"""

import argparse
import itertools
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import torch
import transformers

from benchmarks.common import TOP_P, parser_with, print_table, varied_prompts
from benchmarks.end_to_end import median_speeds, print_speeds
from benchmarks.server_process import Client, serving
from logitsmith import LLM, SamplingParams
from logitsmith.bench.rows import MODEL

LIBRARY = "LLM.generate"
PATH = "/v1/completions"
QUIET_SECONDS = 1.5


def throughput_runs(llm: LLM, client: Client, prompts: list[str]) -> dict[str, Callable[[int], int]]:
    def library(tokens: int) -> int:
        results = llm.generate(prompts, SamplingParams(max_tokens=tokens, ignore_eos=True, **TOP_P))
        return sum(len(result.choices[0].token_ids) for result in results)

    def served(tokens: int, stream: bool) -> int:
        body = {"max_tokens": tokens, "ignore_eos": True, "stream": stream, "stream_options": {"include_usage": True}}
        with ThreadPoolExecutor(len(prompts)) as pool:
            replies = pool.map(lambda prompt: list(client.replies(PATH, body | TOP_P | {"prompt": prompt})), prompts)
            return sum(reply[-1]["usage"]["completion_tokens"] for reply in replies)

    return {
        LIBRARY: library,
        "server": lambda tokens: served(tokens, False),
        "server, streamed": lambda tokens: served(tokens, True),
    }


def slow_schema(properties: int, salt: str) -> dict:
    """The salt keeps it out of the cache. The properties are required, since so many optional ones are refused."""
    required = {f"{salt}{number}": {"type": "string", "maxLength": 1 + number % 50} for number in range(properties)}
    return {"type": "object", "properties": required, "required": list(required), "additionalProperties": False}


def gaps_around_a_compile(client: Client, streams: int, schema: dict) -> tuple[list[float], list[float], float]:
    """The gaps between a stream's tokens before the schema is sent and while it compiles, and how long that took."""
    arrivals, begun, done = [], threading.Event(), threading.Event()

    def read() -> None:
        body = {"prompt": "Once upon a time", "n": streams, "max_tokens": 2000, "ignore_eos": True, "stream": True}
        with closing(client.replies(PATH, body)) as chunks:
            for chunk in itertools.takewhile(lambda _: not done.is_set(), chunks):
                if chunk["choices"][0]["index"] == 0:
                    arrivals.append(time.perf_counter())
                    begun.set()

    (reader := threading.Thread(target=read)).start()
    begun.wait()
    time.sleep(QUIET_SECONDS)
    sent = time.perf_counter()
    list(client.replies(PATH, {"prompt": "{", "max_tokens": 1, "structured_outputs": {"json": schema}}))
    answered = time.perf_counter()
    done.set()
    reader.join()
    gaps = [(end, end - start) for start, end in itertools.pairwise(arrivals)]
    return [gap for end, gap in gaps if end < sent], [gap for end, gap in gaps if end >= sent], answered - sent


def print_throughput(args: argparse.Namespace, client: Client) -> None:
    llm = LLM(args.model, dtype=args.dtype)
    speeds = median_speeds(throughput_runs(llm, client, varied_prompts(args.requests)), args.tokens, args.rounds)
    title = f"{args.requests} clients, {args.tokens} tokens each, top-p, median of {args.rounds} rounds"
    print_speeds(title, speeds, LIBRARY)


def print_gaps(args: argparse.Namespace, client: Client) -> None:
    lines = []
    for streams, letter in ((1, "a"), (8, "b")):
        rows = []
        for round_ in range(args.rounds):
            schema = slow_schema(args.properties, f"{letter}{round_}_")
            before, during, seconds = gaps_around_a_compile(client, streams, schema)
            usual = statistics.median(before)
            rows.append((seconds, usual * 1000, statistics.median(during) / usual, max(during) / usual))
        lines.append([str(streams), *(f"{statistics.median(column):.2f}" for column in zip(*rows, strict=True))])
    title = f"Gap between tokens while a schema of {args.properties} properties compiles, median of rounds"
    headings = ["Streams", "Schema's reply, s", "Usual gap, ms", "Median, times usual", "Longest, times usual"]
    print_table(title, headings, lines)


def main() -> None:
    parser = parser_with(__doc__, model=MODEL, dtype="float32", requests=32, tokens=48, properties=3500, rounds=3)
    parser.add_argument("--only", choices=["throughput", "gaps"])
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print(f"{args.model}, {args.dtype}, {torch.get_num_threads()} threads; the clients share the server's cores")
    with serving(args.model, "--dtype", args.dtype) as client:
        if args.only != "gaps":
            print_throughput(args, client)
        if args.only != "throughput":
            print_gaps(args, client)


if __name__ == "__main__":
    main()
