"""Fills in SGLang's logprobs for the rows that logitsmith draws. Its scheduler dies of a row that has none."""

from typing import Any

import torch
from sglang.srt.layers import sampler as sglang_sampler
from sglang.srt.layers.logprob_processor import OutputLogprobProcessor

from logitsmith.hosts.common.rows import to_device

_LISTS = ("top_logprobs_val", "top_logprobs_idx", "token_ids_logprobs_val", "token_ids_logprobs_idx")


class Logprobs:
    """They are computed at once, since SGLang's sampler overwrites the logits."""

    def __init__(self, logits: torch.Tensor, rows: list[int], tokens: torch.Tensor, forward_batch: Any) -> None:
        self._rows, self._index = rows, to_device(rows, logits)
        own = logits.index_select(0, self._index).float()
        if not sglang_sampler.SGLANG_RETURN_ORIGINAL_LOGPROB:
            own /= forward_batch.sampling_info.temperatures.index_select(0, self._index)
        counts = [forward_batch.top_logprobs_nums[row] for row in rows]
        asked_ids = [forward_batch.token_ids_logprobs[row] for row in rows]
        self._result = OutputLogprobProcessor().compute_logprobs(own.log_softmax(1), counts, asked_ids, tokens)

    def write_all(self, logits_output: Any) -> None:
        """For a batch that has no other rows."""
        self._result.write_output_to(logits_output)

    def replace_rows(self, logits_output: Any) -> None:
        """For a batch that SGLang's sampler has described."""
        described = logits_output.next_token_logprobs
        described.index_copy_(0, self._index, self._result.token_logprobs.to(described.dtype))
        for name in _LISTS:
            for row, value in zip(self._rows, getattr(self._result, name) or (), strict=False):
                getattr(logits_output, f"next_token_{name}")[row] = value
