"""The conformance kit for processors."""

from logitsmith.testing.conformance import ConformanceError, Report, check_processor

__all__ = ["ConformanceError", "Report", "check_processor"]
