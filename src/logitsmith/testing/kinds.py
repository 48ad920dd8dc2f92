"""Makes a class that a sampler can register out of any kind of processor."""

import re
from typing import Any

from logitsmith.batch import BatchProcessor, from_callable, from_transformers
from logitsmith.batch.wrappers.transformers.classes import defines_call, is_from_transformers
from logitsmith.contracts import Processor
from logitsmith.processors import BUILT_INS
from logitsmith.registry import loading


def registrable(given: Any) -> Any:
    """`given` is a processor of any kind, a string that names one, or the name of a built-in."""
    if not isinstance(given, str):
        return _wrapped(given) if _needs_wrapping(given) else loading.load(given)
    if built_ins := [each for each in BUILT_INS if each.name == given]:
        return built_ins[0]
    try:
        return loading.load(given)
    except ValueError as error:
        target, _, settings = given.partition("?")
        if error.__cause__ or not _needs_wrapping(found := loading.find(target)):  # with a cause, the import failed
            raise
    if settings:
        raise ValueError(f"{target!r} takes no settings: give its arguments in the config")
    return _wrapped(found)


def is_users(processor: type, method: str) -> bool:
    """Whether the user wrote the method, rather than a base class or a wrapper of ours."""
    return not str(getattr(getattr(processor, method), "__module__", "")).startswith("logitsmith.")


def _needs_wrapping(found: Any) -> bool:
    kind = found if isinstance(found, type) else type(found)
    if issubclass(kind, Processor | BatchProcessor) or hasattr(kind, "update_state"):
        return False
    return defines_call(found) is not None


def _wrapped(found: Any) -> Any:
    name = re.sub(r"\W", "", getattr(found, "__name__", type(found).__name__), flags=re.ASCII)[:64] or "callable"
    wrap: Any = from_transformers if is_from_transformers(found) else from_callable
    try:
        return wrap(found, name=name)
    except TypeError as error:  # the caller's mistake, like a config that is refused
        raise ValueError(str(error)) from error
