"""What an operator configures, in vLLM's additional config or in the environment."""

import difflib
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic

from logitsmith.params.errors import from_validation_error
from logitsmith.telemetry import Telemetry
from logitsmith.telemetry.settings import configured

_PREFIX = "LOGITSMITH_"
_NAME = re.compile(r"[^\s,?]+(?:\?\S*[^\s,])?")  # a comma inside a processor's settings is theirs
_Names = Annotated[
    tuple[Any, ...], pydantic.BeforeValidator(lambda given: _NAME.findall(given) if isinstance(given, str) else given)
]


class Settings(pydantic.BaseModel):
    """Each field is read from `additional_config["logitsmith"]`, or else from `LOGITSMITH_<FIELD>`."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid")

    processors: _Names = ()
    alias_v1: bool = False  # supply vllm.v1.sample.logits_processor where vLLM has removed it
    backend: Literal["cpu", "portable", "triton"] | None = None
    valkey_url: str | None = None
    valkey_prefix: str | None = None
    valkey_ttl: int | None = None
    telemetry_file: str | None = None
    telemetry_deadline: float | None = None

    @property
    def has_sink(self) -> bool:
        return bool(self.valkey_url or self.telemetry_file)

    def open_telemetry(self) -> Telemetry | None:
        return configured(**self.model_dump(exclude={"processors", "alias_v1", "backend"}, exclude_none=True))


def read_settings(vllm_config: Any) -> Settings:
    additional = getattr(vllm_config, "additional_config", None)
    given = additional.get("logitsmith", {}) if isinstance(additional, Mapping) else {}
    if not isinstance(given, Mapping):
        raise ValueError("additional_config.logitsmith must be an object")
    try:
        return Settings.model_validate(_environment() | dict(given))
    except pydantic.ValidationError as error:
        refused = from_validation_error(error)
        source = "additional_config.logitsmith" if refused.field in given else f"{_PREFIX}{refused.field}".upper()
        raise ValueError(f"bad setting in {source}: {refused}") from None


def misspelt_variables() -> dict[str, str]:
    """Variables that are nearly settings, and what each resembles. Others with the prefix may be a processor's own."""
    known = [name.upper() for name in Settings.model_fields]
    return {
        name: _PREFIX + close
        for name in os.environ
        if name.startswith(_PREFIX) and (rest := name.removeprefix(_PREFIX)) not in known
        for close in difflib.get_close_matches(rest.upper(), known, n=1, cutoff=0.8)
    }


def _environment() -> dict[str, str]:
    """An empty variable counts as unset, unless it is the prefix."""
    found = {name: os.environ.get(_PREFIX + name.upper()) for name in Settings.model_fields}
    return {name: value for name, value in found.items() if value or (value == "" and name == "valkey_prefix")}
