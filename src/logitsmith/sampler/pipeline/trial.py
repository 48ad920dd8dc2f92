"""The trial draws of `finish_in_budget`. A draw is repeatable, so a token that passes its trial is the step's own."""

from collections.abc import Callable

import numpy as np
import torch

from logitsmith.kernels import bitmask
from logitsmith.kernels.backend import Backend
from logitsmith.kernels.layout import NONE, Stage, Status
from logitsmith.kernels.state import State
from logitsmith.processors.grammar.finishing import Finishing, complete_trials
from logitsmith.sampler.pipeline.inputs import StepInputs, inputs_for
from logitsmith.sampler.pipeline.rejection import draw_from
from logitsmith.sampler.random_stream import REDRAW_LANE

CANDIDATES = 32  # how many of the model's likeliest tokens may replace one that has failed
_ROWS_AT_ONCE = 16  # each is exported whole


class Trials:
    def __init__(
        self, backend: Backend, state: State, run_processors: Callable[[torch.Tensor, StepInputs], None]
    ) -> None:
        self._backend, self._state, self._run_processors = backend, state, run_processors

    def run(self, logits: torch.Tensor, inputs: StepInputs) -> None:
        """Leave each row's processor ready for the step. A row that fails here fails there too, and says why."""
        layout = inputs.layout
        guards = {row: guard for row in layout.finishing_rows if (guard := _guard_of(inputs, row))}
        if not guards:
            return
        for guard in guards.values():
            guard.begin_trial()
        trial, batch_size = self._processed(logits, inputs, list(guards)), len(set(layout.owners))
        tokens = self._backend.sample(logits, self._state, trial.rows).tokens.tolist()
        drawn = [row for row in guards if tokens[row] != NONE]
        for row in drawn:
            guards[row].try_drawn(tokens[row])
        complete_trials([guards[row] for row in drawn], batch_size)
        if not (failed := [row for row in drawn if guards[row].has_failed(tokens[row])]):
            return
        for row in failed:
            guards[row].try_others(_candidates(logits[row], trial, row, tokens[row]))
        complete_trials([guards[row] for row in failed], batch_size)
        for start in range(0, len(failed), _ROWS_AT_ONCE):
            self._replace(logits, inputs, {row: guards[row] for row in failed[start : start + _ROWS_AT_ONCE]})

    def _replace(self, logits: torch.Tensor, inputs: StepInputs, guards: dict[int, Finishing]) -> None:
        """It takes another random number, since the step's own is known to lie where the failed token was."""
        trial = self._processed(logits, inputs, list(guards))
        exported, status = self._backend.export(logits, self._state, trial.rows, np.array(list(guards)), Stage.FINAL)
        for (row, guard), probabilities, code in zip(guards.items(), exported, status.tolist(), strict=True):
            if code == Status.OK:
                sequence = inputs.layout.owners[row]
                guard.replace_with(draw_from(probabilities, sequence.stream.uniform(len(sequence.output), REDRAW_LANE)))

    def _processed(self, logits: torch.Tensor, inputs: StepInputs, rows: list[int]) -> StepInputs:
        trial = inputs_for(inputs.layout, rows)
        self._run_processors(logits, trial)
        return trial


def _guard_of(inputs: StepInputs, row: int) -> Finishing | None:
    """None if the row is not drawn in this pass."""
    if inputs.rows.slots[row] == NONE:
        return None
    return next(each.processor for each in inputs.layout.owners[row].observers if isinstance(each.processor, Finishing))


def _candidates(logits: torch.Tensor, trial: StepInputs, row: int, failed: int) -> list[int]:
    """The likeliest tokens that the row's masks allow, likeliest first."""
    mask = np.bitwise_and.reduce([mask for _, mask in trial.edits_of(row).masks])
    allowed = bitmask.unpack(mask, len(logits))
    allowed[failed] = False
    tokens = np.flatnonzero(allowed)
    scores = logits.detach().cpu().float().numpy()[tokens]
    if len(tokens) > CANDIDATES:  # all that tie with the last are kept, so that the lower ids win on every machine
        is_likely = scores >= np.partition(scores, -CANDIDATES)[-CANDIDATES]
        tokens, scores = tokens[is_likely], scores[is_likely]
    likeliest: list[int] = tokens[np.argsort(-scores, kind="stable")[:CANDIDATES]].tolist()
    return likeliest
