"""Logits processors written once, and an exact fused sampler, for engines that batch many requests."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from logitsmith.contracts import (
        ByteTokenizer,
        DenseProcessor,
        DenseRow,
        DrawnToken,
        Edits,
        History,
        Processor,
        TokenDetail,
        Vocabulary,
    )
    from logitsmith.engine import LLM, Choice, Delta, Result
    from logitsmith.params import InvalidRequest, SamplingParams
    from logitsmith.sampler import Processed, Sampler, Snapshot, Step, Verified

__all__ = [
    "LLM",
    "ByteTokenizer",
    "Choice",
    "Delta",
    "DenseProcessor",
    "DenseRow",
    "DrawnToken",
    "Edits",
    "History",
    "InvalidRequest",
    "Processed",
    "Processor",
    "Result",
    "Sampler",
    "SamplingParams",
    "Snapshot",
    "Step",
    "TokenDetail",
    "Verified",
    "Vocabulary",
]

# Names load on first use, so that a front end or `--help` pays for neither torch nor transformers.
_HOMES = {
    "LLM": "engine",
    "Choice": "engine",
    "Delta": "engine",
    "InvalidRequest": "params",
    "Processed": "sampler",
    "Result": "engine",
    "Sampler": "sampler",
    "SamplingParams": "params",
    "Snapshot": "sampler",
    "Step": "sampler",
    "Verified": "sampler",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'logitsmith' has no attribute {name!r}")
    return getattr(importlib.import_module(f"logitsmith.{_HOMES.get(name, 'contracts')}"), name)


def __dir__() -> list[str]:
    return list(__all__)
