"""The completions of a prompt, from the embedded engine or from a host."""

from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Literal

from logitsmith.contracts.detail import TokenDetail

FinishReason = Literal["stop", "tool_calls", "length", "abort", "error"]


def set_fields(instance: Any, state: tuple[None, dict[str, Any]]) -> None:
    """For unpickling. A pickle from an earlier release lacks the fields that were added since."""
    defaults = {each.name: each.default for each in fields(instance) if each.default is not MISSING}
    defaults |= {each.name: each.default_factory() for each in fields(instance) if callable(each.default_factory)}
    for name, value in (defaults | state[1]).items():
        setattr(instance, name, value)


@dataclass(slots=True)
class Choice:
    """One completion. `token_ids` and `details` hold every generated token; only `text` is trimmed."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    details: list[TokenDetail] = field(default_factory=list, repr=False)
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # the stop string, the stop token or a processor's reason; None for EOS
    error: str | None = None
    telemetry_lost: int | None = None  # records lost, 0 if none; None if the choice is not logged
    score: float | None = None  # what its search ranked it by, or its logprob; None without a search
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # as OpenAI's, and only whole ones
    reasoning: str | None = None  # with `separate_reasoning`, if the model has thought

    __setstate__ = set_fields


@dataclass(slots=True)
class Result:
    """The completions of one prompt."""

    prompt_token_ids: list[int]
    choices: list[Choice]
    prompt_details: list[TokenDetail | None] | None = field(default=None, repr=False)  # the first token has none
    cached_tokens: int = field(default=0, compare=False)  # of the prompt, which the model did not have to read

    __setstate__ = set_fields
