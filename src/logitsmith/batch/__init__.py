"""The batch-level protocol, shaped as vLLM's V1 interface, with helpers that make updates and that apply them."""

from logitsmith.batch.alias.install import alias_vllm
from logitsmith.batch.compat import AdapterLogitsProcessor, LogitsProcessor, process_dict_updates
from logitsmith.batch.persistent import PersistentBatch
from logitsmith.batch.protocol import BatchProcessor, BatchUpdate, MoveDirectionality
from logitsmith.batch.tracker import RowTracker
from logitsmith.batch.wrappers.callables import from_callable
from logitsmith.batch.wrappers.transformers.processors import from_transformers

__all__ = [
    "AdapterLogitsProcessor",
    "BatchProcessor",
    "BatchUpdate",
    "LogitsProcessor",
    "MoveDirectionality",
    "PersistentBatch",
    "RowTracker",
    "alias_vllm",
    "from_callable",
    "from_transformers",
    "process_dict_updates",
]
