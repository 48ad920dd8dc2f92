"""The tokens that sequences' grammars force next."""

from logitsmith.processors.grammar.processor import Structured
from logitsmith.sampler.sequence import Sequence


def forced_tokens(sequences: list[Sequence]) -> list[list[int]]:
    grammars = {
        sequence: instance.processor
        for sequence in sequences
        for instance in sequence.sparse
        if isinstance(instance.processor, Structured) and _goes_on(sequence)
    }
    forced = dict(zip(grammars, Structured.forced_tokens(list(grammars.values()), len(sequences)), strict=True))
    return [forced.get(sequence, []) for sequence in sequences]


def _goes_on(sequence: Sequence) -> bool:
    return not sequence.error and not (sequence.observations and sequence.observations.stop)
