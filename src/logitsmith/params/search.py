"""The `search` parameter: one class for each method."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError

from logitsmith.params import limits
from logitsmith.params.complaints import NO_VALUE
from logitsmith.params.controls import Control
from logitsmith.params.errors import from_validation_error, refusal
from logitsmith.params.types import NUMERIC

_Sequences = Annotated[int, Field(ge=1, le=limits.MAX_SEARCH_SEQUENCES), NUMERIC]
_Alpha = Annotated[float, Field(ge=0.01, le=100), NUMERIC]
_Block = Annotated[int, Field(ge=1, le=limits.MAX_COUNT), NUMERIC]


class BestOf(Control):
    """The best of independent samples."""

    method: Literal["best_of"] = Field(description="Draw independent samples, and return the best (best-of-n).")
    samples: _Sequences = Field(8, description="The number of samples to choose from.")
    score: Literal["logprob", "entropy", "confidence"] = Field(
        "logprob",
        description="Rank samples by the mean of this over their tokens. The highest wins, or the lowest entropy.",
    )

    @property
    def sequences(self) -> int:
        return self.samples


class Beam(Control):
    """Beam search, as in transformers."""

    method: Literal["beam"] = Field(description="Look for the likeliest outputs by beam search.")
    width: Annotated[int, Field(ge=1, le=limits.MAX_BEAM_WIDTH), NUMERIC] = Field(4, description="The number of beams.")
    length_penalty: Annotated[float, Field(ge=-10, le=10), NUMERIC] = Field(
        1.0, description="Divide a beam's logprob by its length to this power. Higher favours longer outputs."
    )

    @property
    def sequences(self) -> int:
        return self.width


class Smc(Control):
    """Sequential Monte Carlo for p(output)^alpha."""

    method: Literal["smc"] = Field(description="Sample whole outputs by sequential Monte Carlo (SMC).")
    particles: _Sequences = Field(16, description="The number of outputs (particles) that grow side by side.")
    alpha: _Alpha = Field(
        1.0, description="Sample in proportion to the model's probability of the whole output, raised to this power."
    )
    block: _Block = Field(16, description="The number of tokens between chances to resample the particles.")

    @property
    def sequences(self) -> int:
        return self.particles


class Mh(Control):
    """Metropolis-Hastings for p(output)^alpha, with one chain for each choice."""

    method: Literal["mh"] = Field(description="Sample whole outputs by Metropolis-Hastings (power sampling).")
    alpha: _Alpha = Field(
        4.0, description="Sample in proportion to the model's probability of the whole output, raised to this power."
    )
    block: _Block = Field(32, description="The number of tokens by which the output grows between rounds of moves.")
    moves: Annotated[int, Field(ge=0, le=limits.MAX_SEARCH_MOVES), NUMERIC] = Field(
        4, description="The number of moves after each block. A move proposes a new ending for the output."
    )

    @property
    def sequences(self) -> int:
        return 1


_METHODS: dict[str, type[Control]] = {"best_of": BestOf, "beam": Beam, "smc": Smc, "mh": Mh}


def _by_method(given: Any) -> Any:
    """pydantic's own complaint would speak of tags and discriminators, and put the method in a field's path."""
    if isinstance(given, Control):
        return given
    if not isinstance(given, Mapping):
        raise ValueError('must be an object, such as {"method": "beam"}')
    if not isinstance(method := given.get("method", NO_VALUE), str) or method not in _METHODS:
        raise refusal("search.method", method, f"must be one of {', '.join(_METHODS)}")
    try:
        return _METHODS[method].model_validate(given)
    except ValidationError as error:
        raise from_validation_error(error, "search") from None


SearchMethod = Annotated[BestOf | Beam | Smc | Mh, Field(discriminator="method"), BeforeValidator(_by_method)]
