"""Many clients at once, some invalid and some cancelled: every reply must be its own, and nothing may be left behind.

python -m benchmarks.load [--clients 64] [--requests 2000]

Each valid request forces a token that is its own. The exit status is 1 if a check fails.
"""

import json
import random
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from benchmarks.common import parser_with
from benchmarks.server_process import Client, serving
from logitsmith.bench.rows import MODEL

FIRST_TOKEN = 20  # past SmolLM2's special tokens
MEMORY_GROWTH = 0.02  # allowed between the run's second quarter and its last
HELD = ["sequences_running", "sequences_waiting", "sampler_slots", "queue_usage_ratio", "kv_cache_usage_ratio"]
SETTINGS = [
    {"temperature": 0},
    {"top_p": 0.9, "min_p": 0.05, "seed": 1},
    {"top_k": 5, "presence_penalty": 0.5, "repetition_penalty": 1.1},
    {"stats": True, "n": 2},
    {"min_tokens": 1, "dry_multiplier": 0.8},
]
FAULTS = [
    {"top_p": 2},
    {"logit_bias": {"-1": 1}},
    {"allowed_token_ids": [2**30]},
    {"temperature": float("nan")},
    {"tools": [{"type": "function"}]},
    {"structured_outputs": {"regex": "("}},
    {"allowed_token_ids": [2], "bad_words_ids": [[2]]},
]


def make_request(token: int, chance: random.Random) -> tuple[str, dict[str, Any]]:
    length = chance.randint(1, 8)
    golden = {"golden_token_injector": {"expected_token_ids": [token] * 500}}
    injected = {"processors": golden, "temperature": 0}  # it does not force a token that is the likeliest already
    force = chance.choice([{"logit_bias": {token: 100}}, {"allowed_token_ids": [token]}, injected])
    body = {"max_tokens": length, "stream": chance.random() < 0.5, "return_token_ids": True}
    body |= force | chance.choice(SETTINGS)
    if chance.random() < 0.2:
        return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True}
    return "/v1/completions", body | {"prompt": "Once upon a time"[: chance.randint(1, 16)]}


def valid(client: Client, path: str, body: dict[str, Any], token: int) -> str:
    tokens: list[list[int]] = [[] for _ in range(body.get("n", 1))]
    for reply in client.replies(path, body):
        for choice in reply["choices"]:
            tokens[choice["index"]] += choice["token_ids"]
    return "right" if all(own == [token] * body["max_tokens"] for own in tokens) else "WRONG TOKENS"


def invalid(client: Client, path: str, body: dict[str, Any]) -> str:
    with client.send(path, body) as connection, connection.getresponse() as response:
        named = response.status == 400 and json.load(response)["error"]["param"]
    return "refused" if named else f"STATUS {response.status}"


def cancelled(client: Client, path: str, body: dict[str, Any], token: int, patience: float) -> str:
    if not body["stream"]:
        with client.send(path, body):
            time.sleep(patience)
        return "cancelled"
    with closing(client.replies(path, body)) as chunks:
        first = next(ids for chunk in chunks if (ids := chunk["choices"][0]["token_ids"]))  # a chat opens with none
        return "cancelled" if first == [token] else "WRONG TOKENS"


def run_one(client: Client, number: int, tokens: int) -> str:
    chance, token = random.Random(number), FIRST_TOKEN + number % tokens
    path, body = make_request(token, chance)
    try:
        if number % 10 == 3:
            return invalid(client, path, body | chance.choice(FAULTS))
        if number % 10 == 7:
            return cancelled(client, path, body | {"max_tokens": 200}, token, chance.random() / 4)
        return valid(client, path, body, token)
    except Exception as error:
        return f"FAILED: {error!r}"


def settled(client: Client) -> dict[str, float]:
    """The metrics once the last cancellation has taken effect, or after a minute if something is still held."""
    deadline = time.monotonic() + 60
    while held(metrics := client.metrics()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return metrics


def held(metrics: dict[str, float]) -> dict[str, float]:
    return {name: value for name in HELD if (value := metrics[f"logitsmith_{name}"])}


def run(client: Client, clients: int, requests: int, tokens: int) -> bool:
    outcomes, memory, began = Counter(), [], time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        for done, outcome in enumerate(pool.map(lambda number: run_one(client, number, tokens), range(requests))):
            outcomes[outcome] += 1
            if done % max(1, requests // 40) == 0:
                memory.append(client.metrics().get("process_resident_memory_bytes", 0) / 2**20)
    metrics = settled(client)
    print(f"{requests} requests from {clients} clients in {time.perf_counter() - began:.0f} s: {dict(outcomes)}")
    return report(outcomes, metrics, memory)


def report(outcomes: Counter[str], metrics: dict[str, float], memory: list[float]) -> bool:
    statuses = {name.split('"')[1]: int(count) for name, count in metrics.items() if "requests_total" in name}
    quarters = [statistics.median(memory[len(memory) * at // 4 : len(memory) * (at + 1) // 4]) for at in range(4)]
    checks = {
        "every reply is right": outcomes.keys() <= {"right", "refused", "cancelled"},
        f"no 5xx, by the server's count {statuses}": all(status < "500" for status in statuses),
        f"nothing is held {held(metrics) or ''}": not held(metrics),
    }
    if quarters[0]:  # Prometheus's client reports memory only on Linux
        flat = quarters[3] <= quarters[1] * (1 + MEMORY_GROWTH)
        checks[f"memory is flat, in MiB by quarter {list(map(round, quarters))}"] = flat
    for name, passed in checks.items():
        print("ok    " if passed else "FAILED", name)
    return all(checks.values())


def main() -> None:
    parser = parser_with(__doc__, model=MODEL, clients=64, requests=2000)
    parser.add_argument("--tokens", type=int, default=20_000, help="how many distinct token ids may be forced")
    args = parser.parse_args()
    with serving(args.model) as client:
        sys.exit(not run(client, args.clients, max(args.requests, 4), args.tokens))


if __name__ == "__main__":
    main()
