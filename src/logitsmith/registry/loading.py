"""Finds processor classes: from an operator's strings, and from the entry points of installed packages."""

import importlib
import importlib.util
import io
import os
import sys
from collections.abc import Iterable, Mapping
from functools import reduce
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

import pydantic

from logitsmith.batch import BatchProcessor
from logitsmith.batch.alias.hints import V2_ONLY, import_hint
from logitsmith.batch.alias.install import alias_vllm
from logitsmith.batch.vllm_types import derives_from_vllm
from logitsmith.contracts import Processor
from logitsmith.files import BAD_BYTE, as_text
from logitsmith.params.types import parse_json

GROUP = "logitsmith.processors"
_ALIAS_VARIABLE = "LOGITSMITH_ALIAS_V1"


def installed() -> list[Any]:
    """The classes that installed packages offer, in order of entry-point name, so that every machine agrees."""
    return [_entry_point(found) for found in sorted(metadata.entry_points(group=GROUP), key=lambda found: found.name)]


def as_list(processors: Any) -> list[Any]:
    """A lone class or string is a list of one, and None is an empty one."""
    if processors is None:
        return []
    if isinstance(processors, Mapping):
        raise TypeError(
            "processors must be classes or strings that name them; a request's configs go in its parameters"
        )
    return list(processors) if isinstance(processors, Iterable) and not isinstance(processors, str) else [processors]


def load(given: Any) -> Any:
    """A class as it is, or the one that a string names.

    A string is `module:Class`, `file.py:Class` or an entry point's name. Settings may follow, as in
    `?always&key=env:KEY&strength=2`. Errors never quote them.
    """
    if not isinstance(given, str):
        return _checked(given, repr(given))
    target, _, query = given.partition("?")
    try:
        _alias_if_asked()
        found = find(target)
    except (Exception, SystemExit) as error:  # a script that exits when imported must not pass for success
        raise load_error(f"the processor {target!r}", error) from error
    processor = _checked(found, repr(target))
    if not query:
        return processor
    if not issubclass(processor, Processor):
        raise ValueError(f"{target!r} is a BatchProcessor, which takes no settings")
    return processor.configure(**_settings(query.split("&"), target))


def _entry_point(found: metadata.EntryPoint) -> Any:
    source = f"the entry point {found.name!r} ({found.value}) of the package {getattr(found.dist, 'name', None)!r}"
    try:
        _alias_if_asked()
        processor = found.load()
    except (Exception, SystemExit) as error:
        raise load_error(source, error) from error
    return _checked(processor, source)


def load_error(source: str, error: BaseException) -> ValueError:
    return ValueError(f"cannot load {source}: {type(error).__name__}: {error}{import_hint(error)}")


def _alias_if_asked() -> None:
    text = os.environ.get(_ALIAS_VARIABLE) or "0"
    try:
        is_asked = pydantic.TypeAdapter(bool).validate_python(text)
    except pydantic.ValidationError:
        raise ValueError(f"{_ALIAS_VARIABLE} must be 1 or 0, got {text!r}") from None
    if is_asked:
        alias_vllm()


def _checked(processor: Any, source: str) -> Any:
    if isinstance(processor, type) and issubclass(processor, Processor | BatchProcessor):
        return processor
    if isinstance(processor, type) and derives_from_vllm(processor):
        return BatchProcessor.register(processor)
    if hasattr(processor, "apply_staged_writes") and not hasattr(processor, "update_state"):
        raise ValueError(f"{source} {V2_ONLY}")
    problem = f"{source} is not a subclass of Processor or BatchProcessor"
    if isinstance(processor, Processor | BatchProcessor) or derives_from_vllm(type(processor)):
        raise ValueError(f"{problem}: give the class, not an instance")
    if hasattr(processor, "update_state"):
        raise ValueError(f"{problem}: import its base class from logitsmith.batch")
    if callable(processor):
        raise ValueError(f"{problem}; logitsmith.batch.from_callable wraps a per-request callable")
    raise ValueError(problem)


def find(target: str) -> Any:
    module, colon, name = target.rpartition(":")
    if colon:
        return reduce(getattr, name.split("."), _from_file(Path(module)) if module.endswith(".py") else _import(module))
    for found in metadata.entry_points(group=GROUP, name=target):
        return found.load()
    raise LookupError("expected module:Class, file.py:Class or the name of an installed plug-in")


def _import(module: str) -> ModuleType:
    """Console scripts leave the working directory off the path. It comes last, so it can shadow nothing."""
    top, here = module.partition(".")[0], os.getcwd()
    is_missing = top not in sys.modules and importlib.util.find_spec(top) is None
    if is_missing and here not in sys.path and (Path(top).is_dir() or Path(f"{top}.py").is_file()):
        sys.path.append(here)
    return importlib.import_module(module)


def _from_file(path: Path) -> ModuleType:
    """Import a file once, under a name that can clash with no package."""
    name = f"<{path.resolve(strict=True)}>"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _settings(pairs: Iterable[str], target: str) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not name.isidentifier() or not (equals or name == "always") or name in settings:
            raise ValueError(f"the settings of {target!r} must be `always` or distinct name=value pairs, joined by &")
        try:
            settings[name] = _flag(text or "true") if name == "always" else _value(text)
        except (OSError, ValueError) as error:
            raise ValueError(f"cannot read the setting {name!r} of {target!r}: {error}") from None
    return settings


def _flag(text: str) -> bool:
    try:
        return pydantic.TypeAdapter(bool).validate_python(_value(text))
    except pydantic.ValidationError:
        raise ValueError("must be true or false") from None


def _value(text: str) -> Any:
    """Text, which pydantic reads as its field's type. `env:` and `file:` keep a secret off the command line."""
    source, _, place = text.partition(":")
    if source == "env" and place:
        if place not in os.environ:
            raise ValueError(f"the environment variable {place} is not set")
        return os.environ[place]
    if source == "file" and place:
        return _text_of(Path(place))
    return parse_json(text) if text.startswith(("[", "{", '"')) else text


def _text_of(path: Path) -> str:
    """The same text however an editor or a shell saved it: a stray byte-order mark would silently change a key."""
    with as_text(io.BytesIO(path.read_bytes()), path) as file:  # read whole, since a secret may come through a pipe
        text = file.read()
    if BAD_BYTE.search(text):
        raise ValueError(f"{path}: is not valid UTF-8")
    return text.replace("\r\n", "\n").rstrip("\n")
