"""The processor under test: how requests ask for it, and samplers that hold it."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import torch

from logitsmith.batch import BatchProcessor, BatchUpdate
from logitsmith.contracts.readers import reader_for
from logitsmith.contracts.vocabulary import EosIds, eos_tuple
from logitsmith.kernels.layout import Stage
from logitsmith.params import SamplingParams
from logitsmith.processors import BUILT_INS
from logitsmith.processors.field_processor import FieldProcessor
from logitsmith.registry.registry import Registry
from logitsmith.sampler import Processed, Sampler
from logitsmith.testing.kinds import registrable
from logitsmith.testing.side_output import Reader, SideOutput

_VOCAB_SIZE = 64
_LARGEST_GUESS = 2**18  # a larger number in a config is taken for a count, not a token


class KitSampler(Sampler):
    """The kit compares rows at points in the step that no host has a use for."""

    def edited(self, logits: torch.Tensor, names: list[str], drafts: Mapping[str, list[int]]) -> Processed:
        return self._pipeline.export(*self._checked(logits, names, drafts), Stage.EDITED)

    def scaled(self, logits: torch.Tensor, names: list[str], drafts: Mapping[str, list[int]]) -> Processed:
        return self._pipeline.export(*self._checked(logits, names, drafts), Stage.SCALED)


class Subject:
    def __init__(
        self,
        processor: Any,
        configs: Sequence[Mapping[str, Any]],
        params: Sequence[SamplingParams],
        tokenizer: Any,
        vocab_size: int | None,
        eos_token_ids: EosIds,
        favour: Sequence[Any],
        side_output: Reader | str | None,
    ) -> None:
        self.processor = None if processor is None else registrable(processor)
        self.is_batch = self.processor is not None and issubclass(self.processor, BatchProcessor)
        # One built-in may be several classes of the same name, of which the request's fields choose one.
        self.field_built_ins = [
            each
            for each in BUILT_INS
            if issubclass(each, FieldProcessor) and self.processor in BUILT_INS and each.name == self.processor.name
        ]
        self.name = "the parameters" if self.processor is None else self.processor.__name__
        self.variants = [self._asking(each, config) for each in params or [SamplingParams()] for config in configs]
        self.side_output = None if side_output is None else SideOutput(side_output, self.variants)
        # Whether requests that do not ask are meant to be changed too.
        self.always = bool(getattr(self.processor, "always", False)) or SamplingParams() in self.variants
        self.last_update: BatchUpdate | None = None  # the first since it was last cleared
        self._registry = Registry([self._observed()] if self.is_batch else self.processor or (), with_plug_ins=False)
        given = [*configs, *(each.extra_args or each.processors for each in params)]
        runs = [*_runs_in(given), *_runs_in(favour)]
        self.vocab_size = vocab_size or (_size_of(tokenizer) if tokenizer else _size_for(runs))
        own_eos = getattr(tokenizer, "eos_token_id", None)
        self.eos = list(eos_tuple(own_eos if eos_token_ids is None else eos_token_ids))
        self._tokenizer = tokenizer
        self._samplers = {False: self.new_sampler(self._registry)}
        self.vocabulary = self._samplers[False].vocabulary
        self.favoured = [run for run in runs if max(run) < self.vocab_size]
        self.favoured += filter(None, (self.vocabulary.encode(it) for it in favour if isinstance(it, str)))
        self.claims_invariance = self._claims_invariance()

    def sampler(self, *, other: bool = False) -> KitSampler:
        """One of two empty samplers. A batch processor's state outlives its requests, so it always gets a new one."""
        if self.is_batch or other not in self._samplers:
            self._samplers[other] = self.new_sampler(self._registry)
        return self._samplers[other]

    def new_sampler(self, registry: Registry) -> KitSampler:
        return KitSampler(self.vocab_size, eos_token_ids=self.eos, tokenizer=self._tokenizer, processors=registry)

    def holding(self, processor: type) -> Self:
        """The same, but its samplers hold this subclass of the processor."""
        changed = copy.copy(self)
        vars(changed).update(_registry=Registry([processor], with_plug_ins=False), _samplers={})
        return changed

    def labelled(self, params: SamplingParams) -> tuple[SamplingParams, str | None]:
        """A variant with a new name for its side output, if that is read."""
        return self.side_output.labelled(params) if self.side_output else (params, None)

    def comparable(self, data: Any) -> Any:
        """Notes or records, without the request's name in the side output, which differs from run to run."""
        return self.side_output.unlabelled(data) if self.side_output else data

    def _asking(self, params: SamplingParams, config: Mapping[str, Any]) -> SamplingParams:
        if self.processor is None:
            return params
        if self.is_batch:
            return params.replace(extra_args={**(params.extra_args or {}), **config} or None)
        name = str(getattr(self.processor, "name", ""))
        if self.field_built_ins:
            params = params.replace(**config)
            if all(each.config_from(params) is None for each in self.field_built_ins):
                raise ValueError(f"the built-in {name!r} is off: give the fields that turn it on")
            return params
        if not config and name in {**(params.processors or {}), **(params.extra_args or {})}:
            return params
        return params.replace(processors={**(params.processors or {}), name: config})

    def _observed(self) -> type:
        """The batch processor, telling us of the updates that it gets."""
        processor: Any = self.processor

        def update_state(instance: Any, batch_update: BatchUpdate | None) -> None:
            self.last_update = self.last_update or batch_update
            processor.update_state(instance, batch_update)

        return type(self.name, (processor,), {"update_state": update_state})

    def _claims_invariance(self) -> bool:
        if self.is_batch:
            return self._samplers[False].has_processor_after_temperature(self.labelled(self.variants[0])[0])
        return bool(getattr(self.processor, "argmax_invariant", False))


def _runs_in(value: Any) -> Iterator[list[int]]:
    """Whatever could be a token id, or a run of them."""
    if _is_token(value):
        yield [value]
    elif isinstance(value, Mapping):
        yield from _runs_in([[int(key)] for key in map(str, value) if key.isdecimal()] + [[v] for v in value.values()])
    elif isinstance(value, list | tuple):
        if len(value) > 1 and all(map(_is_token, value)):
            yield list(value)
        for item in value[:8] if all(map(_is_token, value)) else value:
            yield from _runs_in(item)


def _is_token(value: Any) -> bool:
    return type(value) is int and 0 <= value < _LARGEST_GUESS


def _size_for(runs: list[list[int]]) -> int:
    return max([_VOCAB_SIZE, *(max(run) + 1 for run in runs)])


def _size_of(tokenizer: Any) -> int:
    return int(max(reader_for(tokenizer).ids())) + 1
