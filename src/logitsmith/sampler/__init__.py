"""Slots, the registry of processors, and one step from logits to tokens."""

from logitsmith.sampler.sampler import Sampler
from logitsmith.sampler.step import Step

__all__ = ["Sampler", "Step"]
