"""Runs plug-ins that were written for vLLM's V1 interface, whichever interface vLLM now has."""

import importlib
import sys
from types import ModuleType
from typing import Any

import pydantic
import torch

from logitsmith import batch
from logitsmith.params import SamplingParams
from logitsmith.params.hosted import HostedParams
from logitsmith.registry import loading

V1_MODULE = "vllm.v1.sample.logits_processor"


class WithVllmParams(HostedParams):
    """Our parameters, carrying vLLM's own for the plug-ins that expect those."""

    vllm_params: Any = pydantic.Field(None, exclude=True)


def optional_module(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        return None


def install_alias() -> None:
    """Stand in for the V1 module and its submodules, if this vLLM lacks them."""
    if optional_module(V1_MODULE):
        return
    alias = ModuleType(V1_MODULE)
    vars(alias).update({name: getattr(batch, name) for name in batch.__all__}, __path__=[])
    vars(alias).update(interface=alias, builtin=alias)
    sys.modules.update(dict.fromkeys([V1_MODULE, f"{V1_MODULE}.interface", f"{V1_MODULE}.builtin"], alias))
    parent, _, name = V1_MODULE.rpartition(".")
    setattr(importlib.import_module(parent), name, alias)


def load_plug_in(entry: Any) -> type | None:
    """The class that a `processors` entry names, if it follows the rows of a batch itself."""
    if isinstance(entry, str) and "?" not in entry:
        try:
            entry = loading.find(entry)
        except (Exception, SystemExit) as error:
            is_removed = isinstance(error, ModuleNotFoundError) and error.name == V1_MODULE
            hint = "; set LOGITSMITH_ALIAS_V1=1 to supply it" if is_removed else ""
            raise ValueError(f"cannot load the processor {entry!r}: {type(error).__name__}: {error}{hint}") from error
    return entry if isinstance(entry, type) and hasattr(entry, "update_state") else None


def as_batch_processor(plug_in: type, vllm_config: Any) -> type[batch.BatchProcessor]:
    """A plug-in as the sampler can drive it. It is still given vLLM's own config, parameters and update types."""
    types: Any = optional_module(V1_MODULE) or batch

    class Wrapper(batch.BatchProcessor):
        def __init__(self, config: Any, device: torch.device, is_pin_memory: bool) -> None:
            self._inner = plug_in(vllm_config, device, is_pin_memory)

        def is_argmax_invariant(self) -> bool:
            return bool(self._inner.is_argmax_invariant())

        def update_state(self, batch_update: batch.BatchUpdate | None) -> None:
            self._inner.update_state(batch_update and restated(batch_update))

        def apply(self, logits: torch.Tensor) -> torch.Tensor:
            # Slicing makes a lazy tensor real, for a plug-in that hands it to kernels of its own.
            return self._inner.apply(logits[:])  # type: ignore[no-any-return]

    def restated(update: batch.BatchUpdate) -> Any:
        added = [(row, _vllm_params(params), prompt, output) for row, params, prompt, output in update.added]
        moved = [(source, target, types.MoveDirectionality[way.name]) for source, target, way in update.moved]
        return types.BatchUpdate(batch_size=update.batch_size, removed=update.removed, added=added, moved=moved)

    return type(plug_in.__name__, (Wrapper,), {})


def _vllm_params(params: SamplingParams) -> Any:
    """The sampler shows a request that has failed as a plain one, which carries no parameters of vLLM's."""
    if isinstance(params, WithVllmParams):
        return params.vllm_params
    return importlib.import_module("vllm").SamplingParams()
