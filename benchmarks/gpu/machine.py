"""Names the device and the versions, or says what the machine lacks."""

import importlib.metadata
import importlib.util
import os
import platform
import sys

from benchmarks.gpu.events import emit

_NEEDED = ("hypothesis", "numba", "numpy", "pydantic", "pytest", "scipy", "torch", "transformers", "triton")


def describe() -> dict[str, str]:
    import torch

    from logitsmith.bench.cells import machine

    device = "none, only Triton's interpreter"
    if os.environ.get("TRITON_INTERPRET") != "1":
        if not torch.cuda.is_available():
            sys.exit(f"torch {torch.__version__} sees no CUDA device. To rehearse on the CPU, set TRITON_INTERPRET=1.")
        own = torch.cuda.get_device_properties(0)
        device = f"{own.name}, sm_{own.major}{own.minor}, {own.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"
    others = "".join(f", {name} {importlib.metadata.version(name)}" for name in ("triton", "numpy"))
    return {"Device": device, "Host": f"{machine()}{others}, Python {platform.python_version()}"}


if __name__ == "__main__":
    if missing := [name for name in _NEEDED if importlib.util.find_spec(name) is None]:
        sys.exit(f"Packages are missing: pip install {' '.join(missing)}")
    emit("planned", count=1)
    emit("passed", name="machine", facts=describe())
