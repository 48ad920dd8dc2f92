"""Time `verify` beside a plain step over the same rows and `step(drafts=)`, as more or fewer drafts are accepted.

python -m benchmarks.verify
"""

import random
import statistics
import time
from collections.abc import Callable

import torch

from benchmarks.common import TOP_P, ms, parser_with, print_table
from logitsmith import Sampler, SamplingParams, Verified
from logitsmith.bench.rows import real_rows
from logitsmith.bench.timing import FLOOR
from logitsmith.bench.workloads import history, stepper

PLAIN = SamplingParams(**TOP_P)
Call = Callable[[torch.Tensor], object]
Case = Callable[[], Call]  # run outside the timer, it gives the call to time


class Batch:
    """Requests that each own `depth` + 1 consecutive rows of the logits."""

    def __init__(self, logits: torch.Tensor, depth: int) -> None:
        self.logits, self.depth, self.ids = logits, depth, list(range(len(logits) // (depth + 1)))
        self.sampler, self.size = Sampler(logits.shape[1], seed=0), logits.shape[1]
        for each in self.ids:
            prompt, output = history(each, self.size)
            self.sampler.add(each, PLAIN, prompt_ids=prompt, output_ids=output)

    def drafts(self, right: Callable[[int], int]) -> dict[int, list[int]]:
        """For each request, `right(id)` of the tokens that it will draw next, and then wrong ones."""
        drawn = []
        for depth in range(self.depth):
            drawn.append(self.sampler.step(self.logits[depth :: self.depth + 1], self.ids).token_ids.tolist())
        for each in self.ids:
            self.sampler.rewind(each, self.depth)
        return {
            each: [(tokens[each] + (depth >= right(each))) % self.size for depth, tokens in enumerate(drawn)]
            for each in self.ids
        }


def verifying(batch: Batch, right: Callable[[int], int], *, reads_details: bool = False) -> Case:
    def case() -> Call:
        drafts = batch.drafts(right)

        def call(logits: torch.Tensor) -> Verified:
            done = batch.sampler.verify(logits, batch.ids, drafts)
            if reads_details:
                assert done.details
            return done

        return call

    return case


def stepping(batch: Batch) -> Case:
    """What a caller does without `verify`, with every draft accepted."""

    def case() -> Call:
        drafts = batch.drafts(lambda _: batch.depth)

        def call(logits: torch.Tensor) -> None:
            tokens = batch.sampler.step(logits, batch.ids, drafts=drafts).token_ids
            batch.sampler.commit(batch.ids, tokens.view(len(batch.ids), -1))

        return call

    return case


def rejecting(batch: Batch, noise: float) -> Case:
    """The drafts come from the same logits with noise added, as from a draft model that much worse."""
    generator, drafter = torch.Generator().manual_seed(0), Sampler(batch.size, seed=1)
    rows = batch.logits.view(len(batch.ids), batch.depth + 1, -1)[:, :-1].flatten(0, 1)
    rows = rows + noise * torch.randn(rows.shape, generator=generator)
    ids = list(range(len(rows)))
    for each in ids:
        drafter.add(each, PLAIN)
    draft_probs = drafter.probabilities(rows, ids)

    def case() -> Call:
        drafts = dict(enumerate(drafter.step(rows, ids).token_ids.view(len(batch.ids), -1).tolist()))
        return lambda logits: batch.sampler.verify(logits, batch.ids, drafts, draft_probs)

    return case


def measure(cases: dict[str, Case], logits: torch.Tensor, rounds: int) -> dict[str, tuple[float, float]]:
    """Each case's median seconds, in turns and on a fresh copy of the logits, and the mean tokens of a `verify`."""
    runs: dict[str, list[tuple[float, int]]] = {name: [] for name in cases}
    order = random.Random(0)
    for _ in range(rounds + 1):
        for name in order.sample(list(cases), len(cases)):
            call, fresh = cases[name](), logits.clone()
            start = time.perf_counter()
            done = call(fresh)
            seconds = time.perf_counter() - start
            runs[name].append((seconds, sum(map(len, done.token_ids)) if isinstance(done, Verified) else 0))
    columns = {name: list(zip(*taken[1:], strict=True)) for name, taken in runs.items()}  # the first warms up
    return {name: (statistics.median(times), statistics.mean(tokens)) for name, (times, tokens) in columns.items()}


def cases_for(logits: torch.Tensor, depth: int) -> dict[str, Case]:
    batch, plain = Batch(logits, depth), stepper([PLAIN] * len(logits), logits.shape[1])
    return {
        FLOOR: lambda: lambda values: torch.amax(values, -1),
        "A plain step, with a request for each row": lambda: plain,
        "`step(drafts=)` and `commit`": stepping(batch),
        "`verify`, all accepted": verifying(batch, lambda _: depth),
        "The same, and reading `details`": verifying(batch, lambda _: depth, reads_details=True),
        "`verify`, half accepted": verifying(batch, lambda each: (each + depth // 2) % (depth + 1)),
        "`verify`, none accepted": verifying(batch, lambda _: 0),
        "`verify` with `draft_probs` equal to q": rejecting(batch, 0.0),
        "`verify` with `draft_probs` of noisy logits": rejecting(batch, 1.0),
    }


def main() -> None:
    options = parser_with(__doc__, requests=16, drafts=3, vocab=128_256, rounds=51).parse_args()
    logits = real_rows(options.requests * (options.drafts + 1), options.vocab)
    results = measure(cases_for(logits, options.drafts), logits, options.rounds)
    floor = results[FLOOR][0]
    rows = [
        [name, ms(seconds, 3), f"{seconds / floor:.2f}", f"{tokens / options.requests:.2f}" if tokens else ""]
        for name, (seconds, tokens) in results.items()
    ]
    shape = f"{options.requests} requests with {options.drafts} drafts each, {len(logits)} x {options.vocab:,} float32"
    title = f"{shape}, T = 0.8, top-p 0.95; threads: {torch.get_num_threads()}"
    print_table(title, ["Call", "ms", "x floor", "Tokens a request"], rows)


if __name__ == "__main__":
    main()
