"""Per-request callables, `(output_ids, logits)` or `(prompt_ids, output_ids, logits)`, as processor classes."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, ClassVar

import pydantic

from logitsmith.batch.compat import takes_prompt
from logitsmith.batch.wrappers.transformers.classes import has_own_call, is_from_transformers, takes_any_shape
from logitsmith.batch.wrappers.wrapper import Prototype, Wrapper, duplicate
from logitsmith.contracts import DenseProcessor, Vocabulary
from logitsmith.contracts.vocabulary import required_tokenizer

if TYPE_CHECKING:
    import torch

_TRIAL_WIDTH = 2**18  # wider than most vocabularies, as the real one is not known at registration
_OTHER_CALL = "takes a batch of ids and scores: register it with logitsmith.batch.from_transformers"


def from_callable(
    target: Callable[..., Any], /, *, name: str, argmax_invariant: bool = False, **fixed: Any
) -> type[DenseProcessor]:
    """A registrable class that runs a callable on each row of the requests that name it.

    `target` is the callable, or a class of callables. A class's `tokenizer` argument is the sampler's tokenizer,
    `fixed` gives any that requests may not set, and the rest become its `Config`.
    """
    if is_from_transformers(target) and not _takes_one_row(target):
        raise TypeError(
            f"{getattr(target, '__name__', type(target).__name__)} is a transformers processor, which {_OTHER_CALL}"
        )
    fields: dict[str, Any] = {"name": name, "argmax_invariant": argmax_invariant, "__doc__": target.__doc__}
    fields |= {"_target": staticmethod(target), "_fixed": fixed, "__module__": getattr(target, "__module__", __name__)}
    if isinstance(target, type):
        fields["Config"] = _config_for(target, {"tokenizer", *fixed})
    elif fixed:
        raise TypeError(f"only a class takes arguments, got {sorted(fixed)} for {target!r}")
    else:
        takes_prompt(target)
        fields["_is_stateless"] = inspect.isfunction(target)
    return type(getattr(target, "__name__", type(target).__name__), (_FromCallable,), fields)


def _takes_one_row(target: Any) -> bool:
    """Whether a transformers processor may also work as a per-request callable, as a few do that never read the ids."""
    if takes_any_shape(target) or not has_own_call(target):
        return True
    if isinstance(target, type):
        return False
    import torch

    with suppress(Exception):
        duplicate(target)(*([[0]] if takes_prompt(target) else []), [0], torch.zeros(_TRIAL_WIDTH))
        return True
    return False


def _config_for(target: type[Any], supplied: set[str]) -> type[pydantic.BaseModel]:
    try:
        hints = typing.get_type_hints(target.__init__)
    except NameError:  # annotations that are imported only for type checkers
        hints = {}
    fields: dict[str, Any] = {
        name: (hints.get(name, Any), ... if each.default is each.empty else each.default)
        for name, each in inspect.signature(target).parameters.items()
        if name not in supplied and each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
    }
    options = pydantic.ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)
    return pydantic.create_model("Config", __config__=options, **fields)


class _FromCallable(Wrapper):
    _target: ClassVar[Any]
    _fixed: ClassVar[dict[str, Any]]
    _judges_by_result = True  # callables have always been free to keep statistics and scratch space

    @classmethod
    def prepare(cls, config: Any, vocabulary: Vocabulary) -> Prototype:
        if not isinstance(cls._target, type):
            return Prototype(cls._target)
        arguments = dict(config) | cls._fixed
        if "tokenizer" in inspect.signature(cls._target).parameters and "tokenizer" not in arguments:
            arguments["tokenizer"] = required_tokenizer(vocabulary)
        return Prototype(cls._target(**arguments))

    def __init__(self) -> None:
        super().__init__()
        self._takes_prompt = takes_prompt(self._object)

    def _fresh(self) -> Any:
        original = self.prepared.original
        return original.clone() if hasattr(original, "clone") else duplicate(original, [self.vocabulary.tokenizer])

    def _call(self, target: Any, output: list[int], logits: torch.Tensor) -> Any:
        try:
            return target(self.prompt_ids[:], output, logits) if self._takes_prompt else target(output, logits)
        except (AttributeError, IndexError, TypeError) as error:
            if is_from_transformers(target) or "input_ids" in inspect.signature(target).parameters:
                raise TypeError(f"{error}; perhaps it {_OTHER_CALL}") from error
            raise
