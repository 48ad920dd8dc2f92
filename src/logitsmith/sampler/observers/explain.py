"""Explain: what each stage of a step did to the candidates. Everything here, the data's shape included, is private.

The token is drawn first, as in any step. The row is then replayed on the host, one stage at a time.
"""

import codecs
from itertools import pairwise
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from logitsmith.contracts.records import unpack
from logitsmith.kernels.backend import Outcome
from logitsmith.kernels.layout import NONE
from logitsmith.kernels.portable import Trace
from logitsmith.kernels.state import State
from logitsmith.sampler.observers.explained import NOTE
from logitsmith.sampler.observers.remarks import remarks
from logitsmith.sampler.observers.replay import Replay
from logitsmith.sampler.pipeline.inputs import StepInputs
from logitsmith.sampler.sequence import Sequence

LIKELIEST = 5  # candidates taken from the model's distribution, and from the one drawn from
# A dense processor is given another back end's logits, which differ from the replay's in the last bits.
_ROUNDING = 1e-5


class Candidate(TypedDict):
    id: int
    text: str  # bytes that are not whole characters are spelled out; empty without a tokenizer


class StageReport(TypedDict):
    name: str
    remark: str  # what a processor set, kept or stopped for; often empty
    left: int  # tokens, of the whole vocabulary
    removed: int
    moved: int
    mass: float  # the model's own probability of the tokens that are left
    entropy: float  # nats
    temperature: float | None  # the one that this stage set
    probabilities: list[float | None]  # for each candidate; None once it is removed
    shifts: list[float]  # for each candidate, what this stage added to its logit


class Explanation(TypedDict):
    piece: str  # the characters that the drawn token completes
    candidates: list[Candidate]  # the model's likeliest first; the drawn token is always among them
    drawn: int  # an index into them
    stages: list[StageReport]  # "model" first; the last is the distribution drawn from
    records: dict[str, Any]  # by the name of each processor that kept one
    stopped_by: str | None  # the processor that made this token the last


def add_notes(logits: Tensor, state: State, inputs: StepInputs, outcome: Outcome) -> None:
    """After the draw and before its commit: leave a note for each explained row that has a token."""
    for row in inputs.explained:
        if (token := int(outcome.tokens[row])) != NONE:
            with torch.no_grad():
                stages = _replay_stages(Replay(logits, state, inputs, row))
            inputs.notes.setdefault(row, {})[NOTE] = _explanation(stages, token, inputs, row)


class _AfterStage(NamedTuple):
    """The whole vocabulary after one stage."""

    name: str
    probabilities: Tensor
    alive: Tensor
    removed: Tensor
    shifts: Tensor
    temperature: float | None


def _replay_stages(replay: Replay) -> list[_AfterStage]:
    model = _after_stage("model", replay.trace.logits, replay.trace)
    return [model, *(_after_stage(name, given, replay.trace) for name, given in replay)]


def _after_stage(name: str, given: Tensor, trace: Trace) -> _AfterStage:
    logits = trace.logits
    alive = ~logits.isneginf()
    moved = alive & given.isfinite() & ~logits.isclose(given, _ROUNDING, _ROUNDING)
    shifts = (logits.double() - given).where(moved, 0.0)
    temperature = trace.temperature if name in ("temperature", "dynatemp") else None
    return _AfterStage(name, trace.probabilities(), alive, given.isfinite() & ~alive, shifts, temperature)


def _explanation(stages: list[_AfterStage], token: int, inputs: StepInputs, row: int) -> Explanation:
    sequence, said, observation = inputs.layout.owners[row], remarks(inputs, row), inputs.observed.get(row)
    model = stages[0].probabilities
    ids = sorted({token, *_notable(stages)}, key=lambda each: (-float(model[each]), each))
    return {
        "piece": _piece(sequence, token),
        "candidates": [{"id": each, "text": _bytes(sequence, each).decode(errors="backslashreplace")} for each in ids],
        "drawn": ids.index(token),
        "stages": [_report(stage, ids, model, said.get(stage.name, "")) for stage in stages],
        "records": {name: unpack(record) for name, record in observation.records.items()} if observation else {},
        "stopped_by": observation.stop[0] if observation and observation.stop else None,
    }


def _notable(stages: list[_AfterStage]) -> list[int]:
    """The likeliest tokens at either end, and the likeliest that each stage removed and that it moved."""
    ids = [each for end in (stages[0], stages[-1]) for each in _likeliest(end.probabilities, end.alive, LIKELIEST)]
    for before, after in pairwise(stages):
        ids += _likeliest(before.probabilities, after.removed, 1)
        ids += _likeliest(before.probabilities.maximum(after.probabilities), after.shifts != 0, 1)
    return ids


def _likeliest(probabilities: Tensor, among: Tensor, count: int) -> list[int]:
    count = min(count, int(among.count_nonzero()))
    return probabilities.where(among, -1.0).topk(count).indices.tolist() if count else []


def _report(stage: _AfterStage, ids: list[int], model: Tensor, remark: str) -> StageReport:
    pairs = zip(stage.probabilities[ids].tolist(), stage.alive[ids].tolist(), strict=True)
    return {
        "name": stage.name,
        "remark": remark,
        "left": int(stage.alive.count_nonzero()),
        "removed": int(stage.removed.count_nonzero()),
        "moved": int(stage.shifts.count_nonzero()),
        "mass": min(float(model.where(stage.alive, 0.0).sum()), 1.0),
        "entropy": float(torch.special.entr(stage.probabilities).sum()),
        "temperature": stage.temperature,
        "probabilities": [probability if alive else None for probability, alive in pairs],
        "shifts": stage.shifts[ids].tolist(),
    }


def _piece(sequence: Sequence, token: int) -> str:
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    decoder.decode(b"".join(_bytes(sequence, each) for each in sequence.output[-3:]))  # a character has 4 bytes at most
    return decoder.decode(_bytes(sequence, token))


def _bytes(sequence: Sequence, token: int) -> bytes:
    vocabulary = sequence.plan.vocabulary
    return b"" if vocabulary.tokenizer is None else vocabulary.token_bytes[token]
