"""The steps that make a back end compile and load its kernels."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import torch

from logitsmith.params import SamplingParams

if TYPE_CHECKING:
    from logitsmith.sampler.sampler import Sampler

_ALIGNMENT = 16  # Triton builds a kernel once for row strides that are a multiple of this, and once for others
_FUSED = {"presence_penalty": 1, "logprobs": 1, "stats": True}
_EDITS = {"allowed_token_ids": [0], "logit_bias": {0: 1}, "repetition_penalty": 2, "frequency_penalty": 1}
_TRUNCATION = {"top_n_sigma": 1, "typical_p": 0.5, "epsilon_cutoff": 0.1, "eta_cutoff": 0.1, "xtc_probability": 1}
# CUDA loads each of torch's kernels when it first runs, so on a device these go through the portable back end's rules.
_ON_A_DEVICE = (
    _FUSED | _EDITS | {"temperature": 0, "min_tokens": 9, "stop_token_ids": [0]},
    _FUSED | {"temperature": 0.5, "min_p": 0.1, "top_k": 1},
    _FUSED | _TRUNCATION | {"top_p": 0.5, "dynatemp_range": 0.5},
)


def take_first_steps(scratch: "Sampler", device: torch.device, dtypes: Iterable[torch.dtype]) -> None:
    on_cpu = device.type == "cpu"
    requests = (_FUSED, _FUSED) if on_cpu else _ON_A_DEVICE
    ids = range(len(requests))
    for request_id in ids:
        scratch.add(request_id, SamplingParams.model_validate(requests[request_id]))
    for dtype in dtypes:
        for logits in _layouts(len(ids), scratch.vocabulary.size, dtype, device):
            scratch.step(logits, ids)
            if not on_cpu:
                scratch.step(logits, ids)  # this one has tokens that the host has yet to tally
                scratch.process(logits, ids)  # it first commits those steps, which loads the CPU kernel that tallies
                scratch.process(logits, ids, final=True)


def _layouts(rows: int, size: int, dtype: torch.dtype, device: torch.device) -> Iterator[torch.Tensor]:
    """Contiguous logits, and those of a model whose head is padded."""
    yield torch.zeros(rows, size, dtype=dtype, device=device)
    if device.type != "cpu" and size % _ALIGNMENT:
        yield torch.zeros(rows, size + -size % _ALIGNMENT, dtype=dtype, device=device)[:, :size]
