"""logitsmith inside vLLM. Nothing here takes effect until vLLM is given one of the two classes."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from logitsmith.hosts.vllm.plugin.processors import Processors
    from logitsmith.hosts.vllm.searching.caller import search
    from logitsmith.hosts.vllm.worker.worker import Worker

__all__ = ["Processors", "Worker", "search"]
_HOMES = {"Processors": "plugin.processors", "Worker": "worker.worker", "search": "searching.caller"}


def __getattr__(name: str) -> Any:
    # On first use, since vLLM's front end loads `Processors` and must not import the worker with it.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if importlib.util.find_spec("vllm") is None:
        raise ModuleNotFoundError(f"{__name__}.{name} runs inside vLLM: pip install vllm", name="vllm")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
