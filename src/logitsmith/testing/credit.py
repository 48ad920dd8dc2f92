"""Tells what a processor changed from what the request's other parameters did."""

from dataclasses import replace
from functools import cached_property

import torch

from logitsmith.params import SamplingParams
from logitsmith.registry.registry import Registry
from logitsmith.sampler import Snapshot
from logitsmith.testing import comparison
from logitsmith.testing.fake_request import Seen
from logitsmith.testing.subject import KitSampler, Subject


class Credit:
    """Compares a row with the same row in a sampler that lacks the processor.

    If parameters alone are checked, all of them get the credit but the temperature.
    """

    def __init__(self, subject: Subject) -> None:
        self._subject, self._name = subject, getattr(subject.processor, "name", None)
        self._registry = Registry(with_plug_ins=False)
        self._registry.by_field = [each for each in self._registry.by_field if each not in subject.field_built_ins]
        # Without other parameters, the row that lacks the processor is simple to work out.
        self.needs_snapshots = subject.processor is not None and not all(map(self._is_plain, subject.variants))

    def changed(self, seen: Seen, before: Snapshot | None) -> bool:
        """Whether it changed the logits or the distribution, or stopped the request. `before` precedes the step."""
        if before is None:
            return _differs_from_the_model(seen)
        sampler, raw = self._sampler, seen.raw[None]
        sampler.restore("", replace(before, params=self._others(before.params)))
        try:
            return bool(
                comparison.in_logits(seen.logits, sampler.scaled(raw, [""], {}).logits[0])
                or comparison.in_probabilities(seen.probabilities, sampler.probabilities(raw, [""])[0])
                or (seen.stop is not None and seen.stop != sampler.step(raw, [""]).row_stops.get(0))
            )
        finally:
            sampler.remove("")

    def recorded(self, seen: Seen) -> bool:
        """Whether it left a record or a note."""
        names = {*(seen.notes or ()), *(seen.records or ())}
        return bool(names) if self._subject.processor is None else self._name in names

    @cached_property
    def _sampler(self) -> KitSampler:
        return self._subject.new_sampler(self._registry)

    def _others(self, params: SamplingParams) -> SamplingParams:
        processors, extra_args = (
            {name: config for name, config in (configs or {}).items() if name != self._name} or None
            for configs in (params.processors, params.extra_args)
        )
        return params.replace(processors=processors, extra_args=extra_args)

    def _is_plain(self, params: SamplingParams) -> bool:
        others = self._others(params)
        names_none = self._registry.by_name.keys().isdisjoint(others.extra_args or ())
        return names_none and others.replace(temperature=None, seed=None, extra_args=None) == SamplingParams()


def _differs_from_the_model(seen: Seen) -> bool:
    temperature = seen.request.params.temperature
    logits = seen.raw / (temperature or 1)
    if seen.stop is not None or comparison.in_logits(seen.logits, logits):
        return True
    expected = logits.softmax(-1) if temperature else torch.zeros_like(logits).index_fill_(0, logits.argmax(), 1)
    return comparison.in_probabilities(seen.probabilities, expected) is not None
