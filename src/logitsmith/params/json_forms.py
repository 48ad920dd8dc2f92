"""What prompts and tokens' numbers look like as JSON, whether in a file, a log or a reply."""

import math
import re
from itertools import accumulate

PROMPT_KEYS = ("prompt", "messages", "chat_template_kwargs", "output_ids")
STATS = ("logit", "entropy", "log_z", "log_z_temperature")  # what `stats` reports of each token

UNDECODED = re.compile("[\udc80-\udcff]")  # a byte that is not UTF-8, as `surrogateescape` keeps it
_BRACE = re.compile(r'"(?:\\.|[^"\\])*+"?|([{}])')  # strings are matched only to step over them


def finite_or_none(value: float | None) -> float | None:
    """JSON has no NaN or infinity."""
    return value if value is not None and math.isfinite(value) else None


def is_cut_short(line: str, opening: str) -> bool:
    """Whether a line is what a crash leaves of an object that starts with `opening`: one that never closes."""
    steps = (1 if brace == "{" else -1 for brace in _BRACE.findall(line) if brace)
    return opening.startswith(line[: len(opening)]) and all(accumulate(steps))
