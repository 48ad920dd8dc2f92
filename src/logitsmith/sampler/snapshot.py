"""A sequence as plain data."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from logitsmith.contracts.records import Records, RecordStore
from logitsmith.params import SamplingParams
from logitsmith.sampler.observations import Observation, Observations, SavedObservations
from logitsmith.sampler.random_stream import RandomStream

_VERSION = 2  # version 1 had no observations


@dataclass(frozen=True)
class Snapshot:
    """All that `Sampler.restore` needs to go on exactly as the sequence would have. It can be pickled."""

    params: SamplingParams
    prompt_ids: "array[int]" = field(repr=False)
    output_ids: "array[int]" = field(repr=False)
    choice: int
    _random_keys: tuple[tuple[int, int], ...] = field(repr=False)  # each key, after the position where it starts
    _observed: SavedObservations | None = field(default=None, repr=False)

    @property
    def records(self) -> Mapping[str, Sequence[Any]]:
        """The `history.records` of each of the request's processors that observes tokens, by its name."""
        stores = self._observed.observations.records if self._observed else {}
        return {name: Records(store, self.output_ids) for name, store in stores.items()}

    @property
    def uncommitted_ids(self) -> list[int]:
        """What the last step drew for observing processors and did not commit. Committing these keeps their records."""
        return self._observed.observations.drawn_ids() if self._observed else []

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the parameters that were given are stored, so that a later release with more of them can load it."""
        given = self.params.model_dump(exclude_unset=True)
        rest = self.prompt_ids, self.output_ids, self.choice, self._random_keys
        return load, (_VERSION, type(self.params), given, *rest, self._observed and _as_data(self._observed))


def saved_state(snapshot: Snapshot) -> tuple[RandomStream, SavedObservations | None]:
    """A new copy of its random stream, and its observations. Not a method, as only `Sampler.restore` has use for it."""
    return RandomStream(snapshot.choice, snapshot._random_keys), snapshot._observed  # noqa: SLF001


def load(version: int, params_class: type[SamplingParams], given: dict[str, Any], *rest: Any) -> Snapshot:
    """Stored pickles name this function and `SamplingParams`, so both must stay importable from where they are."""
    if version not in (1, _VERSION):
        raise ValueError(f"the snapshot has version {version}, but this logitsmith reads versions 1 and {_VERSION}")
    if version == 1:
        return Snapshot(params_class(**given), *rest)
    prompt_ids, output_ids, choice, random_keys, observed = rest
    observed = observed and _from_data(*observed)
    return Snapshot(params_class(**given), prompt_ids, output_ids, choice, random_keys, observed)


def _as_data(saved: SavedObservations) -> tuple[Any, ...]:
    """With no class of ours in it, so that a stored pickle does not fix their names."""
    observations, output = saved
    stores = {name: (store.kinds, store.numbers, store.texts) for name, store in observations.records.items()}
    return stores, observations.stop, [tuple(each) for each in observations.drawn], output


def _from_data(stores: dict[str, Any], stop: Any, drawn: list[Any], output: "array[int]") -> SavedObservations:
    records = {name: RecordStore(*parts) for name, parts in stores.items()}
    return SavedObservations(Observations(records, stop, [Observation(*each) for each in drawn]), output)
