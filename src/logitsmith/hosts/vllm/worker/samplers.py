"""Subclasses of vLLM's samplers that draw with ours. vLLM's own code still serves warm-up and its rarer features."""

from typing import Any

import torch
from vllm.v1.outputs import LogprobsTensors, SamplerOutput

from logitsmith.hosts.common.rows import to_device
from logitsmith.hosts.vllm import config
from logitsmith.hosts.vllm.request_table import RequestTable
from logitsmith.hosts.vllm.worker.step import Draw, WorkerRequest, WorkerStep, logprob_columns


class _Replacement:
    """Mixed in ahead of vLLM's own sampler class, the stock one. No name here may be one that the stock class uses."""

    _worker_step: WorkerStep
    _our_tokens: tuple[torch.Tensor, torch.Tensor] | None = None  # rows and tokens, while the stock sampler runs

    def _with_stock(self, draw: Draw, requests: list[WorkerRequest | None], run: Any) -> Any:
        """Run the stock sampler whole, with our tokens put in the place of its own before it scores them."""
        rows = [row for row, request in enumerate(requests) if request and not request.vllm_draws]
        self._our_tokens = (to_device(rows, draw.tokens), draw.tokens) if rows else None
        try:
            return run()
        finally:
            self._our_tokens = None

    def _with_our_tokens(self, sampled: torch.Tensor, processed: Any) -> tuple[torch.Tensor, Any]:
        if self._our_tokens:
            rows, tokens = self._our_tokens
            sampled[rows] = tokens[rows].to(sampled.dtype)
        return sampled, processed


def _logprobs(draw: Draw, requests: list[WorkerRequest | None]) -> Any:
    asked = any(request.vllm_params.logprobs is not None for request in requests if request)
    return LogprobsTensors(*logprob_columns(draw)) if asked else None


class V1Sampler(_Replacement):
    STOCK = ("vllm.v1.sample.sampler.Sampler",)

    @staticmethod
    def fits(runner: Any) -> bool:
        return all(hasattr(runner, name) for name in ("input_batch", "requests", "discard_request_mask"))

    @staticmethod
    def plug_ins(runner: Any) -> list[Any]:
        return list(runner.input_batch.logitsprocs.all)

    def attach(self, runner: Any, step: WorkerStep) -> None:
        self._runner, self._worker_step = runner, step

    def forward(self, logits: torch.Tensor, sampling_metadata: Any, *rest: Any, **named: Any) -> Any:
        batch, stock = self._runner.input_batch, super().forward  # type: ignore[misc]
        if sampling_metadata is not batch.sampling_metadata:  # profiling
            return stock(logits, sampling_metadata, *rest, **named)
        discards = self._runner.discard_request_mask.np[: len(logits)].tolist()
        requests = [self._request_for(row, request_id, discards[row]) for row, request_id in enumerate(batch.req_ids)]
        draw = self._worker_step.draw(logits, requests)
        if any(request.needs_vllm_sampler for request in requests if request):
            return self._with_stock(draw, requests, lambda: stock(logits, sampling_metadata, *rest, **named))
        return SamplerOutput(draw.tokens.int()[:, None], _logprobs(draw, requests))

    def sample(self, *arguments: Any, **named: Any) -> tuple[torch.Tensor, Any]:
        return self._with_our_tokens(*super().sample(*arguments, **named))  # type: ignore[misc]

    def _request_for(self, row: int, request_id: str, is_discarded: bool) -> WorkerRequest | None:
        state, request = self._runner.requests[request_id], self._worker_step.requests.get(request_id)
        if request is None or request.vllm_params is not state.sampling_params:  # new, or given more input
            request = self._worker_step.open(request_id, state.sampling_params)
        if is_discarded:
            if not request.vllm_draws:  # the runner would rewind its generator, which raises on the CPU
                self._runner.input_batch.generators.pop(row, None)
            return None
        if request.length != len(state.output_token_ids):
            request.sync_with_vllm(state.prompt_token_ids or (), state.output_token_ids)
        return request


