"""Search methods over "continue these tokens". They know nothing of the engine that does it."""

from logitsmith.search.paths import Expand, Found, Job, Path, Sample, Token
from logitsmith.search.search import Search, longest_output, proposal

__all__ = ["Expand", "Found", "Job", "Path", "Sample", "Search", "Token", "longest_output", "proposal"]
