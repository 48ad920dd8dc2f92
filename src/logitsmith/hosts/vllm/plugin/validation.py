"""Refuses bad requests in vLLM's front end, the one place where an error reaches the client."""

import weakref
from functools import cached_property
from typing import Any

from logitsmith.contracts import Vocabulary
from logitsmith.hosts.common.frames import host_frames
from logitsmith.hosts.common.settings import read_settings
from logitsmith.hosts.vllm import config as facts
from logitsmith.hosts.vllm.translate import Translator
from logitsmith.sampler.admission.admission import Admission

_doors: dict[int, "_Door"] = {}  # by the identity of an engine's config, for as long as that lives


def validate(theirs: Any) -> None:
    """Raise `InvalidRequest` for what a worker would fail on, as far as that shows without the prompt."""
    config = _callers_config()
    if config is None:
        translator = Translator(read_settings(None))
        if translator.is_used_by(theirs):
            translator.registry.resolve(translator.for_processors(theirs, before_penalties=False))
        return
    if id(config) not in _doors:
        _doors[id(config)] = _Door(config)
        weakref.finalize(config, _doors.pop, id(config), None)
    _doors[id(config)].check(theirs)


def _callers_config() -> Any:
    """The config of the engine that is validating a request. vLLM passes none, but the caller holds it."""
    configs = (getattr(frame.f_locals.get("self"), "vllm_config", None) for frame in host_frames("vllm"))
    return next((config for config in configs if config is not None), None)


class _Door:
    def __init__(self, vllm_config: Any) -> None:
        settings = read_settings(vllm_config)
        self._config = weakref.proxy(vllm_config)
        self._translator = Translator(settings, facts.obstacle_to_telemetry(vllm_config))
        self._has_worker = facts.replaces_sampler(vllm_config, settings)

    def check(self, theirs: Any) -> None:
        if self._has_worker:
            params = self._translator.for_worker(theirs, facts.vocab_size(self._config))
        elif self._translator.is_used_by(theirs):
            params = self._translator.for_processors(theirs, before_penalties=False)
        else:
            return
        self._admission.prepare(params).result()

    @cached_property
    def _admission(self) -> Admission:
        vocabulary = Vocabulary(facts.vocab_size(self._config), **facts.vocabulary_options(self._config))
        return Admission(vocabulary, self._translator.registry, None)
