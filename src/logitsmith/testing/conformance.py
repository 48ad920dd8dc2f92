"""The conformance kit: whatever an engine does to its batch, each request must get what it would get alone."""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from logitsmith.params import SamplingParams
from logitsmith.testing.credit import Credit
from logitsmith.testing.fake_model import FakeModel
from logitsmith.testing.schedule import random_schedule
from logitsmith.testing.subject import Subject
from logitsmith.testing.trial import Trial

_STEPS = 20  # in one schedule


class ConformanceError(AssertionError):
    """A processor broke its contract. The message holds the shortest schedule found that shows it."""


@dataclass(frozen=True, slots=True)
class Report:
    rows: int  # compared with their solo runs
    changed: int  # those whose logits or distribution the processor itself changed, or that it stopped
    recorded: int = 0  # those for which it left a record, a note or a side output; with both at 0, little was shown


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
    side_output: Callable[[str], Any] | str | None = None,
) -> Report:
    """Drive a processor of any kind through seeded churn, with no model, and raise `ConformanceError` at a fault.

    Requests ask for it with `config` (for a BatchProcessor, their `extra_args`) on top of `params`; either may be a
    list of alternatives. The fake model tends to say what is in `favour`, and any token ids in the configs.

    `side_output` returns what an observer has written for the request of a given name. That name takes the place of
    "{request}" in the config.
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
    subject = Subject(processor, configs, alternatives, tokenizer, vocab_size, eos_token_ids, favour, side_output)
    _admit_each(subject)
    credit, rows, changed, recorded = Credit(subject), 0, 0, 0
    for number in range(seed * schedules, (seed + 1) * schedules):
        trial = Trial(subject, FakeModel(subject.vocabulary, subject.favoured, seed), number)
        events = random_schedule(random.Random(number), _STEPS)
        verdict = trial.judge(events, credit)
        if verdict.fault:
            raise ConformanceError(f"{subject.name} failed the check.\n\n{trial.explain(events, verdict)}")
        rows, changed, recorded = rows + len(verdict.run.seen), changed + verdict.changed, recorded + verdict.recorded
    if subject.side_output and not subject.side_output.was_found:
        raise ValueError("the side output was empty for every request, so there was nothing to compare")
    return Report(rows, changed, recorded)


def _admit_each(subject: Subject) -> None:
    """A config that is refused is the caller's mistake, not a finding."""
    sampler = subject.sampler()
    for params in subject.variants:
        sampler.add(None, subject.labelled(params)[0], prompt_ids=[0])
        sampler.remove(None)
