"""Puts the alias's modules where `import` finds them."""

import importlib
import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import Any

from logitsmith.batch import engine_config
from logitsmith.batch.alias import helpers, interface
from logitsmith.batch.compat import process_dict_updates
from logitsmith.batch.protocol import BatchUpdate, MoveDirectionality
from logitsmith.batch.vllm_types import V1_MODULE

_ORIGIN = "logitsmith's alias"
_OLD_TOKENIZERS = "vllm.transformers_utils.tokenizer"

_V1_NAMES = {
    "LogitsProcessor": interface.LogitsProcessor,
    "AdapterLogitsProcessor": interface.AdapterLogitsProcessor,
    "RequestLogitsProcessor": interface.RequestLogitsProcessor,
    "BatchUpdate": BatchUpdate,
    "MoveDirectionality": MoveDirectionality,
    "AddedRequest": tuple[int, Any, list[int] | None, list[int]],
    "MovedRequest": tuple[int, int, MoveDirectionality],
    "RemovedRequest": int,
    "process_dict_updates": process_dict_updates,
    "LOGITSPROCS_GROUP": "vllm.logits_processors",
}
_TOKENIZER_NAMES = {
    **dict.fromkeys(("get_tokenizer", "cached_get_tokenizer"), helpers.get_tokenizer),
    **dict.fromkeys(("cached_tokenizer_from_config", "init_tokenizer_from_configs"), helpers.tokenizer_from_config),
    **dict.fromkeys(("TokenizerLike", "AnyTokenizer"), Any),
}
_RANKS = {"get_tensor_model_parallel_rank": lambda: 0, "get_tensor_model_parallel_world_size": lambda: 1}

# What newer releases of vLLM have dropped.
_V1_MODULES: dict[str, dict[str, Any]] = {
    **{V1_MODULE + part: _V1_NAMES for part in ("", ".interface", ".builtin", ".state")},
    "vllm.logits_process": {"LogitsProcessor": interface.RequestLogitsProcessor},
}
_OTHER_MODULES: dict[str, dict[str, Any]] = {
    "vllm": {"SamplingParams": interface.SamplingParams, "LLM": helpers.LLM, "__version__": "0.32.0+logitsmith"},
    "vllm.config": {"VllmConfig": engine_config.VllmConfig, "ModelConfig": engine_config.ModelConfig},
    "vllm.distributed": _RANKS,
    "vllm.distributed.parallel_state": _RANKS,
    "vllm.exceptions": {"VLLMValidationError": helpers.VLLMValidationError},
    "vllm.logger": {"init_logger": helpers.Logger, "logger": helpers.Logger("vllm")},
    "vllm.sampling_params": {"SamplingParams": interface.SamplingParams},
    "vllm.tokenizers": _TOKENIZER_NAMES,
    _OLD_TOKENIZERS: _TOKENIZER_NAMES,
    "vllm.utils.torch_utils": {"async_tensor_h2d": helpers.async_tensor_h2d},
}


def alias_vllm() -> None:
    """Let files that were written for vLLM's V1 logits-processor interface be imported. Call it before importing one.

    With no vLLM installed, `vllm` becomes a small stand-in for the rest of this process. A real vLLM keeps all its
    modules, and only gets back those of the V1 interface that it has dropped.
    """
    if not _has_vllm():
        sys.modules.pop("vllm", None)
        modules = _OTHER_MODULES | _V1_MODULES
    else:
        modules = {} if _exists(V1_MODULE) else {name: _V1_MODULES[name] for name in _V1_MODULES if not _exists(name)}
        if not _exists(_OLD_TOKENIZERS) and _exists("vllm.tokenizers"):
            loaders = vars(importlib.import_module("vllm.tokenizers"))
            modules[_OLD_TOKENIZERS] = {name: loaders[name] for name in _TOKENIZER_NAMES if name in loaders}
    for name, members in modules.items():
        vars(_module(name)).update(members)


def is_standing_in() -> bool:
    """Whether `vllm` is the alias, and not vLLM."""
    return getattr(getattr(sys.modules.get("vllm"), "__spec__", None), "origin", None) == _ORIGIN


def _has_vllm() -> bool:
    """A mere folder named vllm on the path, such as a checkout's, is a namespace package, which has no origin."""
    try:
        spec = importlib.util.find_spec("vllm")
    except ValueError:  # someone else's stand-in, which has no spec
        return True
    return spec is not None and spec.origin is not None


def _exists(name: str) -> bool:
    parent = name.rpartition(".")[0]
    if sys.modules.get(name) is not None:
        return True
    if parent and not (_exists(parent) and hasattr(importlib.import_module(parent), "__path__")):
        return False
    return importlib.util.find_spec(name) is not None


def _module(name: str) -> ModuleType:
    """The module, made if need be. It has a spec, since `find_spec` raises for an imported module that lacks one."""
    parent, _, child = name.rpartition(".")
    if sys.modules.get(name) is not None or (parent and _exists(name)):
        return importlib.import_module(name)
    spec = importlib.machinery.ModuleSpec(name, None, origin=_ORIGIN, is_package=True)
    module = importlib.util.module_from_spec(spec)
    if parent:
        setattr(_module(parent), child, module)
    sys.modules[name] = module
    return module
