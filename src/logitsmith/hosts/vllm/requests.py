"""One vLLM worker's `Sampler`, and the requests that are kept in step with vLLM's."""

import functools
import importlib
import itertools
import logging
import random
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from logitsmith.hosts.common import handover as fields
from logitsmith.hosts.common.settings import Settings, misspelt_variables, read_settings
from logitsmith.hosts.stops import completes_a_stop_string
from logitsmith.hosts.vllm import config as facts
from logitsmith.hosts.vllm import v1_plug_ins as legacy
from logitsmith.hosts.vllm.translate import Translator
from logitsmith.params import InvalidRequest, SamplingParams
from logitsmith.registry.registry import Registry
from logitsmith.sampler import Sampler

logger = logging.getLogger("vllm.logitsmith")  # under vLLM's own, to share its handlers and level
_SERIAL = "logitsmith.serial"  # in `extra_args`, which survives the copies that a batch processor is given


@dataclass(eq=False, slots=True)
class Request:
    """One of vLLM's sequences. The object is its own id in the sampler, since plug-ins are told of no other."""

    theirs: Any
    eos: int  # the token that ends it
    params: SamplingParams = field(default_factory=SamplingParams)
    prompt: Sequence[int] = ()
    cause: str | None = None  # why it has failed for good
    reported: str | None = None
    serial: int | None = None  # under which the core keeps `theirs` for V1 plug-ins

    @property
    def req_id(self) -> Any:
        return (self.params.extra_args or {}).get("req_id")

    @property
    def is_logged(self) -> bool:
        return self.req_id is not None

    def report(self, cause: str) -> None:
        if cause != self.reported:
            logger.error("a request is forced to EOS: %r", cause)
        self.reported = cause

    def fail(self, cause: str) -> None:
        self.cause = cause
        self.report(cause)


