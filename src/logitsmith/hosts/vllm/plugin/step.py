"""Does a step's work from inside a logits processor, where vLLM has yet to apply its own last stages.

vLLM will go on to its penalties (V1 only), temperature, min-p, top-k, top-p and draw. So that the outcome is still the
one that our stage order gives, each request hands back the earliest of three things that survives those unharmed.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from logitsmith.hosts.common import handover as fields
from logitsmith.hosts.vllm.requests import Core, Request, describe
from logitsmith.hosts.vllm.translate import PENALTIES
from logitsmith.kernels.layout import Stage

_OUR_SHAPING = fields.SHAPING - {"temperature", "min_p", "top_k", "top_p"}


class Handover(Enum):
    NOTHING = auto()  # the request is only logged
    LOGITS = auto()  # the edited logits, for vLLM to finish
    DISTRIBUTION = auto()  # the final distribution, scaled so that vLLM's temperature cancels
    TOKEN = auto()  # our own draw, as the only token left


@dataclass(eq=False, slots=True)
class Follower:
    """A request whose tokens vLLM commits, and which catches up with them before each step."""

    request: Request
    handover: Handover
    output: list[int]  # vLLM's, which may end in placeholders, grow or shrink
    committed: list[int] | None = None  # what the sampler has of it, once it is admitted
    failure: tuple[int, str] | None = None  # the output's length and the cause, if its last row failed
    end: float = math.inf  # the output's length when vLLM ended it, which may yet run it for a step or more


class Turn(NamedTuple):
    """A request's rows in one call: `row`, and after it one for each draft."""

    follower: Follower
    row: int
    drafts: Sequence[int] = ()


