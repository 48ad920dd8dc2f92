"""logitsmith inside vLLM. Nothing here takes effect until vLLM is given one of the two classes."""

from typing import TYPE_CHECKING

from logitsmith.hosts.common.optional import lazy_names

if TYPE_CHECKING:
    from logitsmith.hosts.vllm.plugin.processors import Processors
    from logitsmith.hosts.vllm.searching.caller import search
    from logitsmith.hosts.vllm.worker.worker import Worker

__all__ = ["Processors", "Worker", "search"]
_HOMES = {"Processors": "plugin.processors", "Worker": "worker.worker", "search": "searching.caller"}
# On first use, since vLLM's front end loads `Processors` and must not import the worker with it.
__getattr__ = lazy_names(__name__, _HOMES, "vllm", "pip install vllm")
