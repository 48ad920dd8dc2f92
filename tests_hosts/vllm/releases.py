"""Makes this process one of three vLLMs. Nothing may import vLLM before `select`."""

import importlib.util
import os
import sys
from pathlib import Path

HOSTS = {
    "v1": "0.32's CPU build, with the V1 runner",
    "v2": "0.32's CPU build, with the V2 runner under Triton's interpreter",
    "latest": "the official 0.35 wheel, with its V2 runner under Triton's interpreter and 0.32's CPU kernels",
}
ROOT, UNPACKED = Path(__file__).parents[2], Path(sys.prefix)


def select(host):
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CPU_OMP_THREADS_BIND="nobind", OMP_NUM_THREADS="1")
    os.environ.update(VLLM_TARGET_DEVICE="cpu", TORCHDYNAMO_DISABLE="1", PYTHONPATH=str(ROOT))
    if host == "latest":
        _put_the_official_wheel_first()
    (_register_kernels_once if host == "v1" else _interpret_triton)()


def _register_kernels_once():
    """Each new engine would do it again, by a scan of every module, which raises once llvmlite is among them."""
    platform = type(importlib.import_module("vllm.platforms").current_platform)
    platform.register_triton_kernel_overrides()
    platform.register_triton_kernel_overrides = staticmethod(lambda: None)


def _put_the_official_wheel_first():
    import torch

    variant = "_C_AVX512" if torch.cpu._is_avx512_supported() else "_C_AVX2"
    torch.ops.load_library(Path(importlib.util.find_spec("vllm").origin).with_name(f"{variant}.abi3.so"))
    sys.path.insert(0, str(UNPACKED / "latest"))
    os.environ["PYTHONPATH"] += os.pathsep + sys.path[0]


def _interpret_triton():
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    # A CPU build would insist on Triton's CPU back end.
    importlib.import_module("vllm.platforms").vllm_version_matches_substr = lambda _: False
    importlib.import_module("vllm.v1.worker.cpu.shm")
    importlib.import_module("vllm.v1.sample.ops.topk_topp_sampler").HAS_TRITON = False
