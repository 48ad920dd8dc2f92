"""Finds the tokens that would extend a repeat, for DRY and the n-gram rule. Importing it loads the kernels."""

from logitsmith.kernels.repeats.index import RepeatIndex

__all__ = ["RepeatIndex"]
