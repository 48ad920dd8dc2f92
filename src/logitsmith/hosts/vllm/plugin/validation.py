"""Refuses bad requests in vLLM's front end, the one place from which an error reaches the client."""

import weakref
from functools import cached_property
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
    if id(vllm_config) not in _validators:
        _validators[id(vllm_config)] = _Validator(vllm_config)
        weakref.finalize(vllm_config, _validators.pop, id(vllm_config), None)
    _validators[id(vllm_config)].check(vllm_params)


def _callers_config() -> Any:
    """The config of the engine that is validating a request. vLLM passes none, but the caller holds it."""
    configs = (getattr(frame.f_locals.get("self"), "vllm_config", None) for frame in host_frames("vllm"))
    return next((each for each in configs if each is not None), None)


class _Validator:
    def __init__(self, vllm_config: Any) -> None:
        self._config = weakref.proxy(vllm_config)
        self._translator = Translator(vllm_config)
        names_worker = config.is_ours(vllm_config.parallel_config.worker_cls)
        self._has_worker = names_worker and not config.obstacle_to_worker(vllm_config)

    def check(self, vllm_params: Any) -> None:
        if self._has_worker:
            self._sampler.prepare(self._translator.for_worker(vllm_params)).result()
        elif self._translator.is_used_by(vllm_params):
            self._sampler.prepare(self._translator.for_processors(vllm_params)).result()

    @cached_property
    def _sampler(self) -> Sampler:
        """It never takes a step, so it has the back end that loads no compiler."""
        options = config.vocabulary_options(self._config)
        return Sampler(**options, processors=self._translator.registry, backend="portable")
