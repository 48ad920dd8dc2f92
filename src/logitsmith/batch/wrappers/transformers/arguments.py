"""Who gives each argument of a transformers processor's class: the operator, the sampler or the request."""

from __future__ import annotations

import inspect
import math
import types
import typing
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import pydantic

from logitsmith.batch.wrappers.transformers.classes import bounds
from logitsmith.contracts import Vocabulary
from logitsmith.contracts.vocabulary import required_tokenizer

_PROMPT_LENGTH = ("prompt_length", "prompt_length_to_skip", "input_ids_seq_length", "input_start_len", "begin_index")
_EOS = ("eos_token_id", "eos_token_ids")
ONE_ROW = ("batch_size", "num_beams")
_SUPPLIED = {"device", "vocab_size", "tokenizer", *_EOS, *_PROMPT_LENGTH, *ONE_ROW}
_NOT_DATA = {"model": "it runs a model", "encoder_input_ids": "it needs an encoder's ids"}


class Arguments:
    """Raises TypeError, with the cause alone, if a required argument can come from no one."""

    def __init__(self, cls: type, fixed: Mapping[str, Any]) -> None:
        self._cls, self._fixed = cls, fixed
        signature = inspect.signature(cls)
        signature.bind_partial(**fixed)
        free = {
            name: each
            for name, each in signature.parameters.items()
            if name not in fixed and each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        }
        self._supplied = {name: each for name, each in free.items() if name in _SUPPLIED}
        self.takes_device = "device" in self._supplied
        self.takes_prompt_length = not self._supplied.keys().isdisjoint(_PROMPT_LENGTH)
        fields = {name: field for name in free if name not in _SUPPLIED and (field := self._field(free[name]))}
        options = pydantic.ConfigDict(allow_inf_nan=False, protected_namespaces=())
        self.config: type[pydantic.BaseModel] = pydantic.create_model("Config", __config__=options, **fields)

    def check_fixed(self) -> None:
        """Let the class judge the operator's arguments now, if it needs no others."""
        if not self._supplied and not any(field.is_required() for field in self.config.model_fields.values()):
            try:
                self._cls(**self._fixed)
            except ValueError as error:
                raise TypeError(error) from error

    def build(self, config: Any, vocabulary: Vocabulary, prompt_length: int, device: Any) -> Any:
        """An instance of the class."""
        known = {"device": device, "vocab_size": vocabulary.size}
        known |= dict.fromkeys(ONE_ROW, 1) | dict.fromkeys(_PROMPT_LENGTH, prompt_length)
        arguments = {name: known[name] for name in self._supplied if name in known}
        for name, parameter in self._supplied.items():
            is_required = parameter.default is parameter.empty
            if name == "tokenizer" and (is_required or vocabulary.tokenizer is not None):
                arguments[name] = required_tokenizer(vocabulary)
            elif name in _EOS and (is_required or vocabulary.eos_token_ids):
                arguments[name] = self._eos(parameter, vocabulary)
        given = {name: getattr(config, name) for name in config.model_fields_set}
        return self._cls(**arguments, **given, **self._fixed)

    def _eos(self, parameter: inspect.Parameter, vocabulary: Vocabulary) -> int | list[int]:
        """A list where the name or the annotation admits one, and otherwise the first."""
        if not vocabulary.eos_token_ids:
            raise ValueError("needs an EOS token, and the sampler was given none")
        takes_list = parameter.name.endswith("s") or "list" in str(parameter.annotation).lower()
        return list(vocabulary.eos_token_ids) if takes_list else vocabulary.eos_token_ids[0]

    def _field(self, parameter: inspect.Parameter) -> Any:
        """The argument as a field of the `Config`, or None if it keeps its default since no request could give it."""
        name, default = parameter.name, parameter.default
        kind = None if name in _NOT_DATA or name.startswith("_") else self._json_type(parameter)
        if kind is None and default is parameter.empty:
            cause = _NOT_DATA.get(name, f"a request cannot give `{name}` as JSON")
            raise TypeError(f"{cause}, unless you fix `{name}` by keyword")
        if kind is None or (isinstance(default, float) and not math.isfinite(default)):
            return None
        limits: dict[str, Any] = bounds(self._cls).get(name, {})
        return kind, pydantic.Field(... if default is parameter.empty else default, **limits)

    def _json_type(self, parameter: inspect.Parameter) -> Any:
        """The part of the annotation that JSON can express, or None."""
        if parameter.annotation is parameter.empty:
            return Any
        holder = types.SimpleNamespace(__annotations__={"value": parameter.annotation})
        scope = getattr(inspect.unwrap(self._cls.__init__), "__globals__", {})  # type: ignore[misc]
        try:
            kind = typing.get_type_hints(holder, scope)["value"]
        except NameError:  # a class that is imported only for type checkers
            return None
        is_union = typing.get_origin(kind) in (typing.Union, types.UnionType)
        choices = tuple(filter(_is_json, typing.get_args(kind) if is_union else [kind]))
        return typing.Union[choices] if set(choices) - {type(None)} else None  # noqa: UP007


def _is_json(kind: Any) -> bool:
    with suppress(pydantic.PydanticUserError):
        pydantic.TypeAdapter(kind).json_schema()
        return True
    return False
