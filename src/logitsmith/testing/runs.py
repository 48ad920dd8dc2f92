"""Plays a schedule through a sampler, and each of its requests alone, recording what every row got."""

import random
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from logitsmith.batch import BatchUpdate, MoveDirectionality, PersistentBatch
from logitsmith.params import InvalidRequest, SamplingParams
from logitsmith.testing.fake_model import FakeModel
from logitsmith.testing.schedule import Action, Event
from logitsmith.testing.subject import Subject

# For each position so far, how often the request had been rewound when it was sampled. It selects the logits, so that
# a rewound request says something new.
Path = tuple[int, ...]


@dataclass
class FakeRequest:
    name: str
    key: tuple[int, str]
    asks: bool
    params: SamplingParams
    prompt: list[int]
    output: list[int] = field(default_factory=list)
    path: Path = ()
    rewinds: int = 0
    ended: bool = False


class Seen(NamedTuple):
    """What one row of one step got."""

    request: FakeRequest
    path: Path
    output: tuple[int, ...]
    line: int  # of the story
    raw: torch.Tensor
    logits: torch.Tensor  # after every processor
    likeliest: int | None  # before the argmax-invariant ones, if one is under test
    error: str | None
    token: int | None  # None if the sample was discarded, and likewise the notes
    notes: dict[str, Any] | None


class Run:
    def __init__(self, subject: Subject, model: FakeModel, number: int) -> None:
        self._subject, self._model, self._number = subject, model, number
        self._sampler = subject.sampler()
        self._batch = PersistentBatch()
        self._requests: dict[str, FakeRequest] = {}
        self.story: list[str] = []
        self.seen: list[Seen] = []
        self.refusal: str | None = None  # of a request that had been admitted before

    def play(self, events: list[Event]) -> "Run":
        try:
            for event in events:
                self._play(event)
        except InvalidRequest as error:
            self.refusal = str(error)
        finally:
            for name in self._requests:
                self._sampler.remove(name)
        return self

    def play_alone(self, name: str, path: Path) -> "Run":
        """One request from start to end, with one step for each token and nothing else."""
        try:
            self._join(name)
            for rewinds in path:
                self._requests[name].rewinds = rewinds
                self._play(Event(Action.STEP))
        finally:
            self._sampler.remove(name)
        return self

    def _play(self, event: Event) -> None:
        if event.action is Action.JOIN:
            self._join(event.names)
        elif not self._batch or not all(name in self._batch for name in event.names):
            return
        elif event.action in (Action.STEP, Action.DISCARD):
            self._step(event.names, commit=event.action is Action.STEP)
        elif event.action is Action.SWAP:
            self._batch.swap(*map(self._batch.row_of, event.names))
            self.story.append(f"{' and '.join(event.names)} swap rows")
        elif event.action is Action.REWIND:
            self._rewind(self._requests[event.names], event.tokens)
        else:
            self._leave(event.names, for_good=event.action is Action.LEAVE)
            self.story.append(f"{event.names} {'leaves' if event.action is Action.LEAVE else 'is preempted'}")

    def _join(self, name: str) -> None:
        if returning := name in self._requests:
            request = self._requests[name]
            if request.ended or name in self._batch:
                return
        else:
            request = self._requests[name] = self._new_request(name)
        asking = "asking for the processor" if request.asks else "not asking for the processor"
        how = f"resumes with the output {request.output}" if returning else f"joins, {asking}"
        self.story.append(f"{name} {how}")
        self._sampler.add(name, request.params, prompt_ids=request.prompt, output_ids=request.output)
        self._batch.add(name, None, None, [])

    def _new_request(self, name: str) -> FakeRequest:
        key = (self._number, name)
        rng = random.Random(repr(key))
        asks = name == "A" or rng.random() < 0.6
        params = rng.choice(self._subject.variants) if asks else SamplingParams()
        return FakeRequest(name, key, asks, params.replace(seed=rng.getrandbits(63)), self._model.prompt(key))

    def _leave(self, name: str, *, for_good: bool) -> None:
        self._requests[name].ended = for_good
        self._sampler.remove(name)
        self._batch.remove(name)

    def _rewind(self, request: FakeRequest, count: int) -> None:
        if count := min(count, len(request.output)):
            self._sampler.rewind(request.name, count)
            del request.output[-count:]
            request.path, request.rewinds = request.path[:-count], request.rewinds + 1
            self.story.append(f"{request.name} is rewound by {count}, to the output {request.output}")

    def _step(self, alone: str, *, commit: bool) -> None:
        self._batch.take_update()
        names = list(alone) or self._batch.request_ids
        requests = [self._requests[name] for name in names]
        raw = torch.stack([self._model.logits((each.key, each.rewinds), len(each.output)) for each in requests])
        self._subject.last_update = None
        seen = self._observe(requests, raw, commit)
        rows = f"{alone} alone" if alone else f"the rows [{', '.join(names)}]"
        result = f"gives {[each.token for each in seen]}" if commit else "is discarded"
        self.story.append(f"a step of {rows} {result}{_in_words(self._subject.last_update)}")
        self.seen += seen
        for each in seen:
            if each.token is not None and not each.error:
                each.request.output.append(each.token)
                each.request.path = each.path
            if each.error or each.token in self._subject.eos:
                self._leave(each.request.name, for_good=True)

    def _observe(self, requests: list[FakeRequest], raw: torch.Tensor, commit: bool) -> list[Seen]:
        """A committed step calls the processor twice and a discarded one once, so no count of calls stays in step."""
        sampler, names = self._sampler, [request.name for request in requests]
        before = sampler.process(raw, names).logits if self._subject.claims_invariance else None
        processed = sampler.after_all_processors(raw, names)
        step = sampler.step(raw, names) if commit else None
        failed = step.errors if step else {}
        return [
            Seen(
                request,
                (*request.path, request.rewinds),
                tuple(request.output),
                len(self.story),
                raw[row],
                processed.logits[row],
                None if before is None else int(before[row].argmax()),
                processed.row_errors.get(row) or failed.get(request.name),
                int(step.token_ids[row]) if step else None,
                step.detail(row).notes if step else None,
            )
            for row, request in enumerate(requests)
        ]


def _in_words(update: BatchUpdate | None) -> str:
    if update is None:
        return ""
    changes = [f"row {row} removed" for row in update.removed] + [f"row {added[0]} added" for added in update.added]
    for source, target, direction in update.moved:
        swapped = direction is MoveDirectionality.SWAP
        changes.append(f"rows {source} and {target} swapped" if swapped else f"row {source} moved one way to {target}")
    return f" (its update: {', '.join(changes)})"
