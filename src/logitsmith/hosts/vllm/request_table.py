"""Reads the V2 runner's state for each request index. Tokens lie on the device, so reading them waits for it."""

from typing import Any

import torch


class RequestTable:
    def __init__(self, req_states: Any) -> None:
        self._states = req_states

    def prompt_length(self, req_idx: int) -> int:
        return int(_on_host(self._states.prompt_len)[req_idx])

    def prefill_length(self, req_idx: int) -> int:
        """The prompt's length, plus the output's if the request has been resumed. It is 0 at an index never used."""
        return int(_on_host(self._states.prefill_len)[req_idx])

    def tokens(self, req_idx: int, start: int, end: int) -> list[int]:
        return self._tokens[req_idx, start:end].tolist()

    def start_reading_prefill(self, req_idx: int) -> torch.Tensor:
        """The prefill's tokens on the host. There is no wait, so they may be read only after a later one."""
        tokens = self._tokens[req_idx, : self.prefill_length(req_idx)]
        return tokens.to("cpu", non_blocking=tokens.is_cuda)

    def tokens_before(self, req_indices: torch.Tensor, positions: torch.Tensor, count: int) -> torch.Tensor:
        """[rows, count], on the device: the tokens that lead up to each position. Any before the first are junk."""
        columns = positions[:, None] + torch.arange(-count, 0, device=positions.device)
        return self._tokens[req_indices[:, None], columns.clamp(0, self._tokens.shape[1] - 1)]

    @property
    def _tokens(self) -> torch.Tensor:
        table = self._states.all_token_ids
        tokens: torch.Tensor = getattr(table, "gpu", table)
        return tokens


def _on_host(lengths: Any) -> Any:
    return getattr(lengths, "np", lengths)  # the runner for CPUs without Triton has plain tensors
