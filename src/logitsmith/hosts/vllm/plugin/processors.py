"""`Processors`: one plug-in class for both of vLLM's logits-processor interfaces."""

import itertools
import weakref
from typing import Any

import torch

from logitsmith.batch import RowTracker
from logitsmith.hosts.vllm.plugin.step import PluginRequest, PluginStep, RequestRows
from logitsmith.hosts.vllm.plugin.validation import validate
from logitsmith.hosts.vllm.request_table import RequestTable
from logitsmith.hosts.vllm.shared import SharedSampler
from logitsmith.hosts.vllm.translate import AFTER_V1_PLUG_INS, AFTER_V2_PLUG_INS
from logitsmith.hosts.vllm.v1_plug_ins import V1_MODULE, optional_module

_INTERFACES = (V1_MODULE, "vllm.v1.worker.gpu.sample.logits_processor")
_BASES = [module.LogitsProcessor for name in _INTERFACES if (module := optional_module(name))]


class Processors(*_BASES):  # type: ignore[misc]
    """Runs processors, and the parameters that vLLM lacks, for the requests whose `vllm_xargs` ask for them."""

    def __init__(self, vllm_config: Any, *rest: Any, **named: Any) -> None:
        """V1 goes on with `device, is_pin_memory`, and V2 with `req_states`."""
        if len(rest) + len(named) == 1:
            self._v2 = _V2(vllm_config, *rest, **named)
        else:
            self._v1 = _V1(vllm_config, *rest, **named)

    @classmethod
    def validate_params(cls, sampling_params: Any) -> None:
        validate(sampling_params)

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
        self._step = PluginStep(SharedSampler.of(vllm_config, device), AFTER_V1_PLUG_INS)
        self._tracker = RowTracker(self._step.open)
        # sendnn-inference drops the instance of a request that ends while it is paused, and sends it no update.
        weakref.finalize(self, _close_all, self._step).atexit = False

    def update_state(self, batch_update: Any) -> None:
        for request in self._tracker.update(batch_update):
            self._step.close(request)

    def apply(self, logits: torch.Tensor) -> None:
        if rows := self._tracker.rows:
            self._step.apply(logits, [RequestRows(rows[row], row) for row in sorted(rows) if row < len(logits)])


def _close_all(step: PluginStep) -> None:
    for request in list(step.requests):
        step.close(request)


class _V2:
    """Each request keeps an index until another takes it, and its tokens are read from the device."""

    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        self._step = PluginStep(SharedSampler.of(vllm_config, req_states.device), AFTER_V2_PLUG_INS)
        self._table = RequestTable(req_states)
        self._requests: dict[int, PluginRequest] = {}  # by index
        self._unread: set[int] = set()  # the indices whose prefills have yet to be read from the device
        self._most_drafts = getattr(vllm_config.speculative_config, "num_speculative_tokens", None) or 0

    def add_request(self, req_idx: int, vllm_params: Any) -> bool:
        if previous := self._requests.pop(req_idx, None):
            self._step.close(previous)
        if self._table.prefill_length(req_idx) and (request := self._step.open(vllm_params, (), [])):
            if request.req_id is not None and self._table.prefill_length(req_idx) > self._table.prompt_length(req_idx):
                # A preempted request's old object may still hold the log. If it was another's, that is admitted again.
                for other in self._requests.values():
                    if other.req_id == request.req_id:
                        other.remove()
            self._requests[req_idx] = request
            self._unread.add(req_idx)
        return req_idx in self._requests

    def apply(self, logits: torch.Tensor, ctx: Any) -> None:
        if not (ours := self._requests.keys() & ctx.idx_mapping_np.tolist()):
            return  # with no wait for the device
        prefills = {req_idx: self._table.start_reading_prefill(req_idx) for req_idx in ours & self._unread}
        fed = self._read_rows(ctx)  # the one wait, which covers the prefills too
        for req_idx, prefill in prefills.items():
            tokens, request, start = prefill.tolist(), self._requests[req_idx], self._table.prompt_length(req_idx)
            request.prompt, request.output = tokens[:start], tokens[start:]
        self._unread -= ours
        batch = []
        for req_idx, group in itertools.groupby(range(len(fed)), lambda row: fed[row][0]):
            row, *later = group
            _, position, *latest = fed[row]
            if req_idx in ours and position + 1 >= self._table.prefill_length(req_idx):  # or else it is mid-prefill
                self._update_output(req_idx, position + 1, latest)
                drafts = itertools.takewhile(lambda token: token >= 0, (fed[index][-1] for index in later))
                batch.append(RequestRows(self._requests[req_idx], row, list(drafts)))
        self._step.apply(logits, batch)

    def _read_rows(self, ctx: Any) -> list[list[int]]:
        """For each row: its request, its position, as many earlier tokens as there can be drafts, and the token fed.

        That token is the request's last in its first row, and a draft (or -1, as padding) in any further rows.
        """
        req_indices, positions = ctx.expanded_idx_mapping.long(), ctx.pos.long()
        earlier = [self._table.tokens_before(req_indices, positions, self._most_drafts)] if self._most_drafts else []
        return torch.column_stack([req_indices, positions, *earlier, ctx.input_ids]).tolist()

    def _update_output(self, req_idx: int, length: int, latest: list[int]) -> None:
        """Make the request's output that of a sequence of `length` tokens, which ends in `latest`."""
        output, wanted = self._requests[req_idx].output, length - self._table.prompt_length(req_idx)
        del output[wanted:]
        if (missing := wanted - len(output)) > len(latest):  # vLLM has drawn for it in a step that we did not see
            output += self._table.tokens(req_idx, length - missing, length)
        elif missing:
            output += latest[-missing:]
