"""What an operator configures, in a host's own config or in the environment."""

import difflib
import logging
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic

from logitsmith.params.errors import from_validation_error
from logitsmith.telemetry import Telemetry
from logitsmith.telemetry.settings import configured

_PREFIX = "LOGITSMITH_"
_NAME = re.compile(r"[^\s,?]+(?:\?\S*[^\s,])?")  # a comma inside a processor's settings does not end the name
_Names = Annotated[
    tuple[Any, ...], pydantic.BeforeValidator(lambda given: _NAME.findall(given) if isinstance(given, str) else given)
]


class Settings(pydantic.BaseModel):
    """Each field is read from the host's config, or else from `LOGITSMITH_<FIELD>`. A host may add fields."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid")

    processors: _Names = ()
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
        sink_settings = Settings.model_fields.keys() - {"processors", "backend"}
        return configured(**self.model_dump(include=sink_settings, exclude_none=True))

    def log(self, logger: logging.Logger, processors: list[str]) -> None:
        """A request's key for a processor that was never loaded is silently ignored, so say which ones were."""
        for name, meant in self.misspelt_variables().items():
            logger.warning("logitsmith ignores %r: its setting is %s", name, meant)
        sink = "a" if self.has_sink else "no"
        logger.info("logitsmith has the processors %s, and %s telemetry sink", processors, sink)

    @classmethod
    def read(cls, given: Any, source: str) -> Self:
        """`given` is what the host's config holds for us, and `source` is what to call that place in an error."""
        if not isinstance(given, Mapping):
            raise ValueError(f"{source} must be an object")
        found = {name: os.environ.get(_PREFIX + name.upper()) for name in cls.model_fields}
        # An empty variable counts as unset, but for the key prefix, which may well be empty.
        variables = {name: value for name, value in found.items() if value or (value == "" and name == "valkey_prefix")}
        try:
            return cls.model_validate(variables | dict(given))
        except pydantic.ValidationError as error:
            refused = from_validation_error(error)
            place = source if refused.field in given else f"{_PREFIX}{refused.field}".upper()
            raise ValueError(f"bad setting in {place}: {refused}") from None

    @classmethod
    def misspelt_variables(cls) -> dict[str, str]:
        """Variables that are nearly settings, and what each resembles. Others with the prefix may be a processor's."""
        known = [name.upper() for name in cls.model_fields]
        return {
            name: _PREFIX + close
            for name in os.environ
            if name.startswith(_PREFIX) and (rest := name.removeprefix(_PREFIX)) not in known
            for close in difflib.get_close_matches(rest.upper(), known, n=1, cutoff=0.8)
        }
