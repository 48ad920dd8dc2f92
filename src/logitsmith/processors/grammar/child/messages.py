"""What the host and a child process tell each other. Those of a step are plain tuples, which pickle much faster."""

from typing import NamedTuple

# A sequence, its grammar, how many of its tokens to keep, the tokens to add, and the CPU seconds allowed.
MaskJob = tuple[int, int, int, list[int], float]

# How many tokens the matcher holds, which is fewer than asked if one did not fit; a number for the next mask, and that
# mask unless the number stands for it already; the matcher's error, if any; the CPU seconds spent; and, in a step's
# last reply, the bytes that the process has grown by. The mask is empty if a token did not fit.
MaskReply = tuple[int, int, bytes | None, str, float, int]


class Compilation(NamedTuple):
    lark: str
    first_mask: bytes
    seconds: float  # of CPU time, to compile `lark`
