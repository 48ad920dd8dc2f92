"""What `structured_outputs.finish_in_budget` needs of a request's other parameters."""

from typing import TYPE_CHECKING

from logitsmith.params.errors import refusal
from logitsmith.params.search import BestOf

if TYPE_CHECKING:
    from logitsmith.params.sampling import SamplingParams

STOP_REASON = "budget"
CUTS_SHORT = "cannot be used with finish_in_budget, since it could cut the output short"
_MASKS = ("allowed_token_ids", "bad_words", "bad_words_ids", "banned_phrases", "no_repeat_ngram_size")


def finishes_in_budget(params: "SamplingParams") -> bool:
    return bool(params.structured_outputs and params.structured_outputs.finish_in_budget)


def reported_reason(has_stopped: bool, stop_reason: str | int | None, processor_stop: str | None) -> str | int | None:
    """The stop rules' reason comes before a processor's, but an EOS must not hide that a value had to be closed."""
    return stop_reason if has_stopped and processor_stop != STOP_REASON else processor_stop


def check_finishing(params: "SamplingParams") -> None:
    """Refuse whatever would break the guarantee."""
    detects_loops = params.repetition_detection and params.repetition_detection.max_pattern_size
    for name in ("stop", "confidence_stop", *(["repetition_detection"] if detects_loops else [])):
        if value := getattr(params, name):
            raise refusal(name, value, CUTS_SHORT)
    for name in _MASKS:
        if value := getattr(params, name):
            raise refusal(name, value, "cannot be used with finish_in_budget, since it could ban the closing tokens")
    if params.search and not isinstance(params.search, BestOf):
        raise refusal("search", params.search.method, "must use the method best_of when finish_in_budget is on")
    if params.max_tokens == 0:
        raise refusal("max_tokens", 0, "must be at least 1 with finish_in_budget")
