"""Logits that are made only if someone reads them.

A batch processor does not say which rows it wants, but one with nothing to do returns its argument untouched. Handing
it this stand-in lets such a step stay on the fast path.
"""

from collections.abc import Callable
from typing import Any, Self

import torch

_METADATA = {
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")),
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "__len__")),
}


class DeferredLogits(torch.Tensor):
    """A float32 tensor with no storage. Every operation on it runs on `make()`'s result, which is then `made`."""

    made: torch.Tensor | None
    _make: Callable[[], torch.Tensor]

    def __new__(cls, like: torch.Tensor, make: Callable[[], torch.Tensor]) -> Self:
        self = torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=torch.float32, device=like.device)
        self.made, self._make = None, make
        return self

    def __init__(self, like: torch.Tensor, make: Callable[[], torch.Tensor]) -> None:
        pass

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        return func(*_real(args), **_real(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return func(*_real(args), **_real(kwargs or {}))


class StandIn:
    """Lends one `DeferredLogits` step after step, since making a tensor costs more than the rest of an idle step."""

    def __init__(self) -> None:
        self._tensor: DeferredLogits | None = None
        self._rows = 0

    def lend(self, like: torch.Tensor, make: Callable[[], torch.Tensor]) -> DeferredLogits:
        if self._tensor is None or self._rows != like.shape[0]:
            self._tensor, self._rows = DeferredLogits(like, make), like.shape[0]
        self._tensor._make = make
        return self._tensor

    def take_back(self) -> None:
        """Let go of the step's logits."""
        if self._tensor is not None:
            self._tensor._make = _expired
            if self._tensor.made is not None:
                self._tensor = None


def _expired() -> torch.Tensor:
    raise RuntimeError("the logits of an earlier step cannot be read")


def _real(value: Any) -> Any:
    if isinstance(value, DeferredLogits):
        if value.made is None:
            value.made = value._make()
        return value.made
    if type(value) in (list, tuple):
        return type(value)(map(_real, value))
    return {name: _real(item) for name, item in value.items()} if type(value) is dict else value
