"""A processor's exception, restated: at admission as the refusal of a request, and later as the failure of a row."""

import logging

from logitsmith.contracts import Processor
from logitsmith.params import InvalidRequest
from logitsmith.params.errors import one_line
from logitsmith.processors.field_processor import FieldProcessor

logger = logging.getLogger("logitsmith")

NO_TOKEN_LEFT = "no token is left"  # starts the cause of every row whose rules have masked all tokens


class RowFailure(Exception):
    """Ends one row. Its message is the cause that the caller sees."""


def is_dead_end(cause: str) -> bool:
    """Whether a row failed only because its rules left no token, and not by a fault."""
    return cause.startswith(NO_TOKEN_LEFT)


def failure_in(name: str, error: Exception) -> RowFailure:
    logger.debug("processor %r failed", name, exc_info=error)
    return RowFailure(f"processor {name!r} failed: {type(error).__name__}: {one_line(error)}")


def refusal_by(processor: type[Processor], error: BaseException) -> InvalidRequest:
    """A processor's exception at admission, as a refusal. Built-ins are named after the field that turns them on."""
    if isinstance(error, InvalidRequest):
        return error
    cause = one_line(error)
    if not isinstance(error, ValueError | TimeoutError):
        cause = f"{type(error).__name__}: {cause}"
    if issubclass(processor, FieldProcessor):
        refused = InvalidRequest(f"{processor.name}: {cause}", processor.name)
    else:
        refused = InvalidRequest(f"processors.{processor.name}: {cause}", "processors")
    refused.__cause__ = error
    return refused
