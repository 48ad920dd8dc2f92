"""How a server's adapter reports an exception that it must not raise, since that would end the server."""

import logging

from logitsmith.params import InvalidRequest


def describe(error: Exception, logger: logging.Logger) -> str:
    """The cause to report. Anything but a refusal is a fault of ours, whose traceback goes to the log."""
    if isinstance(error, InvalidRequest):
        return str(error)
    logger.error("logitsmith has met a fault", exc_info=error)
    return f"{type(error).__name__}: {error}"
