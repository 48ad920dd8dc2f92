"""The command line. Each module here that has no leading underscore is a command, through its function `command`.

`--help` imports them all, so they import torch and transformers only inside their functions.
"""

import importlib
import importlib.metadata
import io
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from logitsmith.cli._flag_errors import PlainCommand
from logitsmith.cli._terminal import report

__all__ = ["main"]


def main(args: Sequence[str] | None = None) -> None:
    """Run a command and exit. Bad input and start-up errors end in one line and exit status 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model can write what the terminal cannot encode
    try:
        _application()(args, prog_name="logitsmith")
    except (ValueError, OSError, ImportError) as error:
        if os.environ.get("LOGITSMITH_DEBUG"):
            raise
        report(f"error: {_reason(error)}")
        sys.exit(1)


def _application() -> typer.Typer:
    app = typer.Typer(
        add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode="markdown"
    )
    app.callback()(_program)
    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            app.command(module.name, cls=PlainCommand)(importlib.import_module(f"{__name__}.{module.name}").command)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"logitsmith {importlib.metadata.version('logitsmith')}")
        raise typer.Exit


def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Logits processors written once, and an exact fused sampler."""


def _reason(error: Exception) -> str:
    return f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
