"""The parameters that are objects: `after_thinking`, `confidence_stop` and `repetition_detection`."""

import math
import sys
from collections.abc import Mapping
from typing import Annotated, Any, Self

import pydantic
from pydantic import Field

from logitsmith.params import limits
from logitsmith.params.bulk import field_keys, limit_unknown_keys
from logitsmith.params.types import NUMERIC, Count, Cutoff, Fraction, Mass, NonNegative, TopK

CONFIDENCE_TOP = 20
_PatternSize = Annotated[int, Field(ge=0, le=limits.MAX_PHRASE_LENGTH), NUMERIC]


class Control(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        """None stands for a field's default, as in `SamplingParams`."""
        if not isinstance(given, Mapping):
            return given
        known = field_keys(cls)
        limited = limit_unknown_keys(given, known)
        return {name: value for name, value in limited.items() if value is not None or name not in known}


class StepSettings(Control):
    """Temperature and truncation parameters that replace a request's own. One that is not given stays as it was."""

    temperature: NonNegative | None = Field(None, description="Switch to this temperature. 0 is greedy decoding.")
    dynatemp_range: NonNegative | None = Field(None, description="Switch to this range of dynamic temperature.")
    dynatemp_exponent: NonNegative | None = Field(None, description="Switch to this dynamic temperature exponent.")
    temperature_last: bool | None = Field(None, description="Switch whether temperature follows truncation.")
    top_n_sigma: NonNegative | None = Field(None, description="Switch to this top-n-sigma truncation. 0 is off.")
    min_p: Fraction | None = Field(None, description="Switch to this min-p truncation. 0 is off.")
    top_k: TopK | None = Field(None, description="Switch to this top-k truncation. 0 and -1 are off.")
    top_p: Fraction | None = Field(None, description="Switch to this top-p (nucleus) truncation. 1 is off.")
    typical_p: Mass | None = Field(None, description="Switch to this typical-p truncation. 1 is off.")
    epsilon_cutoff: Cutoff | None = Field(None, description="Switch to this floor on a token's probability. 0 is off.")
    eta_cutoff: Cutoff | None = Field(None, description="Switch to this entropy-dependent floor. 0 is off.")
    xtc_probability: Fraction | None = Field(None, description="Switch to this chance of excluding top choices (XTC).")
    xtc_threshold: Fraction | None = Field(None, description="Switch to this least probability of an XTC top choice.")

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


# The least and the greatest value that `StepSettings` takes for each field, in its order and of the field's own type.
_NON_NEGATIVE, _FRACTION, _CUTOFF = (0.0, sys.float_info.max), (0.0, 1.0), (0.0, math.nextafter(1, 0))
STEP_RANGES: dict[str, tuple[float, float]] = {
    "temperature": _NON_NEGATIVE,
    "dynatemp_range": _NON_NEGATIVE,
    "dynatemp_exponent": _NON_NEGATIVE,
    "temperature_last": (False, True),
    "top_n_sigma": _NON_NEGATIVE,
    "min_p": _FRACTION,
    "top_k": (-1, sys.maxsize),
    "top_p": _FRACTION,
    "typical_p": (math.nextafter(0, 1), 1.0),
    "epsilon_cutoff": _CUTOFF,
    "eta_cutoff": _CUTOFF,
    "xtc_probability": _FRACTION,
    "xtc_threshold": _FRACTION,
}


def step_settings(given: dict[str, Any]) -> dict[str, Any]:
    """What `StepSettings` makes of them. It takes microseconds for every row of a step, so plain values go round it."""
    for name, value in given.items():
        bounds = STEP_RANGES.get(name)
        if not (bounds and type(value) is type(bounds[0]) and bounds[0] <= value <= bounds[1]):
            return StepSettings.model_validate(given).given()
    return given if len(given) == 1 else {name: given[name] for name in STEP_RANGES if name in given}


class ConfidenceWindow(Control):
    """A token's confidence is minus the mean of the `top` largest raw logprobs at its position."""

    threshold: NonNegative = Field(description="Stop when the mean confidence over a full window falls below this.")
    window: Annotated[int, Field(ge=1, le=limits.MAX_CONFIDENCE_WINDOW), NUMERIC] = Field(
        2048, description="The number of recent tokens whose confidence is averaged."
    )
    top: Annotated[int, Field(ge=1, le=limits.MAX_LOGPROBS), NUMERIC] = Field(
        CONFIDENCE_TOP, description="The number of top logprobs that make up one token's confidence."
    )


class LoopPattern(Control):
    """A loop is `min_count` copies of one block of tokens. The fields and their defaults are vLLM's."""

    max_pattern_size: _PatternSize = Field(
        0, description="The longest repeating block to look for, in tokens. 0 turns loop detection off."
    )
    min_pattern_size: _PatternSize = Field(
        0, description="The shortest repeating block to look for, in tokens. 0 means 1."
    )
    min_count: Count = Field(0, description="The number of consecutive copies of a block that make a loop, at least 2.")

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.min_pattern_size > self.max_pattern_size:
            raise ValueError("must have a min_pattern_size of at most its max_pattern_size")
        if self.max_pattern_size and self.min_count < 2:
            raise ValueError("must have a min_count of at least 2")
        if self.max_pattern_size * self.min_count > limits.MAX_LOOP_LENGTH:
            raise ValueError(f"must keep max_pattern_size times min_count within {limits.MAX_LOOP_LENGTH:,}")
        return self
