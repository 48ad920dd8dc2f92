"""`draft_probs`: the distributions that random drafts were drawn from."""

from typing import NamedTuple

import torch

from logitsmith.sampler.pipeline.draft_rows import DraftRows

_MOST = 1.001  # a probability, with room for a softmax's rounding


class Draft(NamedTuple):
    token: int
    probability: float  # with which it was drawn
    row: int  # of `draft_probs`


class DraftProbs(NamedTuple):
    tensor: torch.Tensor  # [drafts, vocab]
    drafts: dict[int, Draft]  # by row of the logits; a sequence's last row has none


def checked_draft_probs(draft_probs: torch.Tensor, rows: DraftRows, logits: torch.Tensor) -> DraftProbs:
    """Only the drafts' own probabilities are read here. NaN fails just its own request, as it does in the logits."""
    tokens = {row: token for row, token in enumerate(rows.drafts) if token is not None}
    _check_tensor(draft_probs, (len(tokens), logits.shape[1]), logits.device)
    tensor = draft_probs.detach()
    own = tensor[list(range(len(tokens))), list(tokens.values())].tolist()
    drafts = {row: Draft(token, own[at], at) for at, (row, token) in enumerate(tokens.items())}
    for token, probability, at in drafts.values():
        if probability < 0 or probability > _MOST:
            got = f"{probability:.6g} for token {token} in row {at}"
            raise ValueError(f"draft_probs must hold probabilities from 0 to 1, not logits or logprobs, got {got}")
    return DraftProbs(tensor, drafts)


def _check_tensor(given: torch.Tensor, shape: tuple[int, int], device: torch.device) -> None:
    dtypes = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
    if not isinstance(given, torch.Tensor) or given.dtype not in dtypes or given.layout != torch.strided:
        got = f"{given.dtype} ({given.layout})" if isinstance(given, torch.Tensor) else type(given).__name__
        raise TypeError(f"draft_probs must be a dense float64, float32, bfloat16 or float16 tensor, got {got}")
    if given.shape != shape:
        raise ValueError(f"draft_probs must have the shape {shape}, a row for each draft, got {tuple(given.shape)}")
    if given.device != device:
        raise ValueError(f"draft_probs is on {given.device}, but the logits are on {device}")
