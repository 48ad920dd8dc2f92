"""Rejection sampling of random drafts. q is the distribution that an ordinary step draws from.

A draft is accepted with the chance min(1, q / its own probability). Otherwise the token is drawn from what q has above
the draft's distribution. Together, the two give exactly q.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from logitsmith.kernels.backend import Backend, Outcome
from logitsmith.kernels.layout import NONE, Mode, Stage, Status, Value
from logitsmith.kernels.state import State
from logitsmith.sampler.pipeline.draft_probs import Draft, DraftProbs
from logitsmith.sampler.pipeline.inputs import StepInputs
from logitsmith.sampler.random_stream import ACCEPT_LANE, REDRAW_LANE
from logitsmith.sampler.sequence import Sequence
from logitsmith.sampler.step import blank

_ROWS_AT_ONCE = 16  # each is exported whole
_BLOCK = 512  # tokens
_LEAST_PRECISE = -1e6  # another token's logprob cannot be had from a lower one, since the sum would cancel


def on_host(outcome: Outcome) -> Outcome:
    """As NumPy arrays. Off the CPU, this waits for the device."""
    if isinstance(outcome.tokens, np.ndarray):
        return outcome
    return Outcome(*(torch.as_tensor(array).cpu().numpy() for array in outcome))


def sample_with_rejection(
    backend: Backend, logits: torch.Tensor, state: State, inputs: StepInputs, draft_probs: DraftProbs
) -> Outcome:
    """As `backend.sample`, on the host, but each row that tests a draft gets its token by the rule above."""
    slots, settings = inputs.rows.slots, state.slots[inputs.rows.slots]
    # A greedy row accepts its one token and redraws to it, so the kernel's draw is already the answer.
    is_random = (slots != NONE) & (settings["temperature"] > 0)
    is_random[inputs.layout.finishing_rows] = False  # only the kernel's token has had a trial, and it too follows q
    rows = [row for row in np.flatnonzero(is_random).tolist() if row in draft_probs.drafts]
    # The kernel draws from those rows only if they ask for values that it reports, such as the likeliest tokens.
    drawing, reports = slots.copy(), (settings["logprobs"] != NONE) | (settings["stats"] != 0)
    drawing[[row for row in rows if not reports[row]]] = NONE
    outcome = on_host(backend.sample(logits, state, replace(inputs.rows, slots=drawing)))
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        part = rows[start : start + _ROWS_AT_ONCE]
        exported, status = backend.export(logits, state, inputs.rows, np.array(part), Stage.FINAL)
        np.asarray(outcome.status)[part] = status  # as the draw's, if there was one
        for row, q in zip(part, exported, strict=True):
            if outcome.status[row] != Status.OK:
                continue
            token = _choose(inputs.layout.owners[row], q, draft_probs.drafts[row], draft_probs.tensor)
            if token == NONE:
                inputs.fail(row, "draft_probs holds NaN")
                blank(outcome, [row])
            elif token != outcome.tokens[row]:
                _report(outcome, row, token, logits, q, settings[row])
                outcome.tokens[row] = token
    return outcome


def _choose(sequence: Sequence, q: torch.Tensor, draft: Draft, distributions: torch.Tensor) -> int:
    """The draft or the token drawn in its place, which q always allows. NONE if the draft's distribution holds NaN."""
    stream, position = sequence.stream, len(sequence.output)
    if math.isnan(draft.probability):
        return NONE
    # A draft of probability 0 was not drawn from its row, as when that is all zeros. Accepting it would distort q.
    if draft.probability and stream.uniform(position, ACCEPT_LANE) * draft.probability < float(q[draft.token]):
        return draft.token
    excess = (q - distributions[draft.row]).clamp_(min=0)
    torch.minimum(excess, q, out=excess)  # not even a negative probability may bring a masked token back
    sums = _block_sums(excess)
    if np.isnan(sums).any():
        return NONE
    if not sums.any():  # rounding has left the draft's distribution at or above q everywhere
        excess, sums = q, _block_sums(q)
    return draw_from(excess, stream.uniform(position, REDRAW_LANE), sums)


def draw_from(weights: torch.Tensor, uniform: float, sums: NDArray[np.float32] | None = None) -> int:
    """A token, with a chance in proportion to its weight. `sums` are the blocks', if they are known."""
    block, share = _pick(_block_sums(weights) if sums is None else sums, uniform)
    return block * _BLOCK + _pick(weights[block * _BLOCK : (block + 1) * _BLOCK].cpu().numpy(), share)[0]


def _block_sums(weights: torch.Tensor) -> NDArray[np.float32]:
    """These are vectorised, which a running sum over the row is not, and they are few to copy from a device."""
    whole = len(weights) - len(weights) % _BLOCK
    return torch.cat([weights[:whole].view(-1, _BLOCK).sum(1), weights[whole:].sum(0, keepdim=True)]).cpu().numpy()


def _pick(weights: NDArray[np.float32], share: float) -> tuple[int, float]:
    """The first item at which the running sum passes `share` of the whole, and how far into it that is, from 0 to 1."""
    totals = weights.cumsum(dtype=np.float64)
    # Kept below the whole, so that rounding cannot carry the target past the last item that has weight.
    target = min(share * totals[-1], math.nextafter(totals[-1], 0))
    index = int(totals.searchsorted(target, side="right"))
    return index, (target - (totals[index - 1] if index else 0.0)) / float(weights[index])


def _report(outcome: Outcome, row: int, token: int, logits: torch.Tensor, q: torch.Tensor, slot: np.void) -> None:
    """Make the row's values describe `token`, and not the one that the kernel drew."""
    values = outcome.values[row]
    if slot["observed"]:
        values[Value.SAMPLED_LOGPROB] = math.log(q[token])
    if slot["stats"]:
        values[Value.LOGIT] = float(logits[row, token])
    if slot["logprobs"] == NONE:
        return
    if slot["logprobs_mode"] == Mode.PROCESSED:
        values[Value.LOGPROB], values[Value.RANK] = math.log(q[token]), _rank(q, token)
    else:
        temperature = 1.0 if slot["logprobs_mode"] == Mode.RAW else float(slot["temperature"])
        if (drawn := float(values[Value.LOGPROB])) > _LEAST_PRECISE:
            logprob = drawn + (float(logits[row, token]) - float(logits[row, int(outcome.tokens[row])])) / temperature
        else:
            wide = logits[row].cpu().double()
            logprob = float(((wide - wide.max()) / temperature).log_softmax(0)[token])
        # Finite, as the kernel's values are, however small the temperature is.
        values[Value.LOGPROB] = min(np.nan_to_num(logprob), 0.0)
        values[Value.RANK] = _rank(logits[row], token)


def _rank(values: torch.Tensor, token: int) -> int:
    """Ties go to the lower id."""
    own = values[token]
    return 1 + int((values[:token] >= own).count_nonzero() + (values[token:] > own).count_nonzero())
