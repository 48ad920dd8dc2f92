"""A steady stream beside each heavy client, and beside all at once: no request may stall or starve another.

python -m benchmarks.isolation [--clients stop_ids,unread,stop_ids+unread,all] [--seconds 10]

The model is tiny, with SmolLM2's vocabulary, so that the times are the server's and not the model's. The steady client
sends one short streamed request after another: plain, with `no_repeat_ngram_size`, and with DRY. A gap is the time
between two of a request's tokens. The wait for a first token, which spans several steps, is shown beside it. The server
runs under a cap of 4 GB. Linux only; the exit status is 1 if a target is missed.
"""

import itertools
import json
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pydantic

from benchmarks.common import parser_with, print_table
from benchmarks.heavy_clients import CLIENTS, VOCAB
from benchmarks.server_process import Client, serving
from logitsmith import Processor, defaults
from logitsmith.bench.rows import MODEL

MIB = 2**20
CAP = 4 * 10**9
LONGEST_GAP = 0.25
# The terms of the bound in docs/server.md, in MiB, beside the idle server's own size.
BOUND = {"requests": defaults.REQUEST_MEMORY_MIB, "KV cache": 32, "preparations": 256, "working": 512}
# Times `--seconds`, for the clients that take longer to reach their peak.
LONGER = {"unread": 2, "logprobs": 3, "bad_words": 3, "bodies": 4, "all": 4}
STEADY = [{}, {"no_repeat_ngram_size": 3}, {"dry_multiplier": 0.8}]


class Hang(Processor):
    """Its preparation never ends."""

    name = "hang"

    class Config(pydantic.BaseModel):
        number: int

    @classmethod
    def prepare(cls, config: Config, vocabulary: Any) -> None:
        threading.Event().wait()

    def edit(self, history: Any, edits: Any) -> None:
        pass


@dataclass
class Measured:
    gap: float = 0.0
    first_token: float = 0.0
    tokens: int = 0
    refusals: int = 0
    peak: int = 0


def save_tiny_model(folder: str) -> None:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=VOCAB, max_position_embeddings=2048, initializer_range=0.5, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)


def resident_bytes(pid: int) -> int:
    """The server's RSS, and the PSS of its descendants: those are forks of one another, and share most pages."""
    own = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize()
    return own + sum(map(proportional_bytes, descendants(pid)))


def descendants(pid: int) -> list[int]:
    children: list[int] = []
    with suppress(OSError):  # the process has just ended
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                children += map(int, (thread / "children").read_text().split())
    return children + [each for child in children for each in descendants(child)]


def proportional_bytes(pid: int) -> int:
    with suppress(OSError):
        if found := re.search(r"^Pss: +(\d+) kB", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.MULTILINE):
            return int(found[1]) * 1024
    return 0


def watch_memory(pid: int, measured: Measured, done: threading.Event) -> None:
    """The kernel caps each process alone, so this ends the server if their sum passes the cap."""
    while not done.wait(0.25):
        measured.peak = max(measured.peak, resident_bytes(pid))
        if measured.peak > CAP:
            os.kill(pid, signal.SIGKILL)
            return


def steady_request(client: Client, fields: dict[str, Any], measured: Measured) -> None:
    body = {"prompt": "The sea", "max_tokens": 64, "ignore_eos": True, "stream": True, **fields}
    times = [time.perf_counter()]
    try:
        for chunk in client.replies("/v1/completions", body):
            if "error" in chunk:
                raise RuntimeError(chunk["error"])
            times.append(time.perf_counter())
    except RuntimeError as error:
        measured.refusals += 1
        print(f"the steady client was refused: {error}", file=sys.stderr)
        time.sleep(0.1)
    waits = [later - earlier for earlier, later in itertools.pairwise(times)]
    measured.first_token, measured.gap = max([measured.first_token, *waits[:1]]), max([measured.gap, *waits[1:]])
    measured.tokens += len(waits)


def is_idle(client: Client) -> bool:
    metrics = client.metrics()
    return not any(metrics[f"logitsmith_{name}"] for name in ("queue_usage_ratio", "request_memory_bytes"))


def measure(client: Client, names: list[str], seconds: float) -> tuple[Measured, dict[str, int]]:
    """The heavy clients have a process of their own. The stream goes on until the server has cleared up after them."""
    measured, done = Measured(), threading.Event()
    threading.Thread(target=watch_memory, args=[client.pid, measured, done], daemon=True).start()
    command = [sys.executable, "-m", "benchmarks.heavy_clients", client.address, str(seconds), *names]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as heavy:
        os.setpriority(os.PRIO_PROCESS, heavy.pid, 10)  # real clients would not take the server's cores
        for fields in itertools.cycle(STEADY):
            steady_request(client, fields, measured)
            if heavy.poll() is not None and is_idle(client):
                break
        outcomes = json.load(heavy.stdout)
    done.set()
    return measured, outcomes


def run(client: Client, chosen: list[str], seconds: float) -> bool:
    resource.prlimit(client.pid, resource.RLIMIT_DATA, (CAP, CAP))
    for fields in STEADY:
        steady_request(client, fields, Measured())
    idle = resident_bytes(client.pid) / MIB
    bound, rows, passed = idle + sum(BOUND.values()), [], True
    for name in chosen:
        names = {"none": [], "all": list(CLIENTS)}.get(name, name.split("+"))
        measured, outcomes = measure(client, names, seconds * max(LONGER.get(each, 1) for each in name.split("+")))
        met = measured.gap < LONGEST_GAP and not measured.refusals and measured.peak / MIB <= bound
        passed &= met
        figures = [f"{measured.gap:.3f}", f"{measured.first_token:.3f}", f"{measured.tokens:,}"]
        figures += [str(measured.refusals), f"{measured.peak / MIB:,.0f}"]
        ends = ", ".join(f"{count} x {outcome}" for outcome, count in outcomes.items())
        rows.append([name, *figures, ends, "yes" if met else "NO"])
        print(*rows[-1], sep="  ", file=sys.stderr)
    headings = ["Beside", "Longest gap, s", "Latest first token, s", "Tokens", "Refusals", "Peak, MiB"]
    headings += ["The heavy requests", "Targets met"]
    print_table(f"Idle {idle:,.0f} MiB, bound {bound:,.0f} MiB, longest gap allowed {LONGEST_GAP} s", headings, rows)
    return passed


def main() -> None:
    listed = "".join(f"\n  {name:10} {client.__doc__}" for name, client in CLIENTS.items())
    parser = parser_with(__doc__ + listed, seconds=10)
    parser.add_argument("--clients", default=",".join(["none", *CLIENTS, "all"]), help="default: each, and then all")
    args = parser.parse_args()
    chosen = args.clients.split(",")
    if unknown := {each for name in set(chosen) - {"none", "all"} for each in name.split("+")} - set(CLIENTS):
        parser.error(f"--clients: there is no client named {min(unknown)!r}")
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(folder)
        with serving(folder, "--processor", "benchmarks.isolation:Hang") as client:
            passed = run(client, chosen, args.seconds)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
