"""Runs plug-ins that were written for vLLM's V1 interface, whichever interface vLLM now has."""

import importlib
from types import ModuleType
from typing import Any

import pydantic
import torch

from logitsmith import batch
from logitsmith.batch.alias.install import is_standing_in
from logitsmith.batch.vllm_types import V1_MODULE as V1_MODULE
from logitsmith.batch.vllm_types import vllm_update
from logitsmith.params import SamplingParams
from logitsmith.params.hosted import HostedParams
from logitsmith.registry import loading


class WithVllmParams(HostedParams):
    """Our parameters, carrying vLLM's own for the plug-ins that expect those."""

    vllm_params: Any = pydantic.Field(None, exclude=True)


def optional_module(name: str) -> ModuleType | None:
    """A module of vLLM's, if this release has it."""
    if is_standing_in():
        raise ModuleNotFoundError(
            "logitsmith.hosts.vllm runs inside vLLM, not its alias: pip install vllm", name="vllm"
        )
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        return None


def load_plug_in(entry: Any) -> type | None:
    """The class that a `processors` entry names, if it follows the rows of a batch itself."""
    if isinstance(entry, str) and "?" not in entry:
        try:
            entry = loading.find(entry)
        except (Exception, SystemExit) as error:
            raise loading.load_error(f"the processor {entry!r}", error) from error
    return entry if isinstance(entry, type) and hasattr(entry, "update_state") else None


def as_batch_processor(plug_in: type, vllm_config: Any) -> type[batch.BatchProcessor]:
    """A plug-in as the sampler can drive it. It is still given vLLM's own config, parameters and update types."""
    optional_module(V1_MODULE)  # for its update types, which a plug-in may import only once it runs

    class Wrapper(batch.BatchProcessor):
        def __init__(self, config: Any, device: torch.device, is_pin_memory: bool) -> None:
            self._inner = plug_in(vllm_config, device, is_pin_memory)

        def is_argmax_invariant(self) -> bool:
            return bool(self._inner.is_argmax_invariant())

        def update_state(self, batch_update: batch.BatchUpdate | None) -> None:
            self._inner.update_state(batch_update and vllm_update(batch_update, _vllm_params))

        def apply(self, logits: torch.Tensor) -> torch.Tensor:
            # Slicing makes a lazy tensor real, for a plug-in that hands it to kernels of its own.
            return self._inner.apply(logits[:])  # type: ignore[no-any-return]

    return type(plug_in.__name__, (Wrapper,), {})


def _vllm_params(params: SamplingParams) -> Any:
    """The sampler shows a request that has failed as a plain one, which carries no parameters of vLLM's."""
    if isinstance(params, WithVllmParams):
        return params.vllm_params
    return importlib.import_module("vllm").SamplingParams()
