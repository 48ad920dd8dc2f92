"""Makes the stand-in importable as `vllm` for a while, and starts an engine in it."""

import contextlib
import functools
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.hosts import parts
from tests.hosts.fake_vllm import api, runner_v1, runner_v2, worker

_PLUG_IN, _STOCK_WORKER = "logitsmith.hosts.vllm:Processors", "vllm.v1.worker.cpu_worker.CPUWorker"
_ROUTES = {
    "stock": {"plug_ins": [], "worker_cls": _STOCK_WORKER},
    "Processors": {"plug_ins": [_PLUG_IN], "worker_cls": _STOCK_WORKER},
    "Worker": {"plug_ins": [_PLUG_IN], "worker_cls": "logitsmith.hosts.vllm.Worker"},
    "Worker alone": {"plug_ins": [], "worker_cls": "logitsmith.hosts.vllm.Worker"},
}
_tokenizer = functools.cache(parts.tokenizer_with_end)

_MODULES = {
    "vllm.distributed.parallel_state": {"model_parallel_is_initialized": lambda: False},
    "vllm.exceptions": {"VLLMValidationError": api.VLLMValidationError},
    "vllm.platforms": {"current_platform": SimpleNamespace(is_cpu=lambda: True, is_cuda_alike=lambda: False)},
    "vllm.tokenizers": {"cached_tokenizer_from_config": lambda model_config: _tokenizer()},
    "vllm.v1.outputs": {"LogprobsTensors": api.LogprobsTensors, "SamplerOutput": api.SamplerOutput},
    "vllm.v1.sample.sampler": {"Sampler": runner_v1.Sampler},
    "vllm.v1.worker.cpu_worker": {"CPUWorker": worker.CPUWorker},
    "vllm.v1.worker.gpu.sample.logits_processor": {"LogitsProcessor": api.V2LogitsProcessor},
    "vllm.v1.worker.gpu.sample.sampler": {"Sampler": runner_v2.Sampler},
}
_V1_INTERFACE = {
    "vllm.v1.sample.logits_processor": {
        "LogitsProcessor": api.V1LogitsProcessor,
        "BatchUpdate": api.BatchUpdate,
        "MoveDirectionality": api.MoveDirectionality,
    }
}
# Packages that keep what they find of vLLM when they are imported.
_BOUND_TO_VLLM = ("vllm", "logitsmith.hosts.vllm", "tests.hosts.old_plug_in")


@contextlib.contextmanager
def running(route, runner, settings=None, *, has_v1=True, **options):
    """An engine with the test processors loaded. With `has_v1` off, this vLLM has lost the V1 interface."""
    with installed(has_v1=has_v1) as vllm:
        yield vllm.LLM(config_for(route, runner, settings, **options), _tokenizer())


def installed(*, has_v1=True):
    return _installed(_MODULES | (_V1_INTERFACE if has_v1 else {}))


def config_for(route, runner, settings=None, *, is_async=False, drafts=0, logprobs_mode="raw_logprobs", device="cpu"):
    settings = {"processors": parts.PROCESSORS} | (settings or {})
    options = {"runner": runner, "is_async": is_async, "drafts": drafts, "logprobs_mode": logprobs_mode}
    return api.VllmConfig(settings, **_ROUTES[route], **options, device=torch.device(device))


@contextlib.contextmanager
def _installed(modules):
    earlier = _unregister_all()
    try:
        front_end = Path(__file__).with_name("front_end.py")
        spec = importlib.util.spec_from_file_location("vllm", front_end, submodule_search_locations=[])
        spec.loader.exec_module(_register("vllm", importlib.util.module_from_spec(spec)))
        for name, members in modules.items():
            vars(_package(name)).update(members)
        yield sys.modules["vllm"]
    finally:
        _unregister_all()
        for name, module in earlier.items():
            _register(name, module)


def _package(name):
    if name not in sys.modules:
        _package(name.rpartition(".")[0])
        _register(name, importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None, is_package=True)))
    return sys.modules[name]


def _register(name, module):
    parent, _, child = name.rpartition(".")
    sys.modules[name] = module
    if parent in sys.modules:
        setattr(sys.modules[parent], child, module)
    return module


def _unregister_all():
    """Returns the modules taken out. A package that stays loses its attribute too, which `from` would find."""
    prefixes = tuple(f"{name}." for name in _BOUND_TO_VLLM)
    taken = {name: sys.modules.pop(name) for name in list(sys.modules) if f"{name}.".startswith(prefixes)}
    for parent, _, child in (name.rpartition(".") for name in taken):
        if parent in sys.modules:
            vars(sys.modules[parent]).pop(child, None)
    return taken
