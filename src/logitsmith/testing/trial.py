"""Puts one cast of requests through a schedule, and finds the first fault."""

from typing import NamedTuple

from logitsmith.sampler import is_dead_end
from logitsmith.testing import advice, comparison
from logitsmith.testing.credit import Credit
from logitsmith.testing.fake_model import FakeModel
from logitsmith.testing.fake_request import Path, Seen
from logitsmith.testing.runs import Run
from logitsmith.testing.schedule import Event, shrink, without_neighbours
from logitsmith.testing.state_watch import StateWatch
from logitsmith.testing.subject import Subject


class Fault(NamedTuple):
    line: int  # of the story
    words: str
    remedy: str | None = None  # if the fault itself says what it is


class Verdict(NamedTuple):
    run: Run
    fault: Fault | None
    changed: int = 0
    recorded: int = 0


class Trial:
    def __init__(self, subject: Subject, model: FakeModel, number: int) -> None:
        self._subject, self._model, self._number = subject, model, number

    def _run(self) -> Run:
        return Run(self._subject, self._model, self._number)

    def judge(self, events: list[Event], credit: Credit | None = None) -> Verdict:
        run = self._run().play(events)
        # The solo runs come afterwards: run side by side, both would see the same shared state, and agree.
        alone = self._solo_runs(run, credit)
        for seen in run.seen:
            if fault := self._fault_in(seen, alone.get(seen.place)):
                return Verdict(run, fault)
        if run.refusal:
            return Verdict(run, Fault(len(run.story), f"It was refused: {run.refusal}"))
        wrote, fault = self._side_outputs(run)
        solos = [(seen, *alone[seen.place]) for seen in run.seen if seen.place in alone]
        changed = sum(is_changed for seen, _, is_changed in solos if seen.request.asks)
        recorded = sum(seen.request.name in wrote or bool(credit and credit.recorded(solo)) for seen, solo, _ in solos)
        return Verdict(run, fault, changed, recorded)

    def _solo_runs(self, run: Run, credit: Credit | None) -> dict[tuple[str, Path], tuple[Seen, bool]]:
        """Each row as it is alone, and whether the processor changed it. One that did not ask must be the model's."""
        alone: dict[tuple[str, Path], tuple[Seen, bool]] = {}
        for seen in sorted(run.seen, key=lambda seen: -len(seen.row.path)):
            if (seen.request.asks or self._subject.always) and seen.place not in alone:
                solo = self._run().play_alone(*seen.place, credit)
                alone |= {each.place: (each, changed) for each, changed in zip(solo.seen, solo.changed, strict=True)}
        return alone

    def _fault_in(self, seen: Seen, solo: tuple[Seen, bool] | None) -> Fault | None:
        """There is no solo row if that run ended early, at an earlier difference."""
        remedy, words = None, None
        if seen.error:
            words = None if is_dead_end(seen.error) else f"failed: {seen.error}"
        elif seen.likeliest is not None and seen.logits is not None and seen.logits[seen.likeliest] < seen.logits.max():
            swap = f"from {seen.likeliest} to {int(seen.logits.argmax())}"
            words = f"had its likeliest token changed {swap}, yet the processor claims to be argmax-invariant"
            remedy = advice.INVARIANCE
        if not (words or seen.request.asks or self._subject.always):
            words = comparison.from_model(seen)
        words = words or (solo and comparison.from_solo(seen, solo[0]))
        if not words:
            return None
        who = f"{seen.request.name} (prompt {seen.request.prompt}, output {seen.row.output})"
        return Fault(seen.line, f"In the last step, {who} {words}.", remedy)

    def _side_outputs(self, run: Run) -> tuple[set[str], Fault | None]:
        """The requests that have one, and a fault.

        An observer also writes for samples that are discarded or rewound, so here a solo run keeps those events.
        """
        if not (side_output := self._subject.side_output):
            return set(), None
        outputs = {name: side_output.read(each.label) for name, each in run.requests.items() if each.label}
        for name, got in outputs.items():
            solo = self._run().play(without_neighbours(run.played, run.requests[name].lineage)).requests.get(name)
            expected = side_output.read(solo.label) if solo and solo.label else None
            if words := comparison.in_data(got, expected, "it"):
                return set(), Fault(len(run.story), f"At the end, {name}'s side output is wrong: {words} alone.")
        return {name for name, got in outputs.items() if got is not None}, None

    def explain(self, events: list[Event], verdict: Verdict) -> str:
        """The shortest schedule found that fails, what went wrong in it, and what to do."""
        repeats = self._repeats(events, verdict.run)
        shorter = self.judge(shrink(events, lambda part: self.judge(part).fault is not None))
        run, fault, *_ = shorter if shorter.fault else verdict
        assert fault
        lines = [f"  {number}. {line}" for number, line in enumerate(run.story[: fault.line + 1], 1)]
        played = run.played[: fault.line + 1]
        remedies = [fault.remedy] if fault.remedy else self._remedies(played) if repeats else [advice.SHARED]
        return "\n".join([*lines, "", fault.words, *remedies])

    def _remedies(self, played: list[Event]) -> list[str]:
        watch = StateWatch(self._subject.processor)
        if watch.watched:
            Run(self._subject.holding(watch.watched), self._model, self._number).play(played)
        return advice.for_schedule(self._subject, played, watch.first_change)

    def _repeats(self, events: list[Event], run: Run) -> bool:
        again = self._run().play(events)
        return run.story == again.story and not any(map(comparison.from_solo, run.seen, again.seen))
