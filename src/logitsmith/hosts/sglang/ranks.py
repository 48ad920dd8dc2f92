"""Keeps the ranks that sample the same rows in step. Each has its own scheduler, and feeds its own tokens back."""

from typing import Any

import torch
import torch.distributed as dist

from logitsmith.hosts.sglang.requests import ProcessorStop, SglangRequest, fault

_FAILED = -1


class Ranks:
    def __init__(self, sglang_sampler: Any) -> None:
        groups = (sglang_sampler.tp_sync_group, sglang_sampler.cp_sync_group)
        self._groups = [group for group in groups if group is not None and dist.get_world_size(group) > 1]

    def agree(self, requests: dict[int, SglangRequest], tokens: dict[int, int], filler: int, device: Any) -> None:
        """Fail, on every rank, each row whose token or ending is not the same on all of them."""
        if not self._groups or not requests:
            return
        own = [_outcome(request, tokens[row]) for row, request in requests.items()]
        extremes = torch.tensor([own, [-outcome for outcome in own]], device=device)
        for group in self._groups:
            dist.all_reduce(extremes, dist.ReduceOp.MIN, group)
        for row, outcome, least, negated_most in zip(requests, own, *extremes.tolist(), strict=True):
            if outcome != _FAILED and least != -negated_most:
                differ = "the ranks drew different tokens: a processor's only randomness may be history.random()"
                requests[row].ending = fault("it failed on another rank" if least == _FAILED else differ)
                tokens[row] = filler


def _outcome(request: SglangRequest, token: int) -> int:
    """One number for a row's token and whether a processor stopped it there."""
    if request.ending is None:
        return 2 * token
    return 2 * token + 1 if isinstance(request.ending, ProcessorStop) else _FAILED
