"""Mixed requests through one `Sampler`, with drafts, rewinds and preemption. Some are run again alone, and must agree.

python -m benchmarks.soak [--requests 1000000]
"""

import os
import random
import sys
from collections import Counter
from dataclasses import dataclass, field

import torch

from benchmarks.common import parser_with, print_table
from benchmarks.isolation import resident_bytes
from benchmarks.soak_requests import EOS, LIKELY, PIECES, TOKENIZER, Ceiling, Request, Tally, random_request
from logitsmith import InvalidRequest, Sampler, SamplingParams, Snapshot, TokenDetail

BATCH = 64
LOGITS = torch.randn(4096, len(PIECES), generator=torch.Generator().manual_seed(0)) * 1.5
LOGITS[:, LIKELY[:-1]] += 4


@dataclass
class Run:
    """One request's progress. It ends at EOS, at `max_tokens`, at a processor's stop, or with an error."""

    request: Request
    is_compared: bool
    tokens: list[int] = field(default_factory=list)
    details: list[TokenDetail] = field(default_factory=list)  # only if it is compared
    error: str | None = None
    stop: str | None = None

    @property
    def has_ended(self) -> bool:
        is_full = len(self.tokens) == self.request.fields["max_tokens"]
        return bool(self.error or self.stop) or self.tokens[-1:] == [EOS] or is_full

    def row(self, drafts: list[int]) -> int:
        """The row of LOGITS that stands for a model's answer to the tokens so far and these drafts."""
        return hash((self.request.fields["seed"], *self.tokens, *drafts)) % len(LOGITS)


class Host:
    """A decode loop. With `is_rough`, it drafts, rewinds, preempts and reorders at random."""

    def __init__(self, *, is_rough: bool) -> None:
        self.sampler = Sampler(len(PIECES), eos_token_ids=[EOS], tokenizer=TOKENIZER, processors=[Tally, Ceiling])
        self.counts: Counter[str] = Counter()
        self.running: dict[int, Run] = {}
        self.preempted: dict[int, tuple[Run, Snapshot]] = {}
        self._chance, self._is_rough = random.Random(0), is_rough

    def add(self, number: int, run: Run) -> None:
        request = run.request
        try:
            self.sampler.add(number, SamplingParams(**request.fields), prompt_ids=request.prompt, choice=request.choice)
        except InvalidRequest as error:
            run.error = str(error)
            self.counts["refused"] += 1
        else:
            assert not request.is_invalid, f"request {number} was admitted: {request.fields}"
            self.running[number] = run

    def step(self) -> list[Run]:
        """Advance every running request, and return those that have ended."""
        ids, drafts = list(self.running), {}
        if self._is_rough:
            self._chance.shuffle(ids)
            drafts = {number: self._chance.choices(LIKELY[:-1], k=2) for number in ids if self._happens(0.03)}
        rows = [
            (number, drafts.get(number, [])[:depth]) for number in ids for depth in range(3 if number in drafts else 1)
        ]
        logits = LOGITS[[self.running[number].row(before) for number, before in rows]]
        step = self.sampler.step(logits, ids, drafts=drafts)
        errors, stops = step.row_errors, step.row_stops
        starts = {number: len(self.running[number].tokens) for number in drafts}
        for row, ((number, before), token) in enumerate(zip(rows, step.token_ids.tolist(), strict=True)):
            run = self.running[number]
            if before and (run.has_ended or run.tokens[starts[number] :] != before):
                continue  # the request drew something other than its draft
            if row in errors:
                run.error = errors[row]
            else:
                run.tokens.append(token)
                run.stop = stops.get(row)
                if run.is_compared:
                    run.details.append(step.detail(row))
        self.sampler.commit(drafts, [self.running[number].tokens[starts[number] :] for number in drafts])
        self.counts.update(rows=len(rows), drafted=len(drafts))
        ended = [self._finish(number) for number in ids if self.running[number].has_ended]
        if self._is_rough:
            self._disturb()
        return ended

    def _finish(self, number: int) -> Run:
        self.sampler.finish(number)
        self.counts["failed" if self.running[number].error else "completed"] += 1
        return self.running.pop(number)

    def _disturb(self) -> None:
        for number in [number for number in self.preempted if self._happens(0.3)]:
            self.running[number], snapshot = self.preempted.pop(number)
            self.sampler.restore(number, snapshot)
        for number, run in list(self.running.items()):
            if run.tokens and self._happens(0.02):
                kept = self._chance.randrange(len(run.tokens))
                self.sampler.rewind(number, len(run.tokens) - kept)
                del run.tokens[kept:], run.details[kept:]
                self.counts["rewound"] += 1
            elif self._happens(0.02):
                self.preempted[number] = self.running.pop(number), self.sampler.snapshot(number)
                self.sampler.remove(number)
                self.counts["preempted"] += 1

    def _happens(self, probability: float) -> bool:
        return self._chance.random() < probability


class Soak:
    def __init__(self, compare_every: int) -> None:
        self.host, self._solo, self._compare_every = Host(is_rough=True), Host(is_rough=False), compare_every
        self.differences: list[tuple[Run, Run]] = []

    def run(self, numbers: range) -> None:
        """Serve these requests to their end."""
        for number in numbers:
            while len(self.host.running) >= BATCH:
                self._step()
            run = Run(random_request(number), is_compared=number % self._compare_every == 0)
            self.host.add(number, run)
            if run.has_ended:
                self._compare(run)
        while self.host.running or self.host.preempted:
            self._step()

    def _step(self) -> None:
        for run in self.host.step():
            self._compare(run)

    def _compare(self, run: Run) -> None:
        if not run.is_compared:
            return
        alone = Run(run.request, is_compared=True)
        self._solo.add(0, alone)
        while not alone.has_ended:
            self._solo.step()
        self.host.counts["compared"] += 1
        if alone != run:
            self.differences.append((run, alone))


def main() -> None:
    arguments = parser_with(__doc__, requests=1_000_000, compare_every=50).parse_args()
    torch.set_num_threads(1)
    soak, tenth, memory = Soak(arguments.compare_every), arguments.requests // 10, []
    for end in range(tenth, 11 * tenth, tenth):
        soak.run(range(end - tenth, end))
        memory.append([f"{end:,}", f"{resident_bytes(os.getpid()) / 1e6:.1f}"])
        print(*memory[-1], "MB", file=sys.stderr)
    print_table("Memory", ["Requests", "Resident with the grammars' processes, MB"], memory)
    counts = {**soak.host.counts, "differing from their solo runs": len(soak.differences)}
    print_table("Totals", ["", "Count"], ([name, f"{count:,}"] for name, count in counts.items()))
    if soak.differences:
        sys.exit("in the batch: {}\nalone: {}".format(*soak.differences[0]))


if __name__ == "__main__":
    main()
