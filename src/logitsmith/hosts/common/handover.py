"""What to hand back to a host that draws the token itself, and may first apply some of the request's fields.

The token must follow our order of stages all the same, so we do as little as keeps that order.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from logitsmith.hosts.common.rows import force_tokens, select_rows
from logitsmith.params import SamplingParams
from logitsmith.params.sampling import in_stages
from logitsmith.sampler import Sampler

PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
_SHAPING = in_stages("temperature", "truncation")


class Handover(Enum):
    LOGITS = auto()  # the logits after the processors, for the host to finish
    DISTRIBUTION = auto()  # the final log-probabilities, scaled so that the host's temperature cancels
    TOKEN = auto()  # our own draw, as the only token left


class Handed(NamedTuple):
    """What `hand_over` found, all by the host's rows."""

    errors: dict[int, str]
    stops: dict[int, str]  # the reason, where the row's token is the last that its processors allow
    drawn_rows: list[int]  # where only our own token is left


def changed_fields(params: SamplingParams, names: Iterable[str]) -> list[str]:
    """Those of the fields that are not at their default."""
    return sorted(name for name in names if getattr(params, name) != SamplingParams.model_fields[name].default)


def choose_handover(sampler: Sampler, params: SamplingParams, host_fields: Iterable[str] = ()) -> Handover:
    """`host_fields` are the fields that the host will go on to apply, with this request's values."""
    by_host = changed_fields(params, host_fields)
    if any(name in by_host for name in PENALTIES):  # the host's would come after our processors, and not before
        return Handover.TOKEN
    late_processor = sampler.runs_after_temperature(params)
    host_can_finish = not late_processor and not changed_fields(params, _SHAPING.difference(host_fields))
    if host_can_finish or ("temperature" in by_host and params.temperature == 0):
        return Handover.LOGITS
    # The host will truncate our result again. A second top-p cuts deeper, and so does min-p if the weights have moved.
    cuts_deeper = "top_p" in by_host or ("min_p" in by_host and (late_processor or params.temperature_last))
    return Handover.TOKEN if cuts_deeper else Handover.DISTRIBUTION


def hand_over(
    sampler: Sampler,
    handover: Handover,
    logits: torch.Tensor,
    rows: list[int],
    request_ids: Sequence[Hashable],
    drafts: Mapping[Any, Sequence[int]] | None = None,
    temperatures: list[float] | None = None,
) -> Handed:
    """Overwrite these rows of the host's logits. Nothing is committed.

    `temperatures` are those by which the host will divide the rows, if it will.
    """
    size = sampler.vocabulary.size
    given = select_rows(logits, rows, size)
    if handover is Handover.TOKEN:
        step = sampler.step(given, request_ids, commit=False, drafts=drafts)
        force_tokens(logits, rows, step.token_ids.clamp(min=0))
        return Handed(_by_host_row(step.row_errors, rows), _by_host_row(step.row_stops, rows), rows)
    processed = sampler.process(given, request_ids, drafts, final=handover is Handover.DISTRIBUTION)
    if handover is Handover.DISTRIBUTION and temperatures:
        processed.logits.mul_(processed.logits.new_tensor(temperatures)[:, None])
    logits[rows, :size] = processed.logits.to(logits.dtype)
    drawn_rows = [rows[index] for index in processed.drawn_rows]
    return Handed(_by_host_row(processed.row_errors, rows), _by_host_row(processed.row_stops, rows), drawn_rows)


def _by_host_row(found: dict[int, str], rows: list[int]) -> dict[int, str]:
    return {rows[index]: text for index, text in found.items()}
