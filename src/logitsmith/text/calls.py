"""The arguments of a call that takes one prompt or many, such as `LLM.generate`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from logitsmith.params import InvalidRequest
from logitsmith.params.errors import Overloaded, refusal


def prompts_with_params(prompts: Any, params: Any) -> list[tuple[Any, Any]]:
    """Each prompt with its parameters, given one for all or a list with one for each. Neither is checked yet."""
    batch = _as_batch(prompts)
    each: Sequence[Any] = params if isinstance(params, list | tuple) else [params] * len(batch)
    if len(each) != len(batch):
        allowed = f"must be one SamplingParams, or a list with as many as there are prompts ({len(batch)})"
        raise refusal("params", len(each), allowed)
    return list(zip(batch, each, strict=True))


def with_position(error: InvalidRequest, position: int, count: int) -> InvalidRequest:
    """The refusal of one of a call's `count` requests, which says which it is if there are several."""
    if count == 1:
        return error
    kind = Overloaded if isinstance(error, Overloaded) else InvalidRequest
    return kind(f"{error} (in request {position})", error.field)


def _as_batch(prompts: Any) -> list[Any]:
    """A lone prompt, in any of its forms, is a batch of one."""
    prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    batch = list(prompts)
    return [batch] if batch and isinstance(batch[0], int) else batch
