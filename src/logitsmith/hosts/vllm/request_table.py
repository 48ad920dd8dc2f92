"""Reads the V2 runner's state for each request index. Tokens lie on the device, so reading them waits for it."""

from typing import Any


class RequestTable:
    def __init__(self, req_states: Any) -> None:
        self._states = req_states

    def prompt_length(self, req_idx: int) -> int:
        return int(_on_host(self._states.prompt_len)[req_idx])

    def prefill_length(self, req_idx: int) -> int:
        """The prompt's length, plus the output's if the request has been resumed. It is 0 at an index never used."""
        return int(_on_host(self._states.prefill_len)[req_idx])

    def tokens(self, req_idx: int, start: int, end: int) -> list[int]:
        table = self._states.all_token_ids
        return list(getattr(table, "gpu", table)[req_idx, start:end].tolist())


def _on_host(lengths: Any) -> Any:
    return getattr(lengths, "np", lengths)  # the runner for CPUs without Triton has plain tensors
