"""A scheduler's step, for the requests that logitsmith takes. Nothing here may raise, since that ends the server."""

import dataclasses
import logging
import random
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.managers.req_types import FINISH_ABORT, FINISH_LENGTH
from sglang.srt.runtime_context import get_exec, get_parallel, is_scheduler_io_rank
from sglang.srt.sampling.grammar_mask import apply_grammar_mask

from logitsmith.hosts.common.faults import describe
from logitsmith.hosts.common.rows import select_rows, to_device, without_placeholders
from logitsmith.hosts.sglang.logprobs import Logprobs
from logitsmith.hosts.sglang.ranks import Ranks
from logitsmith.hosts.sglang.requests import ProcessorStop, SglangRequest, fault, refused
from logitsmith.hosts.sglang.translate import Translator, vocabulary_options
from logitsmith.params import InvalidRequest
from logitsmith.params.sampling import with_valid
from logitsmith.sampler import Sampler

logger = logging.getLogger("logitsmith")


class SchedulerStep:
    def __init__(self, translator: Translator, worker: Any) -> None:
        self._translator, settings = translator, translator.settings
        self._sampler = Sampler(
            **vocabulary_options(worker.model_config, worker.tokenizer),
            processors=translator.registry,
            device=worker.device,
            backend=settings.backend,
            telemetry=settings.open_telemetry() if is_scheduler_io_rank() else None,
        )
        self._sampler.warm_up(torch.float32)
        self._ranks, parallel = Ranks(worker.model_runner.sampler), get_parallel()
        self._seeds = random.Random(f"{worker.random_seed}/{parallel.dp_rank}/{parallel.attn_dp_rank}")
        self._requests: dict[Any, SglangRequest] = {}  # by SGLang's `Req`. A retracted one stays, with its state
        # For a row that has no token of its own. SGLang would read -1 as an ordinary stop.
        self._filler = next(iter(self._sampler.vocabulary.eos_token_ids), 0)
        settings.log(logger, list(self._sampler.processors))

    def sample(self, batch: Any, logits_output: Any, forward_batch: Any, run_stock: Callable[[], Any]) -> Any:
        """The batch's tokens. SGLang's sampler runs only if some row is not ours, and then our rows are replaced."""
        rows = [row for row, req in enumerate(batch.reqs) if self._is_ours(req)]
        if not rows:
            return run_stock()
        logits, sampling_info = logits_output.next_token_logits, forward_batch.sampling_info
        if any(batch.reqs[row].grammar for row in rows):
            apply_grammar_mask(logits, sampling_info)
        drawn = self._draw(logits, batch.reqs, self._rows_to_draw(batch, rows))
        tokens = to_device([drawn.get(row, self._filler) for row in rows], logits)
        logprobs = Logprobs(logits, rows, tokens, forward_batch) if forward_batch.return_logprob else None
        if len(rows) < len(logits):
            _drop_our_seeds(forward_batch, batch.reqs, rows)
            all_tokens = run_stock().long().index_copy(0, to_device(rows, logits), tokens)
            if logprobs:
                logprobs.replace_rows(logits_output)
            return all_tokens
        if sampling_info.penalties is not None:  # SGLang's sampler reads these rows' lengths in a later, mixed step
            sampling_info.penalties.commit(tokens)
        if logprobs:
            logprobs.write_all(logits_output)
        return tokens

    def keep_token(self, req: Any, update_finish_state: Callable[[], None]) -> None:
        """Let SGLang judge the token that it has just kept, and add what only logitsmith knows of it."""
        ending = None
        if req.output_ids and not req.to_finish and self._is_ours(req):
            ending = self._requests.get(req, SglangRequest()).ending_at(req.output_ids)
        if isinstance(ending, FINISH_ABORT):
            logger.error("request %r has failed: %r", req.rid, ending.message)
            req.request_finish(ending)
        update_finish_state()
        if isinstance(ending, ProcessorStop) and isinstance(req.finished_reason, FINISH_LENGTH | None):
            req.finished_reason, req.finished_len = ending, len(req.output_ids)
        if req.finished():
            self.close(req)  # now, so that its records are stored before its reply is sent

    def close(self, req: Any) -> None:
        request = self._requests.pop(req, None)
        if request is None or request not in self._sampler:
            return
        try:
            if self._sampler.telemetry and len(req.output_ids) < len(request.tokens):
                self._sampler.sync(request, request.tokens[: len(req.output_ids)])  # drops a surplus step's record
            if self._sampler.finish_later(request):
                self._sampler.flush()
        except Exception as error:
            describe(error, logger)

    def _is_ours(self, req: Any) -> bool:
        return req in self._requests or self._translator.takes(req)

    def _rows_to_draw(self, batch: Any, rows: list[int]) -> dict[int, SglangRequest]:
        """Those of our rows whose token SGLang may keep."""
        prefill_rows, found = batch.num_prefill_rows(), {}
        for row in rows:
            req = batch.reqs[row]
            if req.finished() or (row < prefill_rows and not req.extend_is_final):
                continue
            if row < prefill_rows:
                found[row] = self._start(req)
            elif req in self._requests and self._requests[req].ending is None:
                found[row] = self._requests[req]
        return found

    def _start(self, req: Any) -> SglangRequest:
        """After a prefill. A retraction discards the token in flight, so the sampler goes back to SGLang's output."""
        seed = self._seeds.getrandbits(63)  # before anything can fail, so that the ranks' seeds stay in step
        request = self._requests.setdefault(req, SglangRequest())
        request.tokens, request.ending, size = list(req.output_ids), None, self._sampler.vocabulary.size
        try:
            if request in self._sampler:
                self._sampler.sync(request, request.tokens)
            else:
                params = self._translator.params(req, size)
                params = with_valid(params, seed=seed) if params.seed is None else params
                # SGLang makes up the ids of a prompt that came as embeddings.
                prompt_ids = without_placeholders(req.origin_input_ids if req.input_embeds is None else (), size)
                self._sampler.add(request, params, prompt_ids=prompt_ids, output_ids=request.tokens)
        except InvalidRequest as error:
            request.ending = refused(str(error))
        except Exception as error:
            request.ending = fault(describe(error, logger))
        return request

    def _draw(self, logits: torch.Tensor, reqs: list[Any], requests: dict[int, SglangRequest]) -> dict[int, int]:
        """A token for each of these rows, which is also added to its request."""
        drawn = dict.fromkeys(requests, self._filler)
        if running := {row: request for row, request in requests.items() if request.ending is None}:
            drawn |= self._step(logits, running)
        self._ranks.agree(requests, drawn, self._filler, logits.device)
        for row, request in requests.items():
            if isinstance(request.ending, FINISH_ABORT) and reqs[row].grammar:
                # SGLang would abort at a token that its grammar forbids, and report that in place of our cause.
                drawn[row] = int(logits[row].argmax())
            request.tokens.append(drawn[row])
        return drawn

    def _step(self, logits: torch.Tensor, requests: dict[int, SglangRequest]) -> dict[int, int]:
        """The tokens of the rows that did not fail. Each failure and stop becomes its request's `ending`."""
        try:
            given = select_rows(logits, list(requests), self._sampler.vocabulary.size)
            step = self._sampler.step(given, requests.values())
            errors, stops = step.errors, step.stopped
            tokens = step.token_ids.tolist()
        except Exception as error:
            errors, stops = dict.fromkeys(requests.values(), describe(error, logger)), {}
            tokens = [self._filler] * len(requests)
        for request in requests.values():
            if request in errors:
                request.ending = fault(errors[request])
            elif request in stops:
                request.ending = ProcessorStop(stops[request])
        return {row: token for row, token in zip(requests, tokens, strict=True) if token >= 0}


def _drop_our_seeds(forward_batch: Any, reqs: list[Any], our_rows: list[int]) -> None:
    """One seeded row sends all of a batch down the slow path of SGLang's sampler, though our rows' draws go unused."""
    seeded_rows = {row for row, req in enumerate(reqs) if req.sampling_params.sampling_seed is not None}
    if seeded_rows and seeded_rows <= set(our_rows) and not get_exec().deterministic.enable_deterministic_inference:
        forward_batch.sampling_info = dataclasses.replace(forward_batch.sampling_info, sampling_seeds=None)
