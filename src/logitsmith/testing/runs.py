"""Plays a schedule through a sampler, or one of its requests alone, and tells it as a story."""

import pickle
import random
from dataclasses import replace
from typing import Any, Self

import torch

from logitsmith.batch import BatchUpdate, MoveDirectionality, PersistentBatch
from logitsmith.params import InvalidRequest, SamplingParams
from logitsmith.sampler import Snapshot
from logitsmith.testing.credit import Credit
from logitsmith.testing.fake_model import FakeModel
from logitsmith.testing.fake_request import FakeRequest, Path, Seen
from logitsmith.testing.schedule import STEPS, Action, Event
from logitsmith.testing.steps import Drafts, Stepper
from logitsmith.testing.subject import Subject


class Run:
    def __init__(self, subject: Subject, model: FakeModel, number: int) -> None:
        self._subject, self._model, self._number = subject, model, number
        self._stepper, self._batch = Stepper(subject, model), PersistentBatch()
        self._sampler, self._has_moved = subject.sampler(), False
        self.requests: dict[str, FakeRequest] = {}
        self.played: list[Event] = []  # those that applied, each step with the names of its rows
        self.story: list[str] = []  # a line for each of those
        self.seen: list[Seen] = []
        self.changed: list[bool] = []  # for each row of a solo run that was given a `Credit`
        self.refusal: str | None = None  # of a request that had been admitted before

    def play(self, events: list[Event]) -> Self:
        try:
            for event in events:
                self._play(event)
        except InvalidRequest as error:
            self.refusal = str(error)
        finally:
            self._empty_sampler()
        return self

    def play_alone(self, name: str, path: Path, credit: Credit | None) -> Self:
        """One request from start to end, with one step for each token and nothing else."""
        try:
            self._join(name)
            request = self.requests[name]
            for position, draw in enumerate(path):
                if request.ended:
                    break
                if draw.seed != request.seed_at(position):
                    self._rewind(request, 0, draw.seed)
                request.source = draw.source
                before = self._sampler.snapshot(name) if credit and credit.needs_snapshots else None
                self._step(Action.STEP, name)
                self.changed.append(credit is not None and credit.changed(self.seen[-1], before))
        finally:
            self._empty_sampler()
        return self

    def _play(self, event: Event) -> None:
        if not self._applies(event):
            return
        if event.action in STEPS:
            self._batch.take_update()
            action = Action.STEP if event.action is Action.DRAFT and self._subject.is_batch else event.action
            event = Event(action, event.names or "".join(map(str, self._batch.request_ids)))
        self.played.append(event)
        match event.action:
            case Action.JOIN:
                self._join(event.names)
            case Action.LEAVE:
                self._leave(self.requests[event.names], for_good=True)
                self.story.append(f"{event.names} leaves")
            case Action.PREEMPT | Action.SAVE:
                self._preempt(self.requests[event.names], save=event.action is Action.SAVE)
            case Action.FORK:
                self._fork(self.requests[event.names[0]], event.names[1], event.seed)
            case Action.MOVE:
                self._move()
            case Action.SWAP:
                self._batch.swap(*map(self._batch.row_of, event.names))
                self.story.append(f"{' and '.join(event.names)} swap rows")
            case Action.REWIND:
                self._rewind(self.requests[event.names], event.tokens, event.seed)
            case Action.IDLE:
                self._idle()
                self.story.append("a step has no rows")
            case _:
                self._step(event.action, event.names)

    def _applies(self, event: Event) -> bool:
        names = event.names
        if event.action is Action.JOIN:
            return names not in self._batch and not (names in self.requests and self.requests[names].ended)
        if event.action is Action.FORK:
            return names[0] in self._batch and names[1] not in self.requests
        if not all(name in self._batch for name in names):
            return False
        if event.action is Action.REWIND:
            return event.seed is not None or bool(event.tokens and self.requests[names].output)
        return bool(self._batch) or event.action not in STEPS

    def _join(self, name: str) -> None:
        if request := self.requests.get(name):
            how = " from a pickled snapshot" if request.saved else ""
            self.story.append(f"{name} resumes with the output {request.output}{how}")
        else:
            request = self.requests[name] = self._new_request(name)
            self.story.append(f"{name} joins, {'' if request.asks else 'not '}asking for the processor")
        if request.saved:
            self._sampler.restore(name, pickle.loads(request.saved))
        else:
            self._sampler.add(name, request.params, prompt_ids=request.prompt, output_ids=request.output)
        self._batch.add(name, None, None, [])

    def _new_request(self, name: str) -> FakeRequest:
        key = (self._number, name)
        rng = random.Random(repr(key))
        asks = name == "A" or rng.random() < 0.6
        params = rng.choice(self._subject.variants) if asks else SamplingParams()
        seed = rng.getrandbits(63)
        request = FakeRequest(name, asks, params.replace(seed=seed), self._model.prompt(key), (key, 0), {0: seed})
        return self._labelled(request)

    def _labelled(self, request: FakeRequest) -> FakeRequest:
        if request.asks:
            request.params, request.label = self._subject.labelled(request.params)
        return request

    def _leave(self, request: FakeRequest, *, for_good: bool) -> None:
        request.ended = for_good
        self._sampler.remove(request.name)
        self._batch.remove(request.name)

    def _preempt(self, request: FakeRequest, *, save: bool) -> None:
        """The tokens alone do not bring back records, or a new seed."""
        snapshot = self._sampler.snapshot(request.name)
        save = save or _has_records(snapshot) or request.seeds != {0: request.params.seed}
        request.saved = pickle.dumps(snapshot) if save else None
        self._leave(request, for_good=False)
        self.story.append(f"{request.name} is preempted")

    def _fork(self, parent: FakeRequest, name: str, seed: int | None) -> None:
        self.story.append(f"{name} is forked from {parent.name}{_with_seed(seed)}")
        child = self.requests[name] = self._labelled(parent.fork(name))
        self._sampler.restore(name, replace(self._sampler.snapshot(parent.name), params=child.params), seed)
        self._batch.add(name, None, None, [])
        if seed is not None:
            child.reseed(seed)

    def _move(self) -> None:
        self.story.append("another sampler takes over, from pickled snapshots")
        saved = {name: pickle.dumps(self._sampler.snapshot(name)) for name in self.requests if name in self._batch}
        self._empty_sampler()
        self._has_moved = not self._has_moved
        self._sampler = self._subject.sampler(other=self._has_moved)
        for name, data in saved.items():
            self._sampler.restore(name, pickle.loads(data))

    def _rewind(self, request: FakeRequest, count: int, seed: int | None) -> None:
        count = min(count, len(request.output))
        self._sampler.rewind(request.name, count, seed=seed)
        request.rewind(count)
        if seed is not None:
            request.reseed(seed)
        how = f"is rewound by {count}, to the output {request.output}" if count else "goes on"
        self.story.append(f"{request.name} {how}{_with_seed(seed)}")

    def _step(self, action: Action, names: str) -> None:
        requests, drafts = [self.requests[name] for name in names], Drafts()
        if action is Action.DRAFT:
            drafts = {each.name: self._model.drafts(each.source, len(each.output)) for each in requests}
        self._subject.last_update = None
        seen = self._stepper.step(self._sampler, requests, action, drafts, len(self.story))
        rows = f"{names} alone" if len(names) < len(self._batch) else f"the rows [{', '.join(names)}]"
        self.story.append(f"a step of {rows} {_result(action, seen, drafts)}{_in_words(self._subject.last_update)}")
        self.seen += seen
        is_committed = action in (Action.STEP, Action.DRAFT)
        for each in seen:
            if is_committed and each.token is not None and not each.error:
                each.request.output.append(each.token)
                each.request.path = each.row.path
            if each.error or (is_committed and self._stepper.ends(each)):
                self._leave(each.request, for_good=True)

    def _empty_sampler(self) -> None:
        for name in self.requests:
            self._sampler.remove(name)
        if self._subject.side_output:  # an observer may write a request's output only when it hears that it has left
            self._idle()

    def _idle(self) -> None:
        self._sampler.step(torch.zeros(0, self._subject.vocab_size), [])


def _has_records(snapshot: Snapshot) -> bool:
    return any(value is not None for values in snapshot.records.values() for value in values)


def _with_seed(seed: int | None) -> str:
    return "" if seed is None else ", with a new seed"


def _result(action: Action, seen: list[Seen], drafts: Drafts) -> str:
    if action is Action.DRAFT:
        tokens: list[Any] = [[each.token for each in seen if each.request.name == name] for name in drafts]
        return f"with the drafts {list(drafts.values())} gives {tokens}"
    if action is Action.STEP:
        return f"gives {[each.token for each in seen]}"
    return "is discarded" if action is Action.DISCARD else "is discarded before the draw"


def _in_words(update: BatchUpdate | None) -> str:
    if update is None:
        return ""
    changes = [f"row {row} removed" for row in update.removed] + [f"row {added[0]} added" for added in update.added]
    for source, target, direction in update.moved:
        swapped = direction is MoveDirectionality.SWAP
        changes.append(f"rows {source} and {target} swapped" if swapped else f"row {source} moved one way to {target}")
    return f" (its update: {', '.join(changes)})"
