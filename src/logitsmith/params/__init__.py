"""Requests as plain data: the parameters, their limits, and the error that refuses them."""

from logitsmith.params.errors import InvalidRequest
from logitsmith.params.sampling import SamplingParams
from logitsmith.params.structured import StructuredOutputs

__all__ = ["InvalidRequest", "SamplingParams", "StructuredOutputs"]
