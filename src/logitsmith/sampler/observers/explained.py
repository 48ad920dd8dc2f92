"""How a request asks for its steps to be explained, and where it finds the answer. Both are private."""

from typing import Self

from logitsmith.params import SamplingParams

NOTE = ":explain"  # the key in a token's notes; no processor can have this name


class Explained(SamplingParams):
    """The same parameters, for a request whose steps are explained."""

    chosen_ids: tuple[int, ...] = ()  # the output starts with these tokens, whatever its steps draw

    @classmethod
    def of(cls, params: SamplingParams, chosen_ids: tuple[int, ...] = ()) -> Self:
        return cls(**{name: getattr(params, name) for name in params.model_fields_set}, chosen_ids=chosen_ids)