class Editor:
    def __init__(self, core: Core, *, before_penalties: bool) -> None:
        self._core, self._sampler, self._before_penalties = core, core.sampler, before_penalties

    def open(self, theirs: Any, prompt: Sequence[int], output: list[int]) -> Follower | None:
        """None for a request that has no use for us."""
        translator = self._core.translator
        if self._core.is_taken_over or theirs is None or not translator.is_used_by(theirs):
            return None
        request = self._core.open(
            theirs, lambda given: translator.for_processors(given, before_penalties=self._before_penalties)
        )
        request.prompt = prompt
        return Follower(request, Handover.TOKEN if request.cause else self._handover(request), output)

    def close(self, follower: Follower) -> None:
        self._core.close(follower.request)

    def set_aside(self, follower: Follower) -> None:
        """Free its log for another to continue. Should it have another turn, it is admitted again."""
        self._sampler.remove(follower.request)
        follower.committed = None

    def apply(self, logits: torch.Tensor, turns: list[Turn]) -> None:
        """Change the turns' rows in place. It never raises, since that would end the engine."""
        live = []
        for turn in turns:
            if self._catch_up(turn.follower):
                live.append(turn)
            else:
                _force(logits, _rows([turn]), turn.follower.request.eos)
        self._log(logits, [turn for turn in live if turn.follower.request.is_logged])
        groups: dict[Handover, list[Turn]] = {}
        for turn in live:
            if turn.follower.handover is not Handover.NOTHING:
                groups.setdefault(turn.follower.handover, []).append(turn)
        for handover, group in groups.items():
            try:
                causes = self._run(logits, group, handover)
            except Exception as error:
                causes = dict.fromkeys(_rows(group), describe(error))
            for turn in group:
                _settle(logits, turn, causes)

    def _log(self, logits: torch.Tensor, turns: list[Turn]) -> None:
        """Record the rows before vLLM draws from them, since it never tells a plug-in of a request's last token."""
        if not turns:
            return
        try:
            self._sampler._log_ahead(self._own(logits, _rows(turns)), [turn.follower.request for turn in turns])
            self._sampler.flush()
        except Exception as error:
            describe(error)  # it fails no request, since the other ranks go on

    def _own(self, logits: torch.Tensor, rows: list[int]) -> torch.Tensor:
        size = self._sampler.vocabulary.size
        return logits[:, :size] if rows == list(range(len(logits))) else logits[rows, :size]

    def _handover(self, request: Request) -> Handover:
        params = request.params
        if not self._core.translator.is_steering(request.theirs):
            return Handover.NOTHING
        if fields.changed(params, PENALTIES):
            return Handover.TOKEN
        reweighed = self._core.runs_after_temperature(params)
        if params.temperature == 0 or not (reweighed or fields.changed(params, _OUR_SHAPING)):
            return Handover.LOGITS
        # A second top-k changes nothing, nor does a second min-p unless the weights have moved since the first.
        cuts_again = params.top_p < 1 or (params.min_p > 0 and (reweighed or params.temperature_last))
        return Handover.TOKEN if cuts_again else Handover.DISTRIBUTION

    def _catch_up(self, follower: Follower) -> bool:
        """Bring the sampler to vLLM's output. False if the request has ended or failed."""
        request, output = follower.request, follower.output
        if output and output[-1] < 0:
            output = list(itertools.takewhile(lambda token: token >= 0, output))
        if follower.failure and len(output) > follower.failure[0]:  # vLLM took the EOS, yet goes on
            request.cause = follower.failure[1]
        if request.cause or len(output) >= follower.end:
            return False
        try:
            follower.end = len(output) if self._core.has_ended(request, output) else math.inf
            if len(output) < follower.end:
                self._commit(follower, len(output))
        except Exception as error:
            request.fail(describe(error))
        return not request.cause and len(output) < follower.end

    def _commit(self, follower: Follower, length: int) -> None:
        request, output, committed = follower.request, follower.output, follower.committed
        if committed is None:
            follower.committed = output[:length]
            self._core.admit(request, follower.committed)
            return
        kept = min(length, len(committed))
        while kept and committed[kept - 1] != output[kept - 1]:
            kept -= 1
        if kept < len(committed):
            self._sampler.rewind(request, len(committed) - kept)
        committed[kept:] = output[kept:length]
        if kept < length and (failed := self._sampler.commit([request], [output[kept:length]])):
            request.fail(failed[request])

    def _run(self, logits: torch.Tensor, turns: list[Turn], handover: Handover) -> dict[int, str]:
        """Returns the cause for each row that fails."""
        rows, size = _rows(turns), self._sampler.vocabulary.size
        requests = [turn.follower.request for turn in turns]
        drafts = {turn.follower.request: turn.drafts for turn in turns if turn.drafts}
        given = self._own(logits, rows)
        if handover is Handover.TOKEN:
            step = self._sampler.step(given, requests, commit=False, drafts=drafts)
            tokens = step.token_ids.tolist()
            _force(logits, rows, [max(token, 0) for token in tokens])
            return {rows[index]: step._cause(index) for index, token in enumerate(tokens) if token < 0}
        stage = Stage.EDITED if handover is Handover.LOGITS else Stage.FINAL
        values, causes = self._sampler._export(given, requests, stage, drafts)
        if handover is Handover.DISTRIBUTION:
            scales = [turn.follower.request.params.temperature for turn in turns for _ in _rows([turn])]
            values = values.log_().mul_(values.new_tensor(scales)[:, None])
        logits[rows, :size] = values.to(logits.dtype)
        return {rows[index]: cause for index, cause in causes.items()}


def _rows(turns: list[Turn]) -> list[int]:
    return [row for turn in turns for row in range(turn.row, turn.row + len(turn.drafts) + 1)]


def _settle(logits: torch.Tensor, turn: Turn, causes: dict[int, str]) -> None:
    """End the turn's failed rows. The request lives on until vLLM takes that EOS, as it may throw the row away."""
    follower, cause = turn.follower, causes.get(turn.row)
    follower.failure = (len(follower.committed or ()), cause) if cause else None
    if failed := [row for row in _rows([turn]) if row in causes]:
        follower.request.report(cause or f"should its drafts be accepted: {causes[failed[0]]}")
        _force(logits, failed, follower.request.eos)


def _force(logits: torch.Tensor, rows: list[int], tokens: int | list[int]) -> None:
    logits[rows] = -math.inf
    logits[rows, tokens] = 0.0
