"""Time what custom processors add to a step: in use, loaded but idle, and while requests come and go.

python -m benchmarks.processors
"""

import itertools

import pydantic
import torch

from benchmarks.common import TOP_P, ms, parser_with, print_table
from logitsmith import DenseProcessor, Processor, Sampler, SamplingParams
from logitsmith.batch import AdapterLogitsProcessor
from logitsmith.bench.rows import real_rows
from logitsmith.bench.timing import FLOOR, Contender, side_by_side
from logitsmith.bench.workloads import history, stepper, workloads

PLAIN = SamplingParams(**TOP_P)
SPARSE = PLAIN.replace(processors={"nudge": {"favoured": 11}})
DENSE = PLAIN.replace(processors={"lift": {}})


class Nudge(Processor):
    """Edits its row at every step: one ban and one bias."""

    name = "nudge"

    class Config(pydantic.BaseModel):
        favoured: int

    def edit(self, history, edits):
        edits.ban([history.output_ids[-1]])
        edits.bias({self.config.favoured: 0.5})


class Lift(DenseProcessor):
    """Changes one logit, so that what is timed is the way out of the kernel and back."""

    name = "lift"

    @classmethod
    def apply(cls, logits, rows):
        logits[:, 11] += 0.5


class Surprise(Processor):
    """Keeps a number for every token."""

    name = "surprise"
    observes_raw = False

    def observe_token(self, history, token):
        token.keep(token.sampled_logprob)


class Doubt(Processor):
    """Keeps a number that takes sums over the raw logits."""

    name = "doubt"

    def observe_token(self, history, token):
        token.keep(token.entropy)


class Idle(AdapterLogitsProcessor):
    """A class for vLLM's V1 interface that no request asks for."""

    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, params):
        return None


def churning(params: SamplingParams, batch: int, vocab_size: int) -> Contender:
    """The oldest request leaves and a new one joins, with parameters not seen before. All that is timed."""
    sampler, ids, numbers = Sampler(vocab_size, seed=0, processors=[Nudge]), list(range(batch)), itertools.count(batch)
    histories = [history(row, vocab_size) for row in ids]
    for row, (prompt, output) in enumerate(histories):
        sampler.add(row, params, prompt_ids=prompt, output_ids=output)
    arrivals = [params.replace() for _ in range(2000)]

    def step(logits: torch.Tensor) -> None:
        number = next(numbers)
        row, (prompt, output) = number % batch, histories[number % batch]
        sampler.remove(ids[row])
        sampler.add(number, arrivals[number % len(arrivals)], prompt_ids=prompt, output_ids=output)
        ids[row] = number
        sampler.step(logits, ids)

    return step


def reading(params: SamplingParams, batch: int, vocab_size: int) -> Contender:
    """A step, and then every row's `TokenDetail`."""
    step = stepper([params] * batch, vocab_size)
    return lambda logits: list(map(step(logits).detail, range(batch)))


def contenders(batch: int, size: int) -> dict[str, Contender]:
    plain, full, stats = [PLAIN] * batch, workloads(size)["full"], workloads(size)["full, stats"]
    return {
        "plain": stepper(plain, size),
        "plain again": stepper(plain, size),
        "idle": stepper(plain, size, processors=[Nudge, Lift]),
        "idle batch": stepper(plain, size, processors=[Idle]),
        "sparse": stepper([SPARSE] * batch, size, processors=[Nudge]),
        "record": stepper([PLAIN.replace(processors={"surprise": {}})] * batch, size, processors=[Surprise]),
        "raw record": stepper([PLAIN.replace(processors={"doubt": {}})] * batch, size, processors=[Doubt]),
        "mirostat": stepper([PLAIN.replace(mirostat=2)] * batch, size),
        "one dense": stepper([DENSE, *plain[1:]], size, processors=[Lift]),
        "dense": stepper([DENSE] * batch, size, processors=[Lift]),
        "churn": churning(PLAIN, batch, size),
        "sparse churn": churning(SPARSE, batch, size),
        "full": stepper([full] * batch, size),
        "full churn": churning(full, batch, size),
        "details": reading(PLAIN, batch, size),
        "stats": stepper([stats] * batch, size),
        "stats details": reading(stats, batch, size),
    }


def table_rows(times: dict[str, float]) -> list[list[str]]:
    def added(name: str, to: str = "plain") -> str:
        return f"{(times[name] - times[to]) / times[FLOOR]:+.2f} x floor"

    def whole(name: str) -> str:
        return f"{times[name] / times[FLOOR]:.2f} x floor"

    def share(name: str) -> str:
        return f"{times[name] / times['plain'] - 1:+.1%}"

    def against(name: str, steady: str) -> str:
        return f"{times[name] / times[steady]:.2f} x steady"

    rows = {
        FLOOR: ("The floor", "", ""),
        "plain": ("No processor", whole("plain"), ""),
        "plain again": ("No processor again: the noise", share("plain again"), ""),
        "idle": ("A sparse and a dense one loaded, unused", share("idle"), "under 2%"),
        "idle batch": ("A BatchProcessor loaded, unused", share("idle batch"), "under 2%"),
        "sparse": ("A sparse one on every request", added("sparse"), "at most 0.3 x floor"),
        "record": ("A record on every request", added("record"), ""),
        "raw record": ("The same, of the raw entropy", added("raw record"), ""),
        "mirostat": ("Mirostat, the whole step", whole("mirostat"), "at most 2.2"),
        "one dense": ("A dense one on one request", added("one dense"), ""),
        "dense": ("A dense one on every request, the whole step", whole("dense"), "at most 4.5"),
        "churn": ("One joins, one leaves", against("churn", "plain"), "under 1.2"),
        "sparse churn": ("The same, all sparse", against("sparse churn", "sparse"), "under 1.2"),
        "full churn": ("The same, the full workload", against("full churn", "full"), "under 1.2"),
        "details": ("Reading every row's TokenDetail", added("details"), "at most 0.4 x floor"),
        "stats details": ("The same, the full workload with stats", added("stats details", "stats"), ""),
    }
    return [[label, ms(times[name], 3), *rest] for name, (label, *rest) in rows.items()]


def main() -> None:
    parser = parser_with(__doc__, batch=64, vocab=128_256)
    parser.add_argument("--rounds", type=int, default=201, help="a difference of 2%% takes many to show")
    options = parser.parse_args()
    logits = real_rows(options.batch, options.vocab)
    times = side_by_side(contenders(options.batch, options.vocab), logits, rounds=options.rounds)
    shape = f"{options.batch} x {options.vocab:,} float32 logits"
    title = f"One step of {shape}, T = 0.8, top-p 0.95; threads: {torch.get_num_threads()}"
    print_table(title, ["Step", "ms", "Cost", "Target"], table_rows(times))


if __name__ == "__main__":
    main()
