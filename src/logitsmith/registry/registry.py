"""The processors that a sampler offers, and which of them a request turns on."""

import inspect
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import pydantic

from logitsmith.batch import BatchProcessor
from logitsmith.batch.vllm_types import derives_from_vllm, vllm_params
from logitsmith.contracts import DenseProcessor, Processor
from logitsmith.contracts.processor import overrides
from logitsmith.params import InvalidRequest, SamplingParams
from logitsmith.params.errors import one_line, refusal
from logitsmith.params.sampling import NESTED_KEY
from logitsmith.processors import BUILT_INS, NAME_HOLDERS
from logitsmith.processors.field_processor import FieldProcessor
from logitsmith.processors.phrases.bad_words import BadWords
from logitsmith.registry import loading
from logitsmith.registry.config import validate_config
from logitsmith.telemetry import target

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]{0,63}")
_RESERVED = (NESTED_KEY, *target.KEYS, BadWords.name)


class Use(NamedTuple):
    """A processor that a request turns on."""

    processor: type[Processor]
    config: Any


class Registry:
    """Built-ins, then installed plug-ins, then the processors given. One that cannot serve raises ValueError."""

    def __init__(self, processors: Iterable[Any] = (), *, with_plug_ins: bool = True) -> None:
        plug_ins = loading.installed() if with_plug_ins else []
        given = [
            processor for processor in map(loading.load, loading.as_list(processors)) if processor not in BUILT_INS
        ]
        # Naming an installed plug-in, to give it settings or a place in the order, does not register it twice.
        plug_ins = [plug_in for plug_in in plug_ins if _origin(plug_in) not in map(_origin, given)]
        # Those that lack a required setting are not offered: installing a package must not stop every sampler.
        self.unconfigured = [plug_in for plug_in in plug_ins if getattr(plug_in, "settings", ...) is None]
        self.by_field = [processor for processor in BUILT_INS if issubclass(processor, FieldProcessor)]
        self.by_name = {processor.name: processor for processor in BUILT_INS if processor not in self.by_field}
        self.batch_processors: list[type[BatchProcessor]] = []
        self.ordered: list[Any] = list(BUILT_INS)  # classes of every kind, in the order in which they run
        for processor in (*plug_ins, *given):
            if processor not in self.unconfigured:
                self._register(processor)

    def _register(self, processor: Any) -> None:
        if issubclass(processor, BatchProcessor):
            if processor in self.batch_processors:
                raise ValueError(f"the processor {_path(processor)} is registered twice")
            self.batch_processors.append(processor)
        else:
            if problem := _problem(processor):
                raise ValueError(f"the processor {_path(processor)} {problem}")
            if rival := next((other for other in self.ordered if _same_name(other, processor)), None):
                raise ValueError(f"two processors are named {processor.name!r}: {_path(rival)} and {_path(processor)}")
            self.by_name[processor.name] = processor
        self.ordered.append(processor)

    def resolve(self, params: SamplingParams) -> list[Use]:
        """The request's processors with their checked configs, in the order registered."""
        for batch_processor in self.batch_processors:
            try:
                batch_processor.validate_params(vllm_params(params) if derives_from_vllm(batch_processor) else params)
            except Exception as error:
                raise InvalidRequest(f"{batch_processor.__name__}: {one_line(error)}", "extra_args") from error
        uses = [
            Use(processor, validate_config(processor.Config, given, ""))
            for processor in self.by_field
            if (given := processor.config_from(params)) is not None
        ]
        chosen = self._chosen(params)
        for name, processor in self.by_name.items():
            if name in chosen or processor.always:
                field, given = chosen.get(name, ("processors", {}))
                uses.append(Use(processor, validate_config(processor.Config, given, f"{field}.{name}")))
        if any(use.processor not in BUILT_INS and overrides(use.processor, "edit") for use in uses):
            return [Use(_beside_plug_in_edits(processor), config) for processor, config in uses]
        return uses

    def _chosen(self, params: SamplingParams) -> dict[str, tuple[str, Any]]:
        chosen = {name: ("extra_args", given) for name, given in (params.extra_args or {}).items()}
        for name, given in (params.processors or {}).items():
            if name in chosen:
                raise refusal("processors", name, "must not name a processor that extra_args names too")
            chosen[name] = ("processors", given)
        for name, (field, _) in chosen.items():
            if any(getattr(plug_in, "name", None) == name for plug_in in self.unconfigured):
                raise refusal(field, name, "must not name a processor whose settings the operator has not given")
            if field == "processors" and name not in self.by_name:
                raise refusal(field, name, f"must name a registered processor ({', '.join(sorted(self.by_name))})")
        return chosen


def _beside_plug_in_edits(processor: type[Processor]) -> type[Processor]:
    return (issubclass(processor, FieldProcessor) and processor.beside_plug_in_edits) or processor


def _problem(processor: type[Processor]) -> str | None:
    """Why the class cannot be registered, if it cannot."""
    name = getattr(processor, "name", None)
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        return f"needs a `name` of up to 64 letters, digits, `_`, `.` and `-`, got {name!r}"
    if name in _RESERVED:
        return f"cannot be named {name!r}, which is reserved"
    if not (isinstance(processor.Config, type) and issubclass(processor.Config, pydantic.BaseModel)):
        return "needs a `Config` that is a subclass of pydantic.BaseModel"
    if processor.settings is None:
        return f"needs the operator's settings {_required(processor.Settings)}: use `configure`, or `?name=value`"
    if processor.always and (required := _required(processor.Config)):
        return f"runs for every request, so its Config needs defaults for {required}"
    return _method_problem(processor)


def _method_problem(processor: type[Processor]) -> str | None:
    dense = issubclass(processor, DenseProcessor)
    apply = inspect.getattr_static(processor, "apply", None)
    if dense and apply is vars(DenseProcessor)["apply"]:
        return "is a DenseProcessor, and needs a classmethod `apply`"
    if not dense and apply is not None and not overrides(processor, "edit"):
        return "has `apply`, which is called only for a subclass of DenseProcessor"
    for method in ("prepare", "apply") if dense else ("prepare",):
        if inspect.isfunction(inspect.getattr_static(processor, method)):
            return f"needs `{method}` to be a classmethod"
    return None


def _required(model: type[pydantic.BaseModel]) -> list[str]:
    return [name for name, field in model.model_fields.items() if field.is_required()]


def _same_name(other: Any, processor: type[Processor]) -> bool:
    holds_its_name = other in NAME_HOLDERS or other not in BUILT_INS
    return holds_its_name and issubclass(other, Processor) and other.name == processor.name


def _origin(processor: Any) -> tuple[str, Any]:
    """The same for a class and for what `configure` makes of it."""
    return _path(processor), getattr(processor, "name", None)


def _path(processor: type) -> str:
    return f"{processor.__module__}:{processor.__qualname__}"
