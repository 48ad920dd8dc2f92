"""`Sampler`, and the values that it returns. Hosts and the engine import nothing else from this package."""

from logitsmith.sampler.failures import is_dead_end
from logitsmith.sampler.sampler import Sampler
from logitsmith.sampler.snapshot import Snapshot
from logitsmith.sampler.step import Processed, Step
from logitsmith.sampler.verified import Verified

__all__ = ["Processed", "Sampler", "Snapshot", "Step", "Verified", "is_dead_end"]
