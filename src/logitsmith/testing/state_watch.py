"""Finds the attribute that a method changes though it must be pure. It only explains a fault: a cache is harmless."""

import functools
from collections.abc import Callable
from typing import Any

from logitsmith.contracts import DenseProcessor, Processor
from logitsmith.testing.kinds import is_users


class StateWatch:
    def __init__(self, processor: Any) -> None:
        self.first_change: tuple[str, str] | None = None  # the method and the attribute
        methods: dict[str, Any] = {}
        if processor is not None and issubclass(processor, Processor):
            names = [name for name in ("edit", "observe_token") if is_users(processor, name)]
            methods = {name: self._watching(processor, name) for name in names}
            if issubclass(processor, DenseProcessor) and is_users(processor, "apply"):
                methods["apply"] = staticmethod(self._watching(processor, "apply"))
        self.watched = type(processor.__name__, (processor,), methods) if methods else None

    def _watching(self, processor: type[Processor], name: str) -> Callable[..., Any]:
        method = getattr(processor, name)

        @functools.wraps(method)
        def watched(*arguments: Any) -> Any:
            instances = [row.processor for row in arguments[1]] if name == "apply" else [arguments[0]]
            before = [_state(each) for each in instances]
            result = method(*arguments)
            for each, earlier in zip(instances, before, strict=True):
                for attribute, _ in sorted(_state(each) - earlier):
                    self.first_change = self.first_change or (name, attribute)
            return result

        return watched


def _state(processor: Processor) -> set[tuple[str, str]]:
    return {(name, repr(value)) for name, value in vars(processor).items() if name != "_note"}
