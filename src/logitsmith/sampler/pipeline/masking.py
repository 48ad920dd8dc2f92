"""Which rule forbids a token, by a mask or a ban: for forced and preferred tokens, and to say why none is left."""

import math

import numpy as np

from logitsmith.contracts.vocabulary import known_tokens
from logitsmith.kernels import bitmask
from logitsmith.sampler.admission.plan import Plan
from logitsmith.sampler.failures import NO_TOKEN_LEFT, RowFailure
from logitsmith.sampler.pipeline.edits import RowEdits
from logitsmith.sampler.sequence import Sequence


def masked_by(plan: Plan, edits: RowEdits, token: int) -> str | None:
    """The name of a rule that masks `token`, if there is one. min_tokens is not counted, since it can give way."""
    known = known_tokens(plan.vocabulary)
    if known is not None and not known[token]:
        return "the tokenizer's vocabulary"
    if plan.mask is not None and not bitmask.allows(plan.mask, token):
        return "allowed_token_ids"
    for source, mask in edits.masks:
        if not bitmask.allows(mask, token):
            return repr(source)
    for source, ids, values in edits.biases:
        if np.isneginf(values[ids == token]).any():
            return repr(source)
    return plan.bans.get(token)


def masked_by_min_tokens(sequence: Sequence) -> frozenset[int]:
    return sequence.plan.stops if len(sequence.output) < sequence.params.min_tokens else frozenset()


def forced_token(plan: Plan, edits: RowEdits) -> int:
    """The one token that processors force. Raises RowFailure if they disagree, or it is masked."""
    source, token = edits.forced[0]
    for other_source, other in edits.forced:
        if other != token:
            raise RowFailure(f"{source!r} forces token {token}, but {other_source!r} forces token {other}")
    if masker := masked_by(plan, edits, token):
        raise RowFailure(f"{NO_TOKEN_LEFT}: {source!r} forces token {token}, which {masker} masks")
    return token


def preferred_tokens(sequence: Sequence, edits: RowEdits) -> list[int]:
    """The tokens that processors prefer and no rule masks, in the order asked for."""
    stops = masked_by_min_tokens(sequence)
    return [token for _, token in edits.preferred if token not in stops and not masked_by(sequence.plan, edits, token)]


def sources(plan: Plan, edits: RowEdits) -> list[str]:
    """The names of the fields and processors that mask any token of this row."""
    names = [] if plan.mask is None else ["allowed_token_ids"]
    names += plan.bans.values()
    names += [source for source, _ in (*edits.masks, *edits.forced)]
    names += [source for source, _, values in edits.biases if -math.inf in values]
    return list(dict.fromkeys(names))


def leaves_nothing(plan: Plan, edits: RowEdits) -> bool:
    """Whether the masks cover every token, whatever the logits."""
    size, known = plan.vocabulary.size, known_tokens(plan.vocabulary)
    allowed = np.ones(size, np.bool_) if known is None else known.copy()
    for mask in (plan.mask, *(mask for _, mask in edits.masks)):
        if mask is not None:
            allowed &= bitmask.unpack(mask, size)
    allowed[list(plan.bans)] = False
    for _, ids, values in edits.biases:
        allowed[ids[np.isneginf(values)]] = False
    return not allowed.any()
