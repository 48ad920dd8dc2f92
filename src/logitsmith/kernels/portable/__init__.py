"""The sampler in batched torch operations, for any device."""

from logitsmith.kernels.portable.backend import PortableBackend
from logitsmith.kernels.portable.trace import Trace

__all__ = ["PortableBackend", "Trace"]
