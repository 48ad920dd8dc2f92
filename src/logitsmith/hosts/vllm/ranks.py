"""The ranks that sample the same rows. vLLM shares no token between them, and trusts each to draw the same."""

import importlib
from typing import Any

import torch


class Ranks:
    """Every rank must make the same calls in the same order, whatever has failed on it."""

    def __init__(self, vllm_config: Any) -> None:
        state, parallel = importlib.import_module("vllm.distributed.parallel_state"), vllm_config.parallel_config
        getters = []  # and not the groups, which vLLM makes anew when it scales
        # Under batch-sharded sampling each rank has rows of its own, and vLLM does share the tokens.
        if state.model_parallel_is_initialized() and not getattr(parallel, "enable_batch_sharded_sampling", False):
            shares_context = getattr(parallel, "prefill_context_parallel_size", 1) > 1
            getters = [state.get_tp_group, *([state.get_pcp_group] if shares_context else [])]
        self._getters = [getter for getter in getters if getter().world_size > 1]
        self.are_several = bool(self._getters)
        self.is_first = all(getter().is_first_rank for getter in self._getters)  # its tokens are the client's

    def follow_first(self, tokens: torch.Tensor) -> None:
        """Overwrite a tensor with the first rank's. It is queued on the device, and the host does not wait."""
        for getter in self._getters:
            getter().broadcast(tokens, src=0)

    def largest(self, values: list[list[int]]) -> list[list[int]]:
        """Each value's largest on any rank. The hosts wait for each other, but not for a device."""
        tensor = torch.tensor(values, device="cpu")
        for getter in self._getters:
            torch.distributed.all_reduce(tensor, torch.distributed.ReduceOp.MAX, group=getter().cpu_group)
        return tensor.tolist()
