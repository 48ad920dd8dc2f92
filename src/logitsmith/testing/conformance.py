"""The conformance kit: whatever an engine does to its batch, each request must get what it would get alone."""

import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from logitsmith.params import SamplingParams
from logitsmith.params.errors import brief
from logitsmith.testing.fake_model import FakeModel
from logitsmith.testing.runs import Path, Run, Seen
from logitsmith.testing.schedule import Event, random_schedule, shrink
from logitsmith.testing.subject import Subject

_STEPS = 20  # in one schedule
_TOLERANCE = 1e-4  # torch may round a batch and a single row differently
_SHARED = (
    "The same schedule does not give the same results twice. So state is shared between sequences (a class attribute, "
    "a global, or a change to `config` or `prepared`), or the processor uses a clock or randomness of its own."
)


class ConformanceError(AssertionError):
    """A processor broke its contract. The message holds the shortest schedule found that shows it."""


@dataclass(frozen=True, slots=True)
class Report:
    rows: int  # compared with their solo runs
    changed: int  # those whose logits were changed; at 0 the check has shown little


class _Fault(NamedTuple):
    line: int
    words: str


def check_processor(
    processor: Any = None,
    config: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    *,
    params: SamplingParams | Sequence[SamplingParams] = (),
    tokenizer: Any = None,
    vocab_size: int | None = None,
    eos_token_ids: Iterable[int] | int | None = None,
    favour: Sequence[int | Sequence[int] | str] | int = (),
    schedules: int = 12,
    seed: int = 0,
) -> Report:
    """Drive a processor of any kind through seeded churn, with no model, and raise `ConformanceError` at a fault.

    Requests ask for it with `config` (for a BatchProcessor, their `extra_args`) on top of `params`; either may be a
    list of alternatives. The fake model tends to say what is in `favour`, and any token ids in the configs.
    """
    if processor is None and not params:
        raise TypeError("give a processor, or `params` that turn a built-in one on")
    if processor is None and config:
        raise ValueError("a config needs a processor; a built-in one takes its settings from the parameters")
    if schedules < 1:
        raise ValueError(f"schedules must be at least 1, got {schedules}")
    configs = [config] if isinstance(config, Mapping) else list(config or [{}])
    alternatives = [params] if isinstance(params, SamplingParams) else list(params)
    favour = [favour] if isinstance(favour, str | int) else favour
    subject = Subject(processor, configs, alternatives, tokenizer, vocab_size, eos_token_ids, favour)
    _admit_each(subject)
    model, seen = FakeModel(subject.sampler().vocabulary, subject.favoured, seed), list[bool]()
    for number in range(seed * schedules, (seed + 1) * schedules):
        trial, events = _Trial(subject, model, number), random_schedule(random.Random(number), _STEPS)
        run, fault = trial.judge(events)
        if fault:
            raise ConformanceError(f"{subject.name} failed the check.\n\n{trial.explain(events, run, fault)}")
        seen += [each.request.asks and _was_changed(each) for each in run.seen]
    return Report(len(seen), sum(seen))


def _admit_each(subject: Subject) -> None:
    """A config that is refused is the caller's mistake, not a finding."""
    sampler = subject.sampler()
    for params in subject.variants:
        sampler.add(None, params, prompt_ids=[0])
        sampler.remove(None)


class _Trial:
    """One cast of requests, to be put through a schedule and parts of it."""

    def __init__(self, subject: Subject, model: FakeModel, number: int) -> None:
        self._subject, self._model, self._number = subject, model, number

    def _run(self) -> Run:
        return Run(self._subject, self._model, self._number)

    def judge(self, events: list[Event]) -> tuple[Run, _Fault | None]:
        run = self._run().play(events)
        # The solo runs come afterwards: run side by side, both would see the same shared state, and agree.
        alone: dict[tuple[str, Path], Seen] = {}
        for seen in sorted(run.seen, key=lambda seen: -len(seen.path)):
            if (name := seen.request.name, seen.path) not in alone:
                alone |= {(name, each.path): each for each in self._run().play_alone(name, seen.path).seen}
        for seen in run.seen:
            solo = alone.get((seen.request.name, seen.path))  # none if it ended early, at an earlier difference
            if words := self._broken_rule(seen) or (solo and _difference(seen, solo)):
                return run, _Fault(seen.line, f"In the last step, {_who(seen)} {words}.")
        return run, _Fault(len(run.story), f"It was refused: {run.refusal}") if run.refusal else None

    def _broken_rule(self, seen: Seen) -> str | None:
        if seen.error:
            return None if seen.error.startswith("no token is left") else f"failed: {seen.error}"
        if seen.likeliest is not None and seen.logits[seen.likeliest] < seen.logits.max():
            swap = f"from {seen.likeliest} to {int(seen.logits.argmax())}"
            return f"had its likeliest token changed {swap}, yet the processor claims to be argmax-invariant"
        if not seen.request.asks and not self._subject.always and _was_changed(seen):
            return f"did not ask for the processor, yet {_first_change(seen.logits, seen.raw)} as the model gave it"
        return None

    def explain(self, events: list[Event], run: Run, fault: _Fault) -> str:
        repeatable = self._repeats(events, run)
        shorter, again = self.judge(shrink(events, lambda part: self.judge(part)[1] is not None))
        if again:
            run, fault = shorter, again
        lines = [f"  {number}. {line}" for number, line in enumerate(run.story[: fault.line + 1], 1)]
        return "\n".join([*lines, "", fault.words, *([] if repeatable else [_SHARED])])

    def _repeats(self, events: list[Event], run: Run) -> bool:
        again = self._run().play(events)
        return run.story == again.story and not any(map(_difference, run.seen, again.seen))


def _who(seen: Seen) -> str:
    return f"{seen.request.name} (prompt {seen.request.prompt}, output {list(seen.output)})"


def _difference(seen: Seen, solo: Seen) -> str | None:
    if seen.error and not solo.error:
        return f"failed, which it does not alone: {seen.error}"
    if solo.error and not seen.error and seen.token is not None:
        return f"went on, but alone it fails: {solo.error}"
    if not (seen.error or solo.error) and (change := _first_change(seen.logits, solo.logits)):
        return f"differs from its solo run: {change} alone"
    if seen.token is not None and (seen.token, seen.notes) != (solo.token, solo.notes):
        got, expected = (f"token {each.token} with the notes {brief(each.notes)}" for each in (seen, solo))
        return f"differs from its solo run: it got {got}, and alone {expected}"
    return None


def _was_changed(seen: Seen) -> bool:
    return _first_change(seen.logits, seen.raw / (seen.request.params.temperature or 1)) is not None


def _first_change(got: torch.Tensor, expected: torch.Tensor) -> str | None:
    if torch.equal(got, expected):
        return None
    differing = (~torch.isclose(got, expected, _TOLERANCE, _TOLERANCE)).nonzero().flatten().tolist()
    if not differing:
        return None
    token = differing[0]
    others = f" (one of {len(differing)} that differ)" if len(differing) > 1 else ""
    return f"the logit of token {token}{others} is {got[token]:.5g}, against {expected[token]:.5g}"
