"""Keeps the device memory that our steps need out of vLLM's KV cache."""

from typing import Any

import torch

from logitsmith.hosts.common.frames import host_frames

STEP_BYTES = 256 * 2**20  # the most that a step takes, whatever the batch
_BYTES_PER_LOGIT = 20  # beyond that, for the copies of the whole batch that a batch processor needs
# The methods of vLLM's worker that measure the free memory, and first send requests of their own through our steps.
START_UP = ("determine_available_memory", "compile_or_warm_up_model")


class MemoryReserve:
    """A block that is held while vLLM sizes its KV cache, and freed for the first real step.

    A passing peak would not do: vLLM counts one only during its profile run, where the V1 runner calls no plug-in, and
    only as far as it tops the model's own. Memory that is held is counted in full, by each of its ways of sizing.
    """

    def __init__(self, vllm_config: Any, device: torch.device, *, sees_batches: bool) -> None:
        logits = vllm_config.scheduler_config.max_num_seqs * vllm_config.model_config.get_vocab_size()
        size = STEP_BYTES + (logits * _BYTES_PER_LOGIT if sees_batches else 0)
        self._block = None if device.type == "cpu" else torch.empty(size, dtype=torch.uint8, device=device)

    def release(self) -> None:
        """Call it before each step."""
        if self._block is not None and not any(frame.f_code.co_name in START_UP for frame in host_frames("vllm")):
            self._block = None
