"""Where logitsmith joins SGLang. The hook registry is supported, but these targets are SGLang's internals."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from logitsmith.hosts.sglang.step import SchedulerStep
from logitsmith.hosts.sglang.translate import SglangSettings, Translator
from logitsmith.hosts.sglang.validation import Validator

_FRONT_END = "sglang.srt.managers.tokenizer_manager.TokenizerManager"
_WORKER = "sglang.srt.managers.tp_worker.TpModelWorker"
_RETIRER = "sglang.srt.managers.scheduler_components.request_retirer.RequestRetirer"


def register() -> None:
    hooks = _Hooks(Translator(SglangSettings.read({}, "the environment")))
    around: dict[str, Callable[..., Any]] = {
        f"{_FRONT_END}._tokenize_one_request": hooks.tokenize,
        f"{_FRONT_END}._batch_tokenize_and_process": hooks.tokenize,
        f"{_WORKER}.__init__": hooks.start_worker,
        f"{_WORKER}.forward_batch_generation": hooks.run_batch,
        # Not `ModelRunner.sample`, whose later work with the tokens must still be done.
        "sglang.srt.sampling.sampling_pipeline.SamplingPipeline.sample": hooks.sample,
        "sglang.srt.managers.req.Req.update_finish_state": hooks.keep_token,
        f"{_RETIRER}.release": hooks.retire,
        f"{_RETIRER}.abort_retracted": hooks.retire,
    }
    for target, hook in around.items():
        pkgutil.resolve_name(target)  # raises if it is missing, where SGLang would go on without the hook
        HookRegistry.register(target, hook, HookType.AROUND)


class _Hooks:
    """Each is called with SGLang's own function, and then that function's arguments."""

    def __init__(self, translator: Translator) -> None:
        self._translator = translator
        self._validator_of = functools.lru_cache(maxsize=1)(functools.partial(Validator, translator))
        self._step: SchedulerStep | None = None  # only in a scheduler's process
        self._batch: Any = None  # while it runs

    async def tokenize(self, stock: Any, manager: Any, *rest: Any, **named: Any) -> Any:
        tokenized = await stock(manager, *rest, **named)
        for request in tokenized if isinstance(tokenized, list) else [tokenized]:
            if self._translator.takes(request):
                await self._validator_of(manager).check(request)
        return tokenized

    def start_worker(self, stock: Any, worker: Any, *rest: Any, **named: Any) -> None:
        stock(worker, *rest, **named)
        if not worker.is_draft_worker and worker.model_config.is_generation:
            self._step = SchedulerStep(self._translator, worker)  # before SGLang gives the spare memory to its cache

    def run_batch(self, stock: Any, worker: Any, batch: Any, *rest: Any, **named: Any) -> Any:
        self._batch = None if worker.is_draft_worker else batch
        try:
            return stock(worker, batch, *rest, **named)
        finally:
            self._batch = None

    def sample(self, stock: Any, pipeline: Any, logits_output: Any, forward_batch: Any, **named: Any) -> Any:
        run_stock = functools.partial(stock, pipeline, logits_output, forward_batch, **named)
        if self._step is None or self._batch is None:
            return run_stock()
        return self._step.sample(self._batch, logits_output, forward_batch, run_stock)

    def keep_token(self, stock: Any, req: Any, new_accepted_len: int = 1) -> None:
        """SGLang has just added a token to the request, and decides whether that ends it."""
        run_stock = functools.partial(stock, req, new_accepted_len)
        if self._step is None or req.finished() or not new_accepted_len:
            run_stock()
        else:
            self._step.keep_token(req, run_stock)

    def retire(self, stock: Any, retirer: Any, req: Any, **named: Any) -> None:
        if self._step is not None:
            self._step.close(req)
        stock(retirer, req, **named)
