"""The conformance kit for processors. The float64 reference beside it serves this project's own tests."""

from logitsmith.testing.conformance import ConformanceError, Report, check_processor

__all__ = ["ConformanceError", "Report", "check_processor"]
