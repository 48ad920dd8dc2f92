"""Puts a token that the caller has chosen in place of the one drawn: for a branch, or to explain a search's output.

A forced token would have a probability of 1. A chosen token keeps the probability that the step gave it, so the
processors that observe it keep the records that they would have kept had it been drawn.
"""

import torch
from torch import Tensor

from logitsmith.kernels.backend import Outcome
from logitsmith.kernels.layout import NONE, Value
from logitsmith.kernels.state import State
from logitsmith.sampler.observers.explained import Explained
from logitsmith.sampler.observers.replay import Replay
from logitsmith.sampler.pipeline.inputs import StepInputs


def replace_draws(logits: Tensor, state: State, inputs: StepInputs, outcome: Outcome) -> None:
    """After the draw, and before any processor observes it.

    Only the values that processors read are replaced. No reply to an explained request carries a logprob or a rank.
    """
    for row in inputs.explained:
        sequence = inputs.layout.owners[row]
        assert isinstance(sequence.params, Explained)
        chosen_ids, position = sequence.params.chosen_ids, len(sequence.output)
        if position >= len(chosen_ids) or int(outcome.tokens[row]) in (NONE, chosen_ids[position]):
            continue
        token = chosen_ids[position]
        outcome.tokens[row] = token
        with torch.no_grad():
            probabilities = Replay(logits, state, inputs, row).final_probabilities()
        outcome.values[row, Value.SAMPLED_LOGPROB] = float(probabilities[token].log())
        outcome.values[row, Value.LOGIT] = float(logits[row, token])
