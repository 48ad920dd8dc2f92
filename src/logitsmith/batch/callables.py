"""Per-request callables, `(output_ids, logits)` or `(prompt_ids, output_ids, logits)`, as processor classes."""

from __future__ import annotations

import copy
import inspect
import typing
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import pydantic

from logitsmith.batch.compat import takes_prompt
from logitsmith.contracts import DenseProcessor, DenseRow, History, Vocabulary
from logitsmith.contracts.vocabulary import required_tokenizer

if TYPE_CHECKING:
    import torch

_UNDO_DEPTH = 64  # tokens that can be rewound before a callable's own state has to start again


def from_callable(
    target: Callable[..., Any], /, *, name: str, argmax_invariant: bool = False, **fixed: Any
) -> type[DenseProcessor]:
    """A registrable class that runs a callable on each row of the requests that name it.

    `target` is the callable, or a class of callables. A class's `tokenizer` argument is the sampler's tokenizer,
    `fixed` gives any that requests may not set, and the rest become its `Config`.
    """
    fields: dict[str, Any] = {"name": name, "argmax_invariant": argmax_invariant, "__doc__": target.__doc__}
    fields |= {"_target": staticmethod(target), "_fixed": fixed, "__module__": getattr(target, "__module__", __name__)}
    if isinstance(target, type):
        fields["Config"] = _config_for(target, {"tokenizer", *fixed})
    elif fixed:
        raise TypeError(f"only a class takes arguments, got {sorted(fixed)} for {target!r}")
    else:
        takes_prompt(target)
    base = _FromClass if isinstance(target, type) else _FromCallable
    return type(getattr(target, "__name__", type(target).__name__), (base,), fields)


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


class _FromCallable(DenseProcessor):
    """Many callables count their calls. So each call runs on a copy, which is kept only if a token is then accepted."""

    _target: ClassVar[Any]
    _fixed: ClassVar[dict[str, Any]]

    def __init__(self) -> None:
        self._current = self._fresh()
        self._called: Any = None
        self._earlier: deque[Any] = deque(maxlen=_UNDO_DEPTH)
        self._prompt = [list(self.prompt_ids)] if takes_prompt(self._current) else []

    def _fresh(self) -> Any:
        original = self._target if self.prepared is None else self.prepared
        if hasattr(original, "clone"):
            return original.clone()
        shared = [value for value in getattr(original, "__dict__", {}).values() if _is_heavy(value)]
        return copy.deepcopy(original, {id(value): value for value in (*shared, self.vocabulary.tokenizer)})

    @classmethod
    def apply(cls, logits: torch.Tensor, rows: Sequence[DenseRow]) -> None:
        for values, (processor, history) in zip(logits, rows, strict=True):
            processor.call(history, values)

    def call(self, history: History, logits: torch.Tensor) -> None:
        self._called = _snapshot(self._current)
        result = self._called(*self._prompt, history.output_ids[:], logits)
        if result is not None and result is not logits:
            logits.copy_(result.reshape(logits.shape))

    def accept(self, token_id: int) -> None:
        self._earlier.append(self._current)
        if self._called is not None:
            self._current, self._called = self._called, None

    def rollback(self, count: int) -> None:
        self._called = None
        if count > len(self._earlier):
            self._earlier.clear()
            self._current = self._fresh()
            return
        for _ in range(count):
            self._current = self._earlier.pop()


class _FromClass(_FromCallable):
    @classmethod
    def prepare(cls, config: Any, vocabulary: Vocabulary) -> Any:
        arguments = dict(config) | cls._fixed
        if "tokenizer" in inspect.signature(cls._target).parameters and "tokenizer" not in arguments:
            arguments["tokenizer"] = required_tokenizer(vocabulary)
        return cls._target(**arguments)


def _is_heavy(value: Any) -> bool:
    """Whether it is a tokenizer or a model, which sequences share."""
    return hasattr(value, "get_vocab") or hasattr(value, "state_dict")


def _snapshot(function: Any) -> Any:
    """A copy with attributes, lists, dicts and sets of its own. Anything deeper is shared."""
    duplicate = copy.copy(function)
    if duplicate is not function and hasattr(duplicate, "__dict__"):
        state = vars(duplicate)
        state |= {name: value.copy() for name, value in state.items() if isinstance(value, list | dict | set | deque)}
    return duplicate
