"""The processor under test: how requests ask for it, and samplers that hold it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from logitsmith.batch import BatchProcessor, BatchUpdate
from logitsmith.contracts.readers import reader_for
from logitsmith.contracts.vocabulary import EosIds, eos_tuple
from logitsmith.kernels.layout import Stage
from logitsmith.params import SamplingParams
from logitsmith.processors.field_processor import FieldProcessor
from logitsmith.registry import loading
from logitsmith.registry.registry import Registry
from logitsmith.sampler import Processed, Sampler

_VOCAB_SIZE = 64
_LARGEST_GUESS = 2**18  # a larger number in a config is taken for a count, not a token


class KitSampler(Sampler):
    """The kit compares rows just after the last processor, a point in the step that no host has a use for."""

    def after_all_processors(self, logits: torch.Tensor, request_ids: list[str]) -> Processed:
        return self._pipeline.export(*self._checked(logits, request_ids, None), Stage.SCALED)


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
    ) -> None:
        self.processor = None if processor is None else loading.load(processor)
        self.is_batch = self.processor is not None and issubclass(self.processor, BatchProcessor)
        self.name = "the parameters" if self.processor is None else self.processor.__name__
        self.variants = [self._asking(each, config) for each in params or [SamplingParams()] for config in configs]
        # Whether requests that do not ask are meant to be changed too.
        self.always = bool(getattr(self.processor, "always", False)) or SamplingParams() in self.variants
        self.last_update: BatchUpdate | None = None  # the first since it was last cleared
        self._registered = Registry(
            [self._observed()] if self.is_batch else filter(None, [self.processor]), with_plug_ins=False
        )
        given = [*configs, *(each.extra_args or each.processors for each in params)]
        runs = [*_runs_in(given), *_runs_in(favour)]
        self.vocab_size = vocab_size or (_size_of(tokenizer) if tokenizer else _size_for(runs))
        own_eos = getattr(tokenizer, "eos_token_id", None)
        self.eos = list(eos_tuple(own_eos if eos_token_ids is None else eos_token_ids))
        self._tokenizer = tokenizer
        self._sampler = self._new_sampler()
        self.favoured = [run for run in runs if max(run) < self.vocab_size]
        self.favoured += filter(None, (self._sampler.vocabulary.encode(it) for it in favour if isinstance(it, str)))
        self.claims_invariance = self._claims_invariance()

    def sampler(self) -> KitSampler:
        """An empty sampler. A batch processor's state outlives its requests, so each run gets a new one."""
        return self._new_sampler() if self.is_batch else self._sampler

    def _new_sampler(self) -> KitSampler:
        tokenizer, processors = self._tokenizer, self._registered
        return KitSampler(self.vocab_size, eos_token_ids=self.eos, tokenizer=tokenizer, processors=processors)

    def _asking(self, params: SamplingParams, config: Mapping[str, Any]) -> SamplingParams:
        if self.processor is None:
            return params
        if self.is_batch:
            return params.replace(extra_args={**(params.extra_args or {}), **config} or None)
        name = str(getattr(self.processor, "name", ""))
        if not config and name in {**(params.processors or {}), **(params.extra_args or {})}:
            return params
        if not config and issubclass(self.processor, FieldProcessor) and self.processor.config_from(params) is not None:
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
            return self._sampler.runs_after_temperature(self.variants[0])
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
