"""`Processors`: one plug-in class for both of vLLM's logits-processor interfaces."""

import itertools
from typing import Any

import torch

from logitsmith.batch import RowTracker
from logitsmith.hosts.vllm import v1_plug_ins as legacy
from logitsmith.hosts.vllm.plugin import validation as door
from logitsmith.hosts.vllm.plugin.step import Editor, Follower, Turn
from logitsmith.hosts.vllm.requests import Core
from logitsmith.hosts.vllm.slots import Slots

_INTERFACES = (legacy.V1_MODULE, "vllm.v1.worker.gpu.sample.logits_processor")
_BASES = [module.LogitsProcessor for name in _INTERFACES if (module := legacy.optional_module(name))]


class Processors(*_BASES):  # type: ignore[misc]
    """Runs logitsmith's processors and further samplers for the requests whose `vllm_xargs` ask for them."""

    def __init__(self, vllm_config: Any, *rest: Any, **named: Any) -> None:
        """V1 goes on with `device, is_pin_memory`, and V2 with `req_states`."""
        if len(rest) + len(named) == 1:
            self._v2 = _V2(vllm_config, *rest, **named)
        else:
            self._v1 = _V1(vllm_config, *rest, **named)

    @classmethod
    def validate_params(cls, sampling_params: Any) -> None:
        door.validate(sampling_params)

    def is_argmax_invariant(self) -> bool:
        return False

    def update_state(self, batch_update: Any) -> None:
        self._v1.update_state(batch_update)

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        return self._v2.add_request(req_idx, sampling_params)

    def apply(self, logits: torch.Tensor, ctx: Any = None) -> torch.Tensor:
        if ctx is None:
            self._v1.apply(logits)
        else:
            self._v2.apply(logits, ctx)
        return logits


class _V1:
    """Rows move as `BatchUpdate`s say, and each request's output is a list that vLLM keeps up to date."""

    def __init__(self, vllm_config: Any, device: torch.device, is_pin_memory: bool) -> None:
        editor = self._editor = Editor(Core.of(vllm_config, device), before_penalties=True)
        self._tracker = RowTracker(lambda theirs, prompt, output: editor.open(theirs, prompt or (), output))

    def update_state(self, batch_update: Any) -> None:
        for follower in self._tracker.update(batch_update):
            self._editor.close(follower)

    def apply(self, logits: torch.Tensor) -> None:
        if rows := self._tracker.rows:
            self._editor.apply(logits, [Turn(rows[row], row) for row in sorted(rows) if row < len(logits)])


class _V2:
    """Each request keeps a slot until another takes it, and its tokens are read from the device."""

    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        self._editor = Editor(Core.of(vllm_config, req_states.device), before_penalties=False)
        self._slots = Slots(req_states)
        self._followers: dict[int, Follower] = {}

    def add_request(self, slot: int, theirs: Any) -> bool:
        if previous := self._followers.pop(slot, None):
            self._editor.close(previous)
        if self._slots.prefill_length(slot) and (follower := self._editor.open(theirs, (), [])):
            if follower.request.is_logged and self._slots.prefill_length(slot) > self._slots.prompt_length(slot):
                self._set_aside_earlier(follower.request.req_id)
            self._followers[slot] = follower
        return slot in self._followers

    def _set_aside_earlier(self, req_id: Any) -> None:
        """A preempted request comes back as a new one, and nothing has said that its old slot was given up."""
        for follower in self._followers.values():
            if follower.request.req_id == req_id:
                self._editor.set_aside(follower)

    def apply(self, logits: torch.Tensor, ctx: Any) -> None:
        if self._followers.keys().isdisjoint(ctx.idx_mapping_np.tolist()):
            return  # with no wait for the device
        columns = (ctx.expanded_idx_mapping, ctx.pos, ctx.input_ids)
        slots, positions, inputs = torch.stack([column.long() for column in columns]).tolist()
        turns = []
        for slot, group in itertools.groupby(range(len(slots)), slots.__getitem__):
            row, *later = group
            follower = self._followers.get(slot)
            if follower and positions[row] + 1 >= self._slots.prefill_length(slot):  # or else it is mid-prefill
                self._read(follower, slot, positions[row] + 1, inputs[row])
                drafts = itertools.takewhile(lambda token: token >= 0, (inputs[index] for index in later))
                turns.append(Turn(follower, row, list(drafts)))
        self._editor.apply(logits, turns)

    def _read(self, follower: Follower, slot: int, length: int, last: int) -> None:
        """Make the follower's output that of a sequence of `length` tokens, which ends in `last`."""
        start, output = self._slots.prompt_length(slot), follower.output
        if follower.committed is None:
            follower.request.prompt = self._slots.tokens(slot, 0, start)
        del output[length - start :]
        if (missing := length - start - len(output)) > 0:
            output += [last] if missing == 1 else self._slots.tokens(slot, length - missing, length)
