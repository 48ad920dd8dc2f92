"""Takes one step of any kind, and collects all that each row got."""

import torch

from logitsmith.testing.fake_model import FakeModel
from logitsmith.testing.fake_request import FakeRequest, Seen
from logitsmith.testing.schedule import Action
from logitsmith.testing.subject import KitSampler, Subject

Drafts = dict[str, list[int]]


class Stepper:
    def __init__(self, subject: Subject, model: FakeModel) -> None:
        self._subject, self._model = subject, model

    def step(
        self, sampler: KitSampler, requests: list[FakeRequest], action: Action, drafts: Drafts, line: int
    ) -> list[Seen]:
        """The rows that count: those after a rejected draft are left out, as an engine would ignore them.

        An EXPORT calls the processor once and other steps more often, so no count of calls stays in step.
        """
        names = [request.name for request in requests]
        rows = [row for request in requests for row in request.rows(drafts.get(request.name, []))]
        raw = [self._model.logits(row.path[-1].source, len(row.output)) for row in rows]
        logits = torch.stack(raw)
        scaled = sampler.scaled(logits, names, drafts)
        seen = [Seen(row, line, raw[at], scaled.logits[at], scaled.row_errors.get(at)) for at, row in enumerate(rows)]
        for at in scaled.drawn_rows:  # to go on past a draft it had to be drawn, so later stages have run as well
            seen[at].logits = None
        if action is Action.EXPORT:
            return seen
        if self._subject.claims_invariance:
            for each, likeliest in zip(seen, sampler.edited(logits, names, drafts).logits.argmax(-1), strict=True):
                each.likeliest = int(likeliest)
        if not self._subject.is_batch:  # which cannot set a parameter or run after the truncation
            for each, probabilities in zip(seen, sampler.probabilities(logits, names, drafts=drafts), strict=True):
                each.probabilities = probabilities
        step = sampler.step(logits, names, commit=action is Action.STEP, drafts=drafts)
        errors, stops = step.row_errors, step.row_stops
        for at, (each, token) in enumerate(zip(seen, step.token_ids.tolist(), strict=True)):
            each.token, each.stop, each.error = token, stops.get(at), each.error or errors.get(at)
            if action is Action.STEP:  # only then do they include the notes of `accept`
                each.notes = self._subject.comparable(step.detail(at).notes)
        if action is Action.DRAFT:
            seen = self._commit(sampler, self._accepted(seen))
        if action is not Action.DISCARD:
            self._add_records(sampler, seen)
        return seen

    def ends(self, seen: Seen) -> bool:
        return bool(seen.error) or seen.stop is not None or seen.token in self._subject.eos

    def _accepted(self, seen: list[Seen]) -> list[Seen]:
        """Each request's rows up to the first whose token ends it or differs from its draft."""
        kept: list[Seen] = []
        for each in seen:
            last = kept[-1] if kept and kept[-1].request is each.request else None
            if last is None or (not self.ends(last) and each.row.output == [*last.row.output, last.token]):
                kept.append(each)
        return kept

    def _commit(self, sampler: KitSampler, accepted: list[Seen]) -> list[Seen]:
        tokens: dict[str, list[int | None]] = {}
        for each in accepted:
            tokens.setdefault(each.request.name, []).extend([] if each.error else [each.token])
        errors = sampler.commit(list(tokens), list(tokens.values()))
        for name, last in {each.request.name: each for each in accepted}.items():
            last.error = last.error or errors.get(name)
        return accepted

    def _add_records(self, sampler: KitSampler, committed: list[Seen]) -> None:
        failed = {each.request.name for each in committed if each.error}
        for each in committed:
            if each.request.name not in failed:
                position, records = len(each.row.output), sampler.snapshot(each.request.name).records
                kept = {name: values[position] for name, values in records.items() if values[position] is not None}
                each.records = self._subject.comparable(kept)
