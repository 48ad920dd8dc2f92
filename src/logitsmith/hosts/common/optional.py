"""Loads an adapter's names on first use, so that its package can be imported where its host is not installed."""

import importlib
import importlib.util
from collections.abc import Callable, Mapping
from typing import Any


def lazy_names(package: str, homes: Mapping[str, str], host: str, install: str) -> Callable[[str], Any]:
    """A `__getattr__` for `package`. `homes` has each name's submodule, and `host` is the module that they import."""

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        if importlib.util.find_spec(host) is None:
            raise ModuleNotFoundError(f"{package}.{name} needs {host}: {install}", name=host)
        return getattr(importlib.import_module(f"{package}.{homes[name]}"), name)

    return load
