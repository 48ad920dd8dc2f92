"""Refuses bad requests in SGLang's front end, with no wait on its event loop."""

import asyncio
import copy
import threading
from concurrent.futures import Future
from typing import Any

from logitsmith.hosts.sglang.translate import Translator, vocabulary_options
from logitsmith.sampler import Sampler


class Validator:
    def __init__(self, translator: Translator, manager: Any) -> None:
        self._translator, self._manager = translator, manager
        self._sampler: Sampler | None = None
        self._lock = threading.Lock()

    async def check(self, request: Any) -> None:
        """Raise `InvalidRequest`, which SGLang answers with a 400, for what would fail whatever the prompt."""
        await asyncio.wrap_future(await asyncio.to_thread(self._prepare, request))

    def _prepare(self, request: Any) -> Future[None]:
        sampler = self._checking_sampler()
        return sampler.prepare(self._translator.params(request, sampler.vocabulary.size))

    def _checking_sampler(self) -> Sampler:
        """It never takes a step, so it has the back end that loads no compiler."""
        with self._lock:
            if self._sampler is None:
                # A copy, since a fast tokenizer raises if one thread changes its settings while another uses it.
                options = vocabulary_options(self._manager.model_config, copy.deepcopy(self._manager.tokenizer))
                self._sampler = Sampler(**options, processors=self._translator.registry, backend="portable")
            return self._sampler
