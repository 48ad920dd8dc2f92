"""Reading users' text files."""

import re
from itertools import accumulate

UNDECODED = re.compile("[\udc80-\udcff]")  # a byte that is not UTF-8, as `surrogateescape` keeps it
_BRACE = re.compile(r'"(?:\\.|[^"\\])*+"?|([{}])')  # strings are matched only to step over them


def is_cut_short(line: str, opening: str) -> bool:
    """Whether a line is what a crash leaves of an object that starts with `opening`: one that never closes."""
    steps = (1 if brace == "{" else -1 for brace in _BRACE.findall(line) if brace)
    return opening.startswith(line[: len(opening)]) and all(accumulate(steps))
