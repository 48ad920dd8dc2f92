"""What the host and a child process tell each other. Those of a step are plain tuples, which pickle much faster."""

from typing import NamedTuple

# The text that a grammar forces next, and how many of its bytes come before any token that could run past its end.
Forced = tuple[bytes, int]
NOTHING_FORCED: Forced = b"", 0

LONGEST_WAY = 2000  # tokens
LONG_INTEGER = 15  # digits, from which a bound may keep an integer from getting another

# Tokens that finish the grammar; and, if it takes none, whether the grammar also has nothing more to allow.
Way = tuple[list[int], bool]

# The last way that was known, how many tokens the output has left, and the next tokens to find a way after. The flag
# is set for the one token that was drawn. Otherwise they are to replace it, and a way's first token is added to them.
WayJob = tuple[list[int], int, list[int], bool]

# A sequence, its grammar, how many of its tokens to keep, the tokens to add, the CPU seconds allowed for its mask,
# those allowed for looking ahead to the forced text, or 0 if that is not wanted; and any ways that are wanted in
# place of a mask, with the CPU seconds after which to give up on them.
MaskJob = tuple[int, int, int, list[int], float, float, tuple[WayJob, float] | None]

# How many tokens the matcher holds, which is fewer than asked if one did not fit; a number for the next mask, and that
# mask unless the number stands for it already; the matcher's error, if any; the CPU seconds spent on the mask; the
# forced text and the CPU seconds spent on that, if it was wanted; the ways, by the token before each, if they were
# wanted; and, in a step's last reply, the bytes that the process has grown by. The mask is empty if a token did not
# fit, or ways were wanted.
MaskReply = tuple[int, int, bytes | None, str, float, tuple[Forced, float] | None, dict[int, Way] | None, int]


class Hints(NamedTuple):
    """What the search for a way to finish needs to know of one grammar."""

    endings: frozenset[int]  # which no way may hold
    special_ids: list[int]  # the special tokens that the grammar names
    words: list[bytes]  # tried before single characters
    examples: list[bytes]  # of its patterns and literals, tried where single characters lead nowhere


class Place(NamedTuple):
    """A place in a JSON value that is a set, or leads to one. The numbers are those of other places in a list."""

    is_set: bool
    items: list[int | None]  # of an array; the last stands for all later ones too
    properties: dict[str, int | None]
    other_keys: int | None


class Compilation(NamedTuple):
    lark: str
    places: list[Place]  # of the sets that `lark` leaves to the host
    first_mask: bytes
    seconds: float  # of CPU time, to compile `lark`
