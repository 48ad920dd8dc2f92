"""The built-in processors, one to a module. A module offers its class as `PROCESSOR`."""

import importlib
import pkgutil
from functools import cache

from logitsmith.contracts import Processor


@cache
def built_ins() -> tuple[type[Processor], ...]:
    modules = (importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__))
    return tuple(module.PROCESSOR for module in modules if hasattr(module, "PROCESSOR"))