class V2Sampler(_Replacement):
    STOCK = ("vllm.v1.worker.gpu.sample.sampler.Sampler", "vllm.v1.worker.cpu.sampler.CPUSampler")
    _drawn: torch.Tensor | None = None  # the tokens, while the stock sampler only packs them up

    @staticmethod
    def fits(runner: Any) -> bool:
        return all(hasattr(runner.sampler, name) for name in ("req_states", "get_logprobs_dims", "logits_processors"))

    @staticmethod
    def plug_ins(runner: Any) -> list[Any]:
        return list(runner.sampler.logits_processors)

    def attach(self, runner: Any, step: WorkerStep) -> None:
        self._states = runner.sampler.req_states
        self._table, self._worker_step = RequestTable(self._states), step

    def add_request(self, req_idx: int, sampling_params: Any) -> None:
        super().add_request(req_idx, sampling_params)  # type: ignore[misc]
        if (request_id := self._states.index_to_req_id.get(req_idx)) is not None:
            self._worker_step.open(request_id, sampling_params)

    def __call__(self, logits: torch.Tensor, input_batch: Any) -> Any:
        stock = super().__call__  # type: ignore[misc]
        known = self._worker_step.requests.keys() >= set(input_batch.req_ids)
        if not known or len(logits) != len(input_batch.req_ids):  # warm-up
            return stock(logits, input_batch)
        lengths = input_batch.seq_lens_cpu_upper_bound.tolist()  # exact, as there are no drafts
        requests = list(map(self._request_for, input_batch.req_ids, input_batch.idx_mapping_np.tolist(), lengths))
        draw = self._worker_step.draw(logits, requests)
        if any(request.needs_vllm_sampler for request in requests if request):
            return self._with_stock(draw, requests, lambda: stock(logits, input_batch))
        self._drawn = draw.tokens
        try:
            output = stock(logits, input_batch)
        finally:
            self._drawn = None
        output.logprobs_tensors = _logprobs(draw, requests)
        return output

    def sample(self, logits: torch.Tensor, *rest: Any, **named: Any) -> tuple[torch.Tensor, Any]:
        if self._drawn is not None:
            return self._drawn, logits
        return self._with_our_tokens(*super().sample(logits, *rest, **named))  # type: ignore[misc]

    def get_logprobs_dims(self, *arguments: Any, **named: Any) -> Any:
        return super().get_logprobs_dims(*arguments, **named) if self._drawn is None else None  # type: ignore[misc]

    def _request_for(self, request_id: str, req_idx: int, length: int) -> WorkerRequest | None:
        if length < self._table.prefill_length(req_idx):
            return None
        request, start = self._worker_step.requests[request_id], self._table.prompt_length(req_idx)
        if request.length != length - start and not request.vllm_draws:
            tokens = self._worker_step.prefills.pop(request_id, [])
            if len(tokens) != length:  # vLLM has drawn for it in a step that we did not see
                tokens = self._table.tokens(req_idx, 0, length)
            request.sync_with_vllm(tokens[:start], tokens[start:])
        return request


def replacement_for(runner: Any) -> Any:
    """The class to mix into the runner's sampler. Raises LookupError with the reason if there is none."""
    stock = type(runner.sampler)
    name = f"{stock.__module__}.{stock.__qualname__}"
    kind = next((kind for kind in (V1Sampler, V2Sampler) if name in kind.STOCK and kind.fits(runner)), None)
    if kind is None:
        raise LookupError(f"this vLLM's runner, with a {name}, has a layout that logitsmith does not know")
    for plug_in in map(type, kind.plug_ins(runner)):
        if not (plug_in.__module__.startswith("vllm.") or config.is_ours(plug_in)):
            raise LookupError(f"the logits processor {plug_in.__name__} is installed")
    return kind
