"""transformers' `LogitsProcessor`s, `(input_ids, scores)`, as processor classes. Each sees a batch of one sequence."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from logitsmith.batch.wrappers.saved_state import SavedState
from logitsmith.batch.wrappers.transformers import classes as known
from logitsmith.batch.wrappers.transformers.arguments import ONE_ROW, Arguments
from logitsmith.batch.wrappers.transformers.greedy import SeesWholeGreedyRow, SkipsGreedyRow
from logitsmith.batch.wrappers.wrapper import Prototype, Wrapper, duplicate
from logitsmith.contracts import DenseProcessor, Vocabulary

if TYPE_CHECKING:
    import torch


def from_transformers(
    make: Any, /, *, name: str, after_truncation: bool | None = None, **fixed: Any
) -> type[DenseProcessor]:
    """A registrable class that runs a transformers `LogitsProcessor` on each row of the requests that name it.

    `make` is an instance or a class. The sampler gives a class what it knows, such as `vocab_size`, `fixed` gives any
    arguments that requests may not set, and the rest become its `Config`. `after_truncation` runs it after the
    temperature and truncation, which is the default for transformers' truncating warpers and its watermarks.
    """
    cls = make if isinstance(make, type) else type(make)
    fields: dict[str, Any] = {"name": name, "__doc__": cls.__doc__, "__module__": cls.__module__}
    fields |= {"_is_stateless": known.is_stateless(make), "_replays_on_one_logit": known.has_state_from_ids_alone(make)}
    try:
        _check(make, fixed)
        fields["after_truncation"] = (
            known.runs_after_temperature(make) if after_truncation is None else after_truncation
        )
        if isinstance(make, type):
            arguments = Arguments(make, fixed)
            arguments.check_fixed()
            fields |= {"_arguments": arguments, "Config": arguments.config, "_device": fixed.get("device")}
        else:
            fields["_instance"] = staticmethod(_copy_of(make))
    except TypeError as error:
        raise TypeError(f"cannot register {getattr(make, '__name__', cls.__name__)}: {error}") from None
    bases: tuple[type, ...] = (_FromClass if isinstance(make, type) else _FromInstance,)
    if fields["after_truncation"]:
        bases += (SkipsGreedyRow if known.only_warps(make) else SeesWholeGreedyRow,)
    return type(cls.__name__, bases, fields)


def _check(make: Any, fixed: Mapping[str, Any]) -> None:
    """Raise TypeError, with the cause alone, unless it can run on one sequence's ids and scores."""
    if cause := known.known_obstacle(make):
        raise TypeError(cause)
    if fixed and not isinstance(make, type):
        raise TypeError(f"only a class takes arguments, got {sorted(fixed)}")
    _check_signature(make)
    given = fixed if isinstance(make, type) else getattr(make, "__dict__", {})
    sizes = {name.lstrip("_"): value for name, value in given.items() if name.lstrip("_") in ONE_ROW}
    if getattr(given.get("encoder_input_ids"), "ndim", 0) == 2:
        sizes["batch_size"] = len(given["encoder_input_ids"])
    for name, size in sizes.items():
        if isinstance(size, int) and size > 1:
            raise TypeError(f"it is made for a {name} of {size}, but is given one sequence at a time")
    for member in make if isinstance(make, list) else ():
        _check(member, {})


def _check_signature(make: Any) -> None:
    is_class = isinstance(make, type)
    if not known.defines_call(make):
        raise TypeError("it must be a LogitsProcessor, or a class of them")
    signature = inspect.signature(make.__call__ if is_class else make)
    try:
        signature.bind(*[None] * (3 if is_class else 2))
    except TypeError as error:
        raise TypeError(f"its call must take (input_ids, scores) and no more: {error}") from None


def _copy_of(instance: Any) -> Any:
    """Taken at registration, so that the caller may go on using the instance."""
    try:
        return duplicate(instance)
    except Exception as error:  # an object may refuse to be copied in any way
        raise TypeError(f"each sequence needs a copy, which failed ({error}); register its class instead") from None


class _FromTransformers(Wrapper):
    _replays_on_one_logit: ClassVar[bool]
    _device: ClassVar[Any] = None  # where the operator has said that it runs

    def _fresh(self) -> Any:
        import torch

        original = self.prepared.original
        attributes = vars(original).values() if self._is_stateless else ()
        tables = [value for value in attributes if isinstance(value, torch.Tensor)]
        return duplicate(original, [self.vocabulary.tokenizer, *tables])

    def _call(self, target: Any, output: list[int], logits: torch.Tensor) -> Any:
        import torch

        scores = logits[None].to(self._device or logits.device)
        parts = np.asarray(self.prompt_ids, np.int64), np.asarray(output, np.int64)
        input_ids = torch.from_numpy(np.concatenate(parts))
        result = target(input_ids[None].to(scores.device), scores)
        if not isinstance(result, torch.Tensor) or result.shape != scores.shape:
            got = tuple(result.shape) if isinstance(result, torch.Tensor) else type(result).__name__
            raise TypeError(f"it must return scores of shape {tuple(scores.shape)}, got {got}")
        return result

    def _replay(self, start: int, output: list[int], logits: torch.Tensor) -> Any:
        if not self._replays_on_one_logit:
            return super()._replay(start, output, logits)
        target = self._load(start)
        for position in range(start, len(output)):
            self._call(target, output[:position], logits.new_zeros(1))
        return target


class _FromInstance(_FromTransformers):
    _instance: ClassVar[Any]

    @classmethod
    def prepare(cls, config: Any, vocabulary: Vocabulary) -> Prototype:
        return Prototype(cls._instance)


class _FromClass(_FromTransformers):
    """Sequences copy one instance that `prepare` has built, unless they need one of their own."""

    _arguments: ClassVar[Arguments]
    _built_on: Any = "cpu"

    @classmethod
    def prepare(cls, config: Any, vocabulary: Vocabulary) -> Prototype:
        if cls._arguments.takes_prompt_length:
            return Prototype(None)
        original = cls._arguments.build(config, vocabulary, 0, cls._built_on)
        return Prototype(original if SavedState(original, [id(vocabulary.tokenizer)]).is_whole else None)

    def _fresh(self) -> Any:
        if self.prepared.original is not None and self._built_on == "cpu":
            return super()._fresh()
        return self._arguments.build(self.config, self.vocabulary, len(self.prompt_ids), self._built_on)

    def run(self, output: list[int], logits: torch.Tensor) -> Any:
        # Only the logits say where the sampler runs. A watermark's random numbers differ between kinds of device.
        if self._arguments.takes_device and str(logits.device) != self._built_on:
            self._built_on = str(logits.device)
            self._start()
        return super().run(output, logits)
