"""A sequence as plain data."""

from array import array
from dataclasses import dataclass, field
from typing import Any

from logitsmith.params import SamplingParams

_VERSION = 1


@dataclass(frozen=True)
class Snapshot:
    """All that `Sampler.restore` needs to go on exactly as the sequence would have. It can be pickled."""

    params: SamplingParams
    prompt_ids: "array[int]" = field(repr=False)
    output_ids: "array[int]" = field(repr=False)
    choice: int
    random_keys: tuple[tuple[int, int], ...]  # each key of the random stream, after the position where it starts

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the parameters that were given are stored, so that a later release with more of them can load it."""
        given = self.params.model_dump(exclude_unset=True)
        rest = self.prompt_ids, self.output_ids, self.choice, self.random_keys
        return load, (_VERSION, type(self.params), given, *rest)


def load(version: int, params_class: type[SamplingParams], given: dict[str, Any], *rest: Any) -> Snapshot:
    """Stored pickles name this function and `SamplingParams`, so both must stay importable from where they are."""
    if version != _VERSION:
        raise ValueError(f"the snapshot has version {version}, but this logitsmith reads version {_VERSION}")
    return Snapshot(params_class(**given), *rest)
