"""Compiles a step's kernels with no GPU, and prints what each needs as JSON.

python -m tests.kernels.gpu.compile_for 90 bfloat16 128256
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from logitsmith.kernels.gpu import check
from logitsmith.kernels.gpu.fused import Fused


def compile_step(capability, dtype, vocab_size):
    """Goes through the real launch code, so the kernels are specialised as they would be on a device."""
    target, kernels = GPUTarget("cuda", capability, 32), []
    driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    JITFunction.__getitem__ = lambda kernel, grid: (
        lambda *args, **options: kernels.append(kernel.run(*args, grid=grid, warmup=True, **options))
    )
    state, rows = check._probes(vocab_size, np.random.default_rng(0))
    fused = Fused(vocab_size, torch.device("cpu"))
    outcome = fused.sample(torch.zeros(len(rows.slots), vocab_size, dtype=dtype), state, rows)
    fused.advance(rows.slots, outcome.tokens)
    return kernels


def needs(kernel):
    """Spilled registers would show as stack or local memory."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    used = {name: int(value) for name, value in re.findall(r"([A-Z]+):(\d+)", report)}
    return {
        "target": re.search(r"\.target (sm_\d+)", kernel.asm["ptx"])[1],
        "registers": used["REG"],
        "spilled": used["STACK"] + used["LOCAL"],
        "shared": used["SHARED"] + kernel.metadata.shared,
        "scratch": kernel.metadata.global_scratch_size,
        "wide_loads": len(re.findall(r"ld\.global\S*\.v4", kernel.asm["ptx"])),
    }


if __name__ == "__main__":
    compiled = compile_step(int(sys.argv[1]), getattr(torch, sys.argv[2]), int(sys.argv[3]))
    print(json.dumps({kernel.name: needs(kernel) for kernel in compiled}))
