"""What the host and a child process tell each other. Those of a step are plain tuples, which pickle much faster."""

from typing import NamedTuple

# The text that a grammar forces next, and how many of its bytes come before any token that could run past its end.
Forced = tuple[bytes, int]
NOTHING_FORCED: Forced = b"", 0

# A sequence, its grammar, how many of its tokens to keep, the tokens to add, the CPU seconds allowed for its mask, and
# those allowed for looking ahead to the forced text, or 0 if that is not wanted.
MaskJob = tuple[int, int, int, list[int], float, float]

# How many tokens the matcher holds, which is fewer than asked if one did not fit; a number for the next mask, and that
# mask unless the number stands for it already; the matcher's error, if any; the CPU seconds spent on the mask; the
# forced text and the CPU seconds spent on that, if it was wanted; and, in a step's last reply, the bytes that the
# process has grown by. The mask is empty if a token did not fit.
MaskReply = tuple[int, int, bytes | None, str, float, tuple[Forced, float] | None, int]


class Compilation(NamedTuple):
    lark: str
    first_mask: bytes
    seconds: float  # of CPU time, to compile `lark`
