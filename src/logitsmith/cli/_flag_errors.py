"""typer checks a flag's type and range with pydantic, and would print pydantic's own words for a wrong value."""

from typing import Any

import pydantic
import typer
from typer.core import TyperCommand

from logitsmith.params.complaints import complaints_of
from logitsmith.params.errors import brief_json


class PlainCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except typer.BadParameter as error:
            if isinstance(error.__cause__, pydantic.ValidationError):
                complaint = next(complaints_of(error.__cause__, None))
                error.message = f"{complaint.allowed}, got {brief_json(complaint.value)}"
            raise
