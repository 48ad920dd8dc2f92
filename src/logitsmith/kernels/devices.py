"""Chooses the kernels for a device."""

import importlib.util
from typing import cast

import torch

from logitsmith.kernels.backend import Backend
from logitsmith.params.errors import first_line

_BACKENDS = {
    "cpu": ("cpu.backend", "CpuBackend"),
    "portable": ("portable", "PortableBackend"),
    "triton": ("gpu.backend", "TritonBackend"),
}


def usable_device(device: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises each for some missing back end
        raise ValueError(f"device: cannot use {str(device)!r}: {first_line(error)}") from error


def make_backend(name: str | None, device: torch.device) -> Backend:
    name = name or ("cpu" if device.type == "cpu" else "portable")
    if name not in _BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(_BACKENDS)}, got {name!r}")
    if name == "cpu" and device.type != "cpu":
        raise ValueError(f"the 'cpu' back end cannot run on {device}")
    if name == "triton":
        _check_triton(device)
    module, backend = _BACKENDS[name]
    return cast(Backend, getattr(importlib.import_module(f"logitsmith.kernels.{module}"), backend)())


def _check_triton(device: torch.device) -> None:
    if importlib.util.find_spec("triton") is None:
        raise ImportError("the 'triton' back end needs Triton: pip install triton")
    from logitsmith.kernels.gpu.backend import runs_on

    if not runs_on(device):
        needs = "it needs a CUDA device, or the CPU with TRITON_INTERPRET=1"
        raise ValueError(f"the 'triton' back end cannot run on {device}: {needs}")
