"""`LLM`: generate, chat and stream, as thin layers over the step loop."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, Literal

import torch

from logitsmith import defaults
from logitsmith.engine.assembly import load_engine
from logitsmith.engine.progress import CallProgress
from logitsmith.engine.results import Delta, Request, Result, add_delta, empty_result
from logitsmith.params import SamplingParams
from logitsmith.telemetry import Telemetry
from logitsmith.text.calls import prompts_with_params
from logitsmith.text.prompts import Prompt

Prompts = Prompt | Iterable[Prompt]
Params = SamplingParams | Sequence[SamplingParams] | None
Conversation = Sequence[Mapping[str, Any]]


class LLM:
    """A transformers causal model, by hub name or folder, that batches all its requests continuously.

    `dtype="auto"` is float32 on a CPU and the checkpoint's own elsewhere. `kv_cache_tokens` bounds the tokens held
    for all sequences together (by default, what fits 4 GiB), and `max_model_len` those of one. `prefill_tokens`
    bounds the prompt tokens read in one step. `processors`, `seed`, `backend` and `telemetry` go to the `Sampler`.
    `speculation` and `prefix_cache` save passes of the model, and change no request's distribution or random numbers.
    With `generation_config`, the model's recommended settings fill the sampling fields that a request leaves unset.

    Calls from several threads, and streams that are read in turn, share one batch.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        dtype: str | torch.dtype = "auto",
        device: str | torch.device = "cpu",
        max_batch_size: int = defaults.MAX_BATCH_SIZE,
        max_model_len: int | None = None,
        kv_cache_tokens: int | None = None,
        prefill_tokens: int = defaults.PREFILL_TOKENS,
        processors: Iterable[Any] = (),
        seed: int | None = None,
        backend: Literal["cpu", "portable", "triton"] | None = None,
        telemetry: Telemetry | None = None,
        speculation: bool = True,
        prefix_cache: bool = True,
        generation_config: bool = False,
    ) -> None:
        self._engine = load_engine(
            model,
            dtype=dtype,
            device=device,
            max_batch_size=max_batch_size,
            max_model_len=max_model_len,
            kv_cache_tokens=kv_cache_tokens,
            prefill_tokens=prefill_tokens,
            processors=processors,
            seed=seed,
            backend=backend,
            telemetry=telemetry,
            speculation=speculation,
            prefix_cache=prefix_cache,
            generation_config=generation_config,
        )
        self.tokenizer = self._engine.model.tokenizer
        self._lock = threading.Lock()
        self._inboxes: dict[Hashable, deque[Delta]] = {}
        self._abandoned: deque[Hashable] = deque()

    def generate(self, prompts: Prompts, params: Params = None) -> list[Result]:
        """Complete each prompt, with one `SamplingParams` for all or one for each. Results are in prompt order."""
        requests = self._requests(prompts, params)
        results = {request.id: empty_result(request) for request in requests}
        with CallProgress(requests) as progress, closing(self._deltas(requests)) as deltas:
            for delta in deltas:
                add_delta(results[delta.request_id], delta)
                progress.count(delta)
        for request in requests:
            results[request.id].cached_tokens = request.progress.cached_tokens
        return list(results.values())

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        separate_reasoning: bool = False,
    ) -> list[Result]:
        """Answer one conversation, or each of a list, through the model's chat template.

        `tools` are OpenAI's descriptions, or Python functions. The calls are in each choice's `tool_calls`, and with
        `separate_reasoning` its thinking is in `reasoning`.
        """
        many = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations: Sequence[Any] = messages if many else [messages]
        options = {
            "chat_template_kwargs": chat_template_kwargs,
            "tools": tools,
            "tool_choice": tool_choice,
            "parallel_tool_calls": parallel_tool_calls,
            "separate_reasoning": separate_reasoning,
        }
        return self.generate([{"messages": conversation, **options} for conversation in conversations], params)

    def stream(self, prompts: Prompts, params: Params = None) -> Generator[Delta, None, None]:
        """As `generate`, but yield each token as it comes. Closing or dropping the stream cancels the rest."""
        return self._by_position(self._requests(prompts, params))

    def _requests(self, prompts: Prompts, params: Params) -> list[Request]:
        return self._engine.requests(prompts_with_params(prompts, SamplingParams() if params is None else params))

    def _by_position(self, requests: list[Request]) -> Generator[Delta, None, None]:
        positions = {request.id: position for position, request in enumerate(requests)}
        with closing(self._deltas(requests)) as deltas:
            for delta in deltas:
                delta.request_id = positions[delta.request_id]
                yield delta

    def _deltas(self, requests: list[Request]) -> Generator[Delta, None, None]:
        inbox: deque[Delta] = deque()
        unfinished = sum(request.params.n for request in requests)
        try:
            with self._lock:
                for request in requests:
                    self._inboxes[request.id] = inbox
                    self._engine.submit(request)
            while unfinished:
                self._step_until_ready(inbox)
                delta = inbox.popleft()
                unfinished -= delta.finish_reason is not None
                yield delta
        finally:
            # The garbage collector can close a stream in the middle of a step, so this must not wait for the lock.
            self._abandoned.extend(request.id for request in requests)
            if self._lock.acquire(blocking=False):
                try:
                    self._drop_abandoned()
                finally:
                    self._lock.release()

    def _step_until_ready(self, inbox: deque[Delta]) -> None:
        """Step the engine, on behalf of every caller, until this one has something to read."""
        while not inbox:
            with self._lock:
                try:
                    self._deliver([] if inbox else self._engine.step())
                except BaseException as error:
                    self._deliver(self._engine.reset(f"the engine's step was ended by {type(error).__name__}"))
                    raise
                finally:
                    self._drop_abandoned()
                if not inbox and not self._engine.busy:  # its last delta was lost with another caller's step
                    raise RuntimeError("the engine was interrupted while it served this call")

    def _deliver(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            self._inboxes[delta.request_id].append(delta)

    def _drop_abandoned(self) -> None:
        while self._abandoned:
            request_id = self._abandoned.popleft()
            self._engine.abort(request_id)
            self._inboxes.pop(request_id, None)
