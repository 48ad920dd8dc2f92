"""What to hand back to a host that draws the token itself, and may first apply some of the request's fields.

The token must follow our order of stages all the same, so we do as little as keeps that order.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from logitsmith.hosts.common.rows import force_tokens, select_rows, to_device
from logitsmith.params import SamplingParams
from logitsmith.params.errors import refusal
from logitsmith.params.finishing import finishes_in_budget
from logitsmith.params.sampling import in_stages
from logitsmith.sampler import Processed, Sampler, Step

PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
_SHAPING = in_stages("temperature", "truncation")


class Handover(Enum):
    LOGITS = auto()  # the logits after the processors, for the host to finish
    DISTRIBUTION = auto()  # the final log-probabilities, scaled so that the host's temperature cancels
    TOKEN = auto()  # our own draw, as the only token left


class Handed(NamedTuple):
    """What a handover found, all by the host's rows."""

    errors: dict[int, str]
    stops: dict[int, str]  # the reason, where the row's token is the last that its processors allow
    drawn_rows: list[int]  # where only our own token is left


def changed_fields(params: SamplingParams, names: Iterable[str]) -> list[str]:
    """Those of the fields that are not at their default."""
    return sorted(name for name in names if getattr(params, name) != SamplingParams.model_fields[name].default)


def refuse_host_fields(params: SamplingParams, left_to_host: Iterable[str], host: str) -> None:
    """Refuse a field that an adapter leaves to its host. Under `finish_in_budget` we keep `max_tokens` ourselves."""
    for name in changed_fields(params, left_to_host):
        if name != "max_tokens" or not finishes_in_budget(params):
            raise refusal(name, getattr(params, name), f"cannot be set in a LogitsAdapter, which leaves it to {host}")


def choose_handover(sampler: Sampler, params: SamplingParams, host_fields: Iterable[str] = ()) -> Handover:
    """`host_fields` are the fields that the host will go on to apply, with this request's values."""
    by_host = changed_fields(params, host_fields)
    if any(name in by_host for name in PENALTIES):  # the host's would come after our processors, and not before
        return Handover.TOKEN
    late_processor = sampler.has_processor_after_temperature(params)
    host_can_finish = not late_processor and not changed_fields(params, _SHAPING.difference(host_fields))
    if host_can_finish or ("temperature" in by_host and params.temperature == 0):
        return Handover.LOGITS
    # The host will truncate our result again. A second top-p cuts deeper, and so does min-p if the weights have moved.
    cuts_deeper = "top_p" in by_host or ("min_p" in by_host and (late_processor or params.temperature_last))
    return Handover.TOKEN if cuts_deeper else Handover.DISTRIBUTION


def start_hand_over(
    sampler: Sampler,
    handover: Handover,
    logits: torch.Tensor,
    rows: list[int],
    request_ids: Sequence[Hashable],
    drafts: Mapping[Any, Sequence[int]] | None = None,
    temperatures: list[float] | None = None,
) -> Callable[[], Handed]:
    """Overwrite these rows of the host's logits. Nothing is committed.

    `temperatures` are those by which the host will divide the rows, if it will. Only the function that it returns
    waits for a device. Of several such functions call the latest first, and then the others have nothing to wait for.
    """
    started = [
        (rows[part], _overwrite(sampler, handover, logits, rows[part], ids, own, temperatures and temperatures[part]))
        for part, ids, own in _slices(request_ids, drafts or {}, sampler.max_rows_at_once)
    ]

    def finish() -> Handed:
        errors, stops, drawn_rows = handed = Handed({}, {}, [])
        for own_rows, result in reversed(started):
            errors |= {own_rows[index]: cause for index, cause in result.row_errors.items()}
            stops |= {own_rows[index]: reason for index, reason in result.row_stops.items()}
            drawn_rows[:0] = own_rows if isinstance(result, Step) else [own_rows[index] for index in result.drawn_rows]
        return handed

    return finish


def _slices(
    request_ids: Sequence[Hashable], drafts: Mapping[Any, Sequence[int]], most: int
) -> Iterator[tuple[slice, Sequence[Hashable], Mapping[Any, Sequence[int]]]]:
    """Runs of whole requests with up to `most` rows: where those rows lie, the requests, and their drafts."""
    size = max(most // (1 + max(map(len, drafts.values()), default=0)), 1)
    if len(request_ids) <= size:
        yield slice(None), request_ids, drafts
        return
    end = 0
    for first in range(0, len(request_ids), size):
        ids = request_ids[first : first + size]
        own = {request_id: drafts[request_id] for request_id in ids if request_id in drafts}
        start, end = end, end + len(ids) + sum(map(len, own.values()))
        yield slice(start, end), ids, own


def _overwrite(
    sampler: Sampler,
    handover: Handover,
    logits: torch.Tensor,
    rows: list[int],
    request_ids: Sequence[Hashable],
    drafts: Mapping[Any, Sequence[int]],
    temperatures: list[float] | None,
) -> Step | Processed:
    size = sampler.vocabulary.size
    given = select_rows(logits, rows, size)
    if handover is Handover.TOKEN:
        step = sampler.step(given, request_ids, commit=False, drafts=drafts)
        force_tokens(logits, rows, step.token_ids.clamp(min=0))
        return step
    processed = sampler.process(given, request_ids, drafts, final=handover is Handover.DISTRIBUTION)
    if handover is Handover.DISTRIBUTION and temperatures:
        processed.logits.mul_(to_device(temperatures, logits)[:, None])
    if rows:
        logits[:, :size].index_copy_(0, to_device(rows, logits), processed.logits.to(logits.dtype))
    # This frees them, since the result is kept for its errors until the last slice is done.
    processed.logits.set_()  # type: ignore[call-overload]
    return processed
