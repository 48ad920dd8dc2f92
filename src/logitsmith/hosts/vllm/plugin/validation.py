"""Refuses bad requests in vLLM's front end, the one place from which an error reaches the client.

vLLM calls `validate_params` on its event loop, where waiting for a slow `prepare` would stall every stream. That hook
cannot yield, so the check is awaited just before it, in `AsyncLLM.add_request`, and the hook only reports the outcome.
"""

import asyncio
import contextlib
import functools
import sys
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from typing import Any

from logitsmith.hosts.common.frames import host_frames
from logitsmith.hosts.vllm import config
from logitsmith.hosts.vllm.translate import Translator
from logitsmith.sampler import Sampler

_validators: dict[int, "_Validator"] = {}  # by the identity of an engine's config, for as long as that lives


def validate(vllm_params: Any) -> None:
    """Raise `InvalidRequest` for what a worker would fail on, as far as that shows without the prompt."""
    vllm_config = _callers_config()
    if vllm_config is None:  # then the vocabulary is unknown, and only what needs none is checked
        translator = Translator(None)
        if translator.is_used_by(vllm_params):
            translator.registry.resolve(translator.for_processors(vllm_params))
        return
    if id(vllm_config) not in _validators:  # the engine's first request, so there is no stream to stall yet
        _validators[id(vllm_config)] = _Validator(vllm_config)
        weakref.finalize(vllm_config, _validators.pop, id(vllm_config), None)
        if async_engines := sys.modules.get("vllm.v1.engine.async_llm"):
            _check_before_adding(async_engines.AsyncLLM)
            _validators[id(vllm_config)].preload()
    _validators[id(vllm_config)].check(vllm_params)


def _callers_config() -> Any:
    """The config of the engine that is validating a request. vLLM passes none, but the caller holds it."""
    configs = (getattr(frame.f_locals.get("self"), "vllm_config", None) for frame in host_frames("vllm"))
    return next((each for each in configs if each is not None), None)


@functools.cache  # so that a class is wrapped once
def _check_before_adding(engine_class: Any) -> None:
    """Make `add_request` await our check first. An engine without `Processors` has no validator, and is unaffected."""
    stock: Callable[..., Awaitable[Any]] = engine_class.add_request

    @functools.wraps(stock)
    async def add_request(engine: Any, *arguments: Any, **named: Any) -> Any:
        validator = _validators.get(id(engine.vllm_config))
        # Of the arguments, only a `SamplingParams` has `extra_args`.
        vllm_params = next((each for each in (*arguments, *named.values()) if hasattr(each, "extra_args")), None)
        if validator is None or vllm_params is None or not validator.is_used_by(vllm_params):
            return await stock(engine, *arguments, **named)
        async with validator.checked_ahead(vllm_params):
            return await stock(engine, *arguments, **named)

    engine_class.add_request = add_request


class _Validator:
    def __init__(self, vllm_config: Any) -> None:
        self._config = weakref.proxy(vllm_config)
        self._translator = Translator(vllm_config)
        names_worker = config.is_ours(vllm_config.parallel_config.worker_cls)
        self._has_worker = names_worker and not config.obstacle_to_worker(vllm_config)
        self._outcomes: dict[int, Exception | None] = {}  # of the checks made ahead, by the parameters' identity

    def preload(self) -> None:
        """Copy and read the tokenizer now. That holds the GIL, so even on a thread it would stall the streams."""
        with contextlib.suppress(ValueError):  # an unreadable tokenizer must fail only the requests that need it
            _ = self._sampler.vocabulary.token_bytes

    def is_used_by(self, vllm_params: Any) -> bool:
        return self._translator.is_used_by(vllm_params)

    def check(self, vllm_params: Any) -> None:
        try:
            error = self._outcomes[id(vllm_params)]
        except KeyError:
            if self._has_worker or self.is_used_by(vllm_params):
                self._start_check(vllm_params).result()
        else:
            if error:
                raise error

    @contextlib.asynccontextmanager
    async def checked_ahead(self, vllm_params: Any) -> AsyncIterator[None]:
        """Inside the block, `check` answers at once. Raising only there keeps vLLM's own checks and status codes."""
        outcome = None
        try:
            # No thread is held for the wait, or slow requests would use up the loop's few threads.
            await asyncio.wrap_future(await asyncio.to_thread(self._start_check, vllm_params))
        except Exception as error:
            outcome = error
        self._outcomes[id(vllm_params)] = outcome
        try:
            yield
        finally:
            self._outcomes.pop(id(vllm_params), None)

    def _start_check(self, vllm_params: Any) -> Future[None]:
        if self._has_worker:
            return self._sampler.prepare(self._translator.for_worker(vllm_params))
        params = self._translator.for_processors(vllm_params)
        self._translator.require_watermark_kept(vllm_params, params, self._sampler)
        return self._sampler.prepare(params)

    @functools.cached_property
    def _sampler(self) -> Sampler:
        """It never takes a step, so it has the back end that loads no compiler."""
        options = config.vocabulary_options(self._config)
        return Sampler(**options, processors=self._translator.registry, backend="portable")
