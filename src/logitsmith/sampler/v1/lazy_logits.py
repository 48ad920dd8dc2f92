"""Logits that are made only if someone reads them.

A batch processor does not say which rows it wants, but one with nothing to do returns its argument untouched. Handing
it a lazy tensor lets such a step stay on the fast path.
"""

from collections.abc import Callable
from typing import Any, Self

import torch

_METADATA = {
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")),
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "__len__")),
}


class LazyLogits(torch.Tensor):
    """A float32 tensor with no storage. Every operation on it runs on `make()`'s result, which is then `made`."""

    made: torch.Tensor | None
    make: Callable[[], torch.Tensor]

    def __new__(cls, like: torch.Tensor, make: Callable[[], torch.Tensor]) -> Self:
        wrapper = torch.Tensor._make_wrapper_subclass  # noqa: SLF001
        self = wrapper(cls, like.shape, dtype=torch.float32, device=like.device)
        self.made, self.make = None, make
        return self

    def __init__(self, like: torch.Tensor, make: Callable[[], torch.Tensor]) -> None:
        pass

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():  # noqa: SLF001
                return func(*args, **(kwargs or {}))
        return func(*_real(args), **_real(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return func(*_real(args), **_real(kwargs or {}))


class LazyLogitsLender:
    """Lends one `LazyLogits` step after step, since making a tensor costs more than the rest of an idle step."""

    def __init__(self) -> None:
        self._tensor: LazyLogits | None = None
        self._rows = 0

    def lend(self, like: torch.Tensor, make: Callable[[], torch.Tensor]) -> LazyLogits:
        if self._tensor is None or self._rows != like.shape[0]:
            self._tensor, self._rows = LazyLogits(like, make), like.shape[0]
        self._tensor.make = make
        return self._tensor

    def take_back(self) -> None:
        """Let go of the step's logits."""
        if self._tensor is not None:
            self._tensor.make = _expired
            if self._tensor.made is not None:
                self._tensor = None


def _expired() -> torch.Tensor:
    raise RuntimeError("the logits of an earlier step cannot be read")


def _real(value: Any) -> Any:
    if isinstance(value, LazyLogits):
        if value.made is None:
            value.made = value.make()
        return value.made
    if type(value) in (list, tuple):
        return type(value)(map(_real, value))
    return {name: _real(item) for name, item in value.items()} if type(value) is dict else value
