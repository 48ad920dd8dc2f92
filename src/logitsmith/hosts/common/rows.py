"""A host's rows of logits and its prompts, which may both be wider than our vocabulary."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch


def without_placeholders(prompt: Iterable[int], vocab_size: int) -> list[int]:
    """A multimodal prompt holds ids outside the vocabulary, which stand for an image and are never drawn."""
    return [token for token in prompt if 0 <= token < vocab_size]


def select_rows(logits: torch.Tensor, rows: list[int], vocab_size: int) -> torch.Tensor:
    """These rows, less the host's padding columns. There is no copy if they are all the rows, in order."""
    if rows == list(range(len(logits))):
        return logits[:, :vocab_size]
    return logits.index_select(0, to_device(rows, logits))[:, :vocab_size]


@contextmanager
def rows_together(
    logits: torch.Tensor, rows: list[int], vocab_size: int, most: int
) -> Iterator[tuple[torch.Tensor, list[int]]]:
    """As `select_rows`, but it copies only `most` rows at a time. Also gives the order that the rows then have.

    More rows than that change places with others until they are the first, and change back after the block.
    """
    if len(rows) <= most:
        yield select_rows(logits, rows, vocab_size), rows
        return
    gaps = sorted(set(range(len(rows))).difference(rows))
    late = dict(zip(gaps, (row for row in rows if row >= len(rows)), strict=True))
    _swap_rows(logits, list(late.items()), most)
    try:
        yield logits[: len(rows), :vocab_size], [late.get(row, row) for row in range(len(rows))]
    finally:
        _swap_rows(logits, list(late.items()), most)


def _swap_rows(logits: torch.Tensor, pairs: list[tuple[int, int]], most: int) -> None:
    for start in range(0, len(pairs), most):
        firsts, seconds = zip(*pairs[start : start + most], strict=True)
        swapped = logits.index_select(0, to_device(seconds + firsts, logits))
        logits.index_copy_(0, to_device(firsts + seconds, logits), swapped)


def force_tokens(logits: torch.Tensor, rows: list[int], tokens: int | torch.Tensor, score: float = 0.0) -> None:
    """Leave one token in each row. With EOS, this is how a request is ended in a host that cannot fail one."""
    if rows:
        index = to_device(rows, logits)
        logits.index_fill_(0, index, -math.inf)
        logits[index, tokens] = logits.new_full((), score)  # a Python number would be uploaded, with a wait


def to_device(values: Sequence[float], like: torch.Tensor) -> torch.Tensor:
    """Upload a list. Only from pinned memory, and so only on CUDA, is it safe not to wait for the copy."""
    return torch.tensor(values, pin_memory=like.is_cuda).to(like.device, non_blocking=like.is_cuda)
