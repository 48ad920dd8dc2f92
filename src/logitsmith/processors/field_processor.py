"""The base class of the built-ins that fields of `SamplingParams` turn on."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

from logitsmith.contracts import Processor
from logitsmith.params import SamplingParams


class FieldProcessor(Processor):
    """Its `name` is that of the main field, so that refusals and explain speak in the request's own terms."""

    # The class that takes its place beside a plug-in with an `edit`, whose `edits.set` would win over its own.
    beside_plug_in_edits: ClassVar[type[Processor] | None] = None

    @classmethod
    def config_from(cls, params: SamplingParams) -> Mapping[str, Any] | None:
        """The config that the request's fields give, or None if they leave the processor off."""
        raise NotImplementedError


class GroupedProcessor(FieldProcessor):
    """A built-in whose `edit` is cheaper if the work of all its rows is first done together."""

    @classmethod
    def before_edits(cls, processors: Sequence[Self], batch_size: int) -> None:
        """Called once in a step, with the instances whose `edit` is about to run and the number of all sequences."""
        raise NotImplementedError
