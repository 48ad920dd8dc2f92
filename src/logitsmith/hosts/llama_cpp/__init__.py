"""logitsmith inside llama-cpp-python."""

from typing import TYPE_CHECKING

from logitsmith.hosts.common.optional import lazy_names

if TYPE_CHECKING:
    from logitsmith.hosts.llama_cpp.llama import Llama

__all__ = ["Llama"]
__getattr__ = lazy_names(__name__, {"Llama": "llama"}, "llama_cpp", "pip install llama-cpp-python")