class Core:
    """Shared by all that one worker holds: `Processors`, `Worker`, and vllm-spyre's instance for each row."""

    _live: ClassVar["weakref.WeakValueDictionary[int, Core]"] = weakref.WeakValueDictionary()

    @classmethod
    def of(cls, vllm_config: Any, device: torch.device) -> "Core":
        core = cls._live.get(id(vllm_config))
        if core is None:
            core = cls._live[id(vllm_config)] = cls(vllm_config, torch.device(device))
        return core

    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        settings = read_settings(vllm_config)
        self.translator = Translator(settings, facts.obstacle_to_telemetry(vllm_config))
        if self.translator.sees_batches and vllm_config.speculative_config:
            raise ValueError("a V1 plug-in knows one row for each request, so it cannot run with speculative decoding")
        self.is_taken_over = False  # by `Worker`, which leaves `Processors` nothing to do
        self._config = vllm_config  # held, so that its id stays its own
        self._originals: dict[int | None, Any] = {}  # vLLM's parameters, by serial
        self._serials = itertools.count()
        self._invariant: dict[type, bool] = {}  # for each V1 plug-in
        # Ranks admit the same requests in the same order, so they agree on these.
        self._seeds = random.Random(facts.stream_name(vllm_config))
        self.sampler = Sampler(
            facts.vocab_size(vllm_config),
            **facts.vocabulary_options(vllm_config),
            processors=[self._hosted(plug_in) if plug_in else entry for entry, plug_in in self.translator.entries],
            device=device,
            backend=settings.backend,
            telemetry=settings.open_telemetry() if facts.writes_telemetry(vllm_config) else None,
        )
        self._device, self._backend = device, settings.backend
        if device.type == "cpu":
            self.warm_up(torch.float32)
        importlib.import_module("logitsmith.kernels.repeats")  # compiles now, and not while a request waits
        self._announce(settings)

    def _announce(self, settings: Settings) -> None:
        """A request's key for a processor that was never loaded is taken to be someone else's, so say what was."""
        for name, meant in misspelt_variables().items():
            logger.warning("logitsmith ignores %r: its setting is %s", name, meant)
        registry, sink = self.translator.registry, "a" if settings.has_sink else "no"
        unnamed = [each.__name__ for each in (*registry.batch_processors, *self.translator.plug_ins)]
        logger.info("logitsmith has the processors %s, and %s telemetry sink", [*registry.by_name, *unnamed], sink)

    def warm_up(self, dtype: torch.dtype) -> None:
        """So that no step waits for the kernels to compile, which a GPU's do for each width and dtype."""
        size = self.sampler.vocabulary.size
        sampler = Sampler(size, device=self._device, backend=self._backend, processors=Registry(with_plug_ins=False))
        for request_id in range(2):
            sampler.add(request_id, SamplingParams(presence_penalty=1))
        sampler.step(torch.zeros(2, size, dtype=dtype, device=self._device), range(2))

    def _hosted(self, plug_in: type) -> type:
        config, originals, invariant = self._config, self._originals, self._invariant

        def build(device: torch.device, is_pin_memory: bool) -> Any:
            instance = plug_in(config, device, is_pin_memory)
            invariant[plug_in] = instance.is_argmax_invariant()
            return instance

        def original(params: SamplingParams) -> Any:
            """A request that has failed shows as a plain one."""
            known = originals.get((params.extra_args or {}).get(_SERIAL, -1))
            return importlib.import_module("vllm").SamplingParams() if known is None else known

        return legacy.hosted(plug_in.__name__, build, original)

    def runs_after_temperature(self, params: SamplingParams) -> bool:
        """Whether any of the request's processors is argmax-invariant."""
        registry = self.translator.registry
        unknown = bool(registry.batch_processors)  # installed ones, which only an instance could tell
        return unknown or any(self._invariant.values()) or fields.any_invariant(registry.resolve(params))

    def open(self, theirs: Any, translate: Callable[[Any], SamplingParams]) -> Request:
        """A new request, with its slow preparation begun. One that cannot be served has its `cause` set."""
        endings = (theirs.eos_token_id, *self.sampler.vocabulary.eos_token_ids, *(theirs.stop_token_ids or ()), 0)
        request = Request(theirs, next(token for token in endings if token is not None))
        seed = self._seeds.getrandbits(63)
        try:
            params = translate(theirs)
            request.params = params.replace(seed=seed) if params.seed is None else params
            if self.translator.plug_ins:
                self._keep_original(request)
            self.sampler.prepare(request.params)
        except Exception as error:
            request.fail(describe(error))
        return request

    def _keep_original(self, request: Request) -> None:
        serial = request.serial = next(self._serials)
        self._originals[serial] = request.theirs
        request.params = request.params.replace(extra_args={**(request.params.extra_args or {}), _SERIAL: serial})

    def admit(self, request: Request, output: Sequence[int]) -> None:
        """Put the request in the sampler, once its tokens can be read."""
        size = self.sampler.vocabulary.size
        prompt = [token for token in request.prompt if 0 <= token < size]  # not an image's placeholders
        request.prompt = ()
        try:
            self.sampler.add(request, request.params, prompt_ids=prompt, output_ids=output)
        except Exception as error:
            request.fail(describe(error))

    def close(self, request: Request) -> None:
        self.sampler.remove(request)
        self._originals.pop(request.serial, None)

    def has_ended(self, request: Request, output: Sequence[int]) -> bool:
        """Whether vLLM ends the request here. Async scheduling runs a step more before it knows of a stop token.

        Stop strings are found later still, in the front end, which only a log would show.
        """
        tokenizer, theirs = self.sampler.vocabulary.tokenizer, request.theirs
        if len(output) < max(theirs.min_tokens, 1):
            return False
        if output[-1] == theirs.eos_token_id or output[-1] in (theirs.stop_token_ids or ()):
            return True
        if tokenizer is None or not request.is_logged:
            return False
        decode = functools.partial(tokenizer.decode, skip_special_tokens=theirs.skip_special_tokens)
        return completes_a_stop_string(output, theirs, decode)


def describe(error: Exception) -> str:
    if isinstance(error, InvalidRequest):
        return str(error)
    logger.error("logitsmith has met a fault", exc_info=error)
    return f"{type(error).__name__}: {error}"
