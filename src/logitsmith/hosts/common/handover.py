"""Groups of `SamplingParams` fields, for dividing a step's work with a host."""

from collections.abc import Iterable

from logitsmith.params import SamplingParams
from logitsmith.params.sampling import in_stages
from logitsmith.registry.registry import Use

# What acts after the edits, on the shape of the distribution.
SHAPING = in_stages("temperature", "truncation")


def changed(params: SamplingParams, names: Iterable[str]) -> list[str]:
    """Those of the fields that are not at their default."""
    return sorted(name for name in names if getattr(params, name) != SamplingParams.model_fields[name].default)


def any_invariant(uses: Iterable[Use]) -> bool:
    """Whether a processor is to run after the temperature."""
    return any(getattr(use.processor, "argmax_invariant", False) for use in uses)
