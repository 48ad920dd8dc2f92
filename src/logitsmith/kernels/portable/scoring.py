"""Raw logprobs of given tokens, such as a prompt's."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

# A token, its logprob and its rank; then the likeliest tokens, and their logprobs.
Score = tuple[int, float, int, NDArray[np.int64], NDArray[np.float32]]
_CHUNK = 2**22  # logits converted to float32 at a time


def score(logits: torch.Tensor, token_ids: NDArray[np.int32], top: int) -> Iterator[Score]:
    rows = max(1, _CHUNK // logits.shape[1])
    tokens = torch.from_numpy(token_ids).to(logits.device, torch.int64)
    chunks = zip(torch.split(logits.detach(), rows), torch.split(tokens, rows), strict=True)
    for values, chosen in chunks:
        yield from _score(values.float(), chosen[:, None], top)


def _score(logits: torch.Tensor, tokens: torch.Tensor, top: int) -> list[Score]:
    if not logits.amax(-1).isfinite().all():
        raise ValueError("the logits hold NaN or plus infinity, or a row is all minus infinity")
    logprobs = logits.log_softmax(-1)
    own = logits.gather(1, tokens)
    lower_id = torch.arange(logits.shape[1], device=logits.device) < tokens
    ranks = 1 + torch.where(lower_id, logits >= own, logits > own).count_nonzero(-1)
    chosen = logprobs.gather(1, tokens).clamp(min=torch.finfo(torch.float32).min)  # finite, for strict JSON
    best = _likeliest(logits, min(top, logits.shape[1]))
    columns = tokens[:, 0].tolist(), chosen[:, 0].tolist(), ranks.tolist()
    tops = best.cpu().numpy(), logprobs.gather(1, best).cpu().numpy()
    return [
        (token, logprob, rank, ids[values != -np.inf], values[values != -np.inf])
        for token, logprob, rank, ids, values in zip(*columns, *tops, strict=True)
    ]


def _likeliest(logits: torch.Tensor, count: int) -> torch.Tensor:
    """As `topk`'s indices, but ties go to the lower id: the id is packed under the value's bits."""
    if count == 0:
        return logits.new_zeros((len(logits), 0), dtype=torch.int64)
    bits = (logits + 0.0).view(torch.int32)  # adding zero makes -0.0 equal to 0.0
    ordered = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).long()
    return ((ordered << 32) - torch.arange(logits.shape[1], device=logits.device)).topk(count).indices
