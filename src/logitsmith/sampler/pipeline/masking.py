"""Which rule masks which token: for forced tokens, and to say why none is left."""

import math

import numpy as np

from logitsmith.contracts import Edits
from logitsmith.kernels import bitmask
from logitsmith.sampler.failures import RowFailure
from logitsmith.sampler.sequence import Sequence


def masked_by(sequence: Sequence, edits: Edits, token: int) -> str | None:
    """The name of a hard mask that covers `token`, if there is one."""
    known, plan = sequence.vocabulary._known, sequence.plan
    if known is not None and not known[token]:
        return "the tokenizer's vocabulary"
    if plan.mask is not None and not bitmask.allows(plan.mask, token):
        return "allowed_token_ids"
    for source, mask in edits._masks:
        if not bitmask.allows(mask, token):
            return repr(source)
    for source, ids, values in edits._biases:
        if np.isneginf(np.asarray(values)[np.asarray(ids) == token]).any():
            return repr(source)
    return plan.bans.get(token)


def held_back(sequence: Sequence) -> frozenset[int]:
    """The tokens that min_tokens masks now."""
    return sequence.plan.stops if len(sequence.output) < sequence.params.min_tokens else frozenset()


def forced_token(sequence: Sequence, edits: Edits) -> int | None:
    """The one token that processors force, if they force any."""
    if not edits._forced:
        return None
    source, token = edits._forced[0]
    for other_source, other in edits._forced:
        if other != token:
            raise RowFailure(f"{source!r} forces token {token}, but {other_source!r} forces token {other}")
    if masker := masked_by(sequence, edits, token):
        raise RowFailure(f"no token is left: {source!r} forces token {token}, which {masker} masks")
    return token


def preferred_tokens(sequence: Sequence, edits: Edits) -> list[int]:
    """The tokens that processors prefer and no rule masks, the first claim first."""
    held = held_back(sequence)
    return [token for _, token in edits._preferred if token not in held and not masked_by(sequence, edits, token)]


def sources(sequence: Sequence, edits: Edits | None) -> list[str]:
    """The names of all that mask any token of this row."""
    names = ["allowed_token_ids"] * (sequence.plan.mask is not None) + list(sequence.plan.bans.values())
    if edits:
        names += [source for source, _ in (*edits._masks, *edits._forced)]
        names += [source for source, _, values in edits._biases if -math.inf in values]
    return list(dict.fromkeys(names))


def leaves_nothing(sequence: Sequence, edits: Edits) -> bool:
    """Whether the hard masks cover every token, whatever the logits."""
    size, known = sequence.vocabulary.size, sequence.vocabulary._known
    allowed = np.ones(size, np.bool_) if known is None else known.copy()
    for mask in (sequence.plan.mask, *(mask for _, mask in edits._masks)):
        if mask is not None:
            allowed &= bitmask.unpack(mask, size)
    allowed[list(sequence.plan.bans)] = False
    for _, ids, values in edits._biases:
        allowed[np.asarray(ids, np.int64)[np.isneginf(values)]] = False
    return not allowed.any()
