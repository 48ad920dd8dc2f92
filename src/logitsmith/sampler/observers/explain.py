"""Explain: what each stage of a step did to the candidates. Everything here, the data's shape included, is private.

A request asks for it by coming as `Explained` parameters, and finds it in its tokens' notes under `NOTE`. The token is
drawn first, as ever; the row is then replayed on the host.
"""

import codecs
from itertools import pairwise
from typing import NamedTuple, Self, TypedDict

import torch
from torch import Tensor

from logitsmith.kernels.backend import Outcome
from logitsmith.kernels.layout import NONE
from logitsmith.kernels.portable import Trace
from logitsmith.kernels.state import State
from logitsmith.params import SamplingParams
from logitsmith.sampler.observers.replay import Replay
from logitsmith.sampler.pipeline.inputs import Gathered
from logitsmith.sampler.sequence import Sequence

NOTE = ":explain"  # no processor can have this name
LIKELIEST = 5  # candidates taken from the model's distribution, and from the one drawn from
# A dense processor is given another back end's logits, which differ from the replay's in the last bits.
_ROUNDING = 1e-5


class Explained(SamplingParams):
    """The same parameters, for a request whose steps are explained."""

    @classmethod
    def of(cls, params: SamplingParams) -> Self:
        return cls(**{name: getattr(params, name) for name in params.model_fields_set})


class Candidate(TypedDict):
    id: int
    text: str  # bytes that are not whole characters are spelled out; empty without a tokenizer


class StageReport(TypedDict):
    name: str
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


def watch(gathered: Gathered) -> None:
    """Before the processors run: have the dense ones' results kept for the rows that are explained."""
    gathered.watched = {row: [] for row, each in enumerate(gathered.sequences) if isinstance(each.params, Explained)}


@torch.no_grad()
def report(logits: Tensor, state: State, gathered: Gathered, outcome: Outcome) -> None:
    """After the draw and before its commit: leave a note for each watched row that has a token."""
    for row in gathered.watched:
        if (token := int(outcome.tokens[row])) != NONE:
            snapshots = _snapshots(Replay(logits, state, gathered, row))
            gathered.notes.setdefault(row, {})[NOTE] = _explanation(snapshots, token, gathered.sequences[row])
    gathered.watched = {}  # a Step keeps its Gathered


class _Snapshot(NamedTuple):
    """The whole vocabulary after one stage."""

    name: str
    probabilities: Tensor
    alive: Tensor
    removed: Tensor
    shifts: Tensor
    temperature: float | None


def _snapshots(replay: Replay) -> list[_Snapshot]:
    model = _snapshot("model", replay.trace.logits, replay.trace)
    return [model, *(_snapshot(name, given, replay.trace) for name, given in replay)]


def _snapshot(name: str, given: Tensor, trace: Trace) -> _Snapshot:
    logits = trace.logits
    alive = ~logits.isneginf()
    moved = alive & given.isfinite() & ~logits.isclose(given, _ROUNDING, _ROUNDING)
    shifts = (logits.double() - given).where(moved, 0.0)
    temperature = trace.temperature if name in ("temperature", "dynatemp") else None
    return _Snapshot(name, trace.probabilities(), alive, given.isfinite() & ~alive, shifts, temperature)


def _explanation(snapshots: list[_Snapshot], token: int, sequence: Sequence) -> Explanation:
    model = snapshots[0].probabilities
    ids = sorted({token, *_notable(snapshots)}, key=lambda each: (-float(model[each]), each))
    return {
        "piece": _piece(sequence, token),
        "candidates": [{"id": each, "text": _bytes(sequence, each).decode(errors="backslashreplace")} for each in ids],
        "drawn": ids.index(token),
        "stages": [_stage(snapshot, ids, model) for snapshot in snapshots],
    }


def _notable(snapshots: list[_Snapshot]) -> list[int]:
    """The likeliest tokens at either end, and the likeliest that each stage removed and that it moved."""
    ids = [
        each for end in (snapshots[0], snapshots[-1]) for each in _likeliest(end.probabilities, end.alive, LIKELIEST)
    ]
    for before, after in pairwise(snapshots):
        ids += _likeliest(before.probabilities, after.removed, 1)
        ids += _likeliest(before.probabilities.maximum(after.probabilities), after.shifts != 0, 1)
    return ids


def _likeliest(probabilities: Tensor, among: Tensor, count: int) -> list[int]:
    count = min(count, int(among.count_nonzero()))
    return probabilities.where(among, -1.0).topk(count).indices.tolist() if count else []


def _stage(snapshot: _Snapshot, ids: list[int], model: Tensor) -> StageReport:
    pairs = zip(snapshot.probabilities[ids].tolist(), snapshot.alive[ids].tolist(), strict=True)
    return {
        "name": snapshot.name,
        "left": int(snapshot.alive.count_nonzero()),
        "removed": int(snapshot.removed.count_nonzero()),
        "moved": int(snapshot.shifts.count_nonzero()),
        "mass": min(float(model.where(snapshot.alive, 0.0).sum()), 1.0),
        "entropy": float(torch.special.entr(snapshot.probabilities).sum()),
        "temperature": snapshot.temperature,
        "probabilities": [probability if alive else None for probability, alive in pairs],
        "shifts": snapshot.shifts[ids].tolist(),
    }


def _piece(sequence: Sequence, token: int) -> str:
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    decoder.decode(b"".join(_bytes(sequence, each) for each in sequence.output[-3:]))  # a character has 4 bytes at most
    return decoder.decode(_bytes(sequence, token))


def _bytes(sequence: Sequence, token: int) -> bytes:
    return b"" if sequence.vocabulary.tokenizer is None else sequence.vocabulary.token_bytes[token]
