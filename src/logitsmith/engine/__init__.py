"""The embedded engine: transformers' causal models, continuously batched, sampled by `Sampler`."""

from logitsmith.engine.llm import LLM
from logitsmith.engine.loop import Counts, Engine
from logitsmith.engine.results import Choice, Delta, Request, Result
from logitsmith.text.prompts import Prompt

__all__ = ["LLM", "Choice", "Counts", "Delta", "Engine", "Prompt", "Request", "Result"]
