"""Counter-based randomness: every number is a pure function of (key, position, lane).

`mix` is the SplitMix64 finaliser, a bijection on 64 bits. Each back end restates `uniform` in its own language, and
tests hold them to this one.
"""

GOLDEN = 0x9E3779B97F4A7C15
MIX_1 = 0xBF58476D1CE4E5B9
MIX_2 = 0x94D049BB133111EB
_ALL = 2**64 - 1

# Lanes are independent streams at one position. A lane is below 2**32; processors use those from FIRST_FREE_LANE.
DRAW_LANE = 0
XTC_LANE = 1
FIRST_FREE_LANE = 2


def mix(bits: int) -> int:
    bits &= _ALL
    bits = (bits ^ bits >> 30) * MIX_1 & _ALL
    bits = (bits ^ bits >> 27) * MIX_2 & _ALL
    return bits ^ bits >> 31


def stream_key(seed: int, choice: int) -> int:
    """The key of a (seed, choice) pair, as a signed 64-bit integer."""
    key = mix(mix(seed + GOLDEN) + GOLDEN * (choice + 1))
    return key - (key >> 63 << 64)


def uniform(key: int, position: int, lane: int) -> float:
    """A number in [0, 1) with 53 random bits."""
    return (mix(key ^ mix(GOLDEN * ((position << 32) + lane + 1))) >> 11) * 2.0**-53
