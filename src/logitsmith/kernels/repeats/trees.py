"""The repeat index's kernels: a hash table of search trees over the positions of a sequence.

The *context* of a position is the tokens before it, read backwards, up to `longest` of them. Positions that hold the
same token, and whose first `shortest` tokens of context hash alike, form a *group*. So the groups under the hash of the
sequence's end name every token that could extend a repeat, and no other position is looked at.

Each group is a binary search tree in order of context, with every position above all older ones. Contexts that share
their first n tokens are neighbours in that order, so for every n the newest of them lies on the path that a search
takes. One descent therefore finds the longest repeat in any window. A position goes in at the root, by splitting the
tree, and comes out again by joining the halves. Hashes only choose a tree: lengths come from comparing tokens.

The kernels use nothing from other files, so Numba's cache, which watches this file alone, is never stale.
"""

from typing import Any

import numba
import numpy as np
from numba import int32, int64

from logitsmith.kernels.cpu.compiler import entry_point, kernel

NOWHERE = -1
RULE = np.dtype(
    [
        ("shortest", "i8"),
        ("longest", "i8"),  # longer repeats count as this long
        ("salt", "i8"),  # odd and under 2**31; it shapes the tables and trees, never a result
        ("salt_power", "i8"),  # salt ** shortest % 2**32
    ]
)
NODE = np.dtype(
    [
        ("hash", "u4"),  # of the first `shortest` tokens of context
        ("partner", "i4"),  # the older position of the group whose context agrees furthest
        ("agreed", "i4"),  # how far that is
        # A group is named by its oldest position, which holds these:
        ("root", "i4"),
        ("next_by_hash", "i4"),
        ("next_by_pair", "i4"),
    ]
)
BUCKET = np.dtype([("by_hash", "i4"), ("by_pair", "i4")])  # lists of groups: by their hash, and by hash and token


@kernel
def _scrambled(rule: Any, value: int) -> int:
    """Distinct 32-bit values stay distinct, in an order that no text can count on: that keeps the trees shallow."""
    return int(value * rule.salt & 0xFFFFFFFF)


@kernel
def _bucket(rule: Any, buckets: Any, value: int) -> Any:
    return buckets[_scrambled(rule, value) * len(buckets) >> 32]


@kernel
def _agreement(tokens: Any, nodes: Any, position: int, older: int, known: int, limit: int) -> int:
    """How far two contexts agree, up to `limit`, given that they agree for `known` tokens."""
    before = nodes[position - 1]
    if before.partner == older - 1:  # a long repeat grows by one token, and need not be read again
        known = max(known, before.agreed + 1)
    limit = min(limit, older)
    while known < limit and tokens[position - 1 - known] == tokens[older - 1 - known]:
        known += 1
    return min(known, limit)


@kernel
def _sorts_lower(rule: Any, tokens: Any, older: int, position: int, agreed: int) -> bool:
    if agreed == older:
        return True
    return _scrambled(rule, tokens[older - 1 - agreed]) < _scrambled(rule, tokens[position - 1 - agreed])


@kernel
def _split(rule: Any, tokens: Any, nodes: Any, children: Any, position: int, older: int) -> None:
    """Put `position` on top of the tree whose root is `older`. It takes the place of one with an equal context."""
    node = nodes[position]
    low, high = 2 * position, 2 * position + 1  # where in `children` each half goes on
    low_agreed = high_agreed = 0
    while older != NOWHERE:
        agreed = _agreement(tokens, nodes, position, older, min(low_agreed, high_agreed), rule.longest)
        if agreed > node.agreed:
            node.partner, node.agreed = older, agreed
        if agreed == rule.longest:
            children[low], children[high] = children[2 * older], children[2 * older + 1]
            return
        if _sorts_lower(rule, tokens, older, position, agreed):
            children[low], low, low_agreed = older, 2 * older + 1, agreed
            older = children[low]
        else:
            children[high], high, high_agreed = older, 2 * older, agreed
            older = children[high]
    children[low] = children[high] = NOWHERE


@kernel
def _join(rule: Any, nodes: Any, children: Any, position: int) -> int:
    """Undo `_split`, and return the earlier root."""
    replaced = nodes[position].partner if nodes[position].agreed == rule.longest else NOWHERE
    link, low, high = 2 * position, children[2 * position], children[2 * position + 1]
    while max(low, high) > replaced:
        if low > high:
            children[link], link = low, 2 * low + 1
            low = children[link]
        else:
            children[link], link = high, 2 * high
            high = children[link]
    children[link] = replaced
    if replaced != NOWHERE:
        children[2 * replaced], children[2 * replaced + 1] = low, high
    return int(children[2 * position])


@kernel
def _longest(rule: Any, tokens: Any, nodes: Any, children: Any, older: int, start: int, end: int, limit: int) -> int:
    """The longest repeat of the tokens before `end` that comes before a position of this tree, from `start` on."""
    best = NOWHERE
    low_agreed = high_agreed = 0
    while older - start > best:
        agreed = _agreement(tokens, nodes, end, older, min(low_agreed, high_agreed), limit)
        best = max(best, min(agreed, older - start))
        if agreed == limit:
            break
        if _sorts_lower(rule, tokens, older, end, agreed):
            older, low_agreed = children[2 * older + 1], agreed
        else:
            older, high_agreed = children[2 * older], agreed
    return best


@kernel
def _lists(rule: Any, tokens: Any, nodes: Any, buckets: Any, position: int) -> tuple[Any, Any]:
    """The buckets of the two lists that the position's group belongs in."""
    hashed = nodes[position].hash
    return _bucket(rule, buckets, hashed), _bucket(rule, buckets, _scrambled(rule, hashed) ^ tokens[position])


@kernel
def _group(tokens: Any, nodes: Any, group: int, position: int) -> int:
    """The position's group, if it is in the list by pair that starts at `group`."""
    while group != NOWHERE and (tokens[group] != tokens[position] or nodes[group].hash != nodes[position].hash):
        group = nodes[group].next_by_pair
    return group


@kernel
def _insert(rule: Any, tokens: Any, nodes: Any, children: Any, buckets: Any, position: int) -> None:
    of_hash, of_pair = _lists(rule, tokens, nodes, buckets, position)
    group = _group(tokens, nodes, of_pair.by_pair, position)
    if group == NOWHERE:
        group, node = position, nodes[position]
        node.root, node.next_by_hash, node.next_by_pair = NOWHERE, of_hash.by_hash, of_pair.by_pair
        of_hash.by_hash = of_pair.by_pair = position
    _split(rule, tokens, nodes, children, position, nodes[group].root)
    nodes[group].root = position


@kernel
def _extend(
    rule: Any, tokens: Any, nodes: Any, children: Any, buckets: Any, spared: Any, indexed: int, end: int
) -> None:
    for position in range(indexed, end):
        node, token = nodes[position], tokens[position]
        node.partner = node.agreed = NOWHERE
        leaving = 0
        if position >= rule.shortest:
            leaving = tokens[position - rule.shortest]
            if not spared[token >> 5] >> (token & 31) & 1:
                _insert(rule, tokens, nodes, children, buckets, position)
        nodes[position + 1].hash = (node.hash * rule.salt + token - leaving * rule.salt_power) & 0xFFFFFFFF


def _search(
    rules: Any,
    tokens: Any,
    nodes: Any,
    children: Any,
    buckets: Any,
    spared: Any,
    found: Any,
    indexed: int,
    start: int,
    end: int,
    limit: int,
) -> int:
    """Index the positions from `indexed` to `end`, then look for repeats within [start, end) of up to `limit` tokens.

    Writes each token that would extend one, then the repeat's length, to `found`, and returns how much it wrote.
    """
    rule, written = rules[0], 0
    _extend(rule, tokens, nodes, children, buckets, spared, indexed, end)
    group = _bucket(rule, buckets, nodes[end].hash).by_hash
    while group != NOWHERE:
        if nodes[group].hash == nodes[end].hash:
            length = _longest(rule, tokens, nodes, children, nodes[group].root, start, end, limit)
            if length >= rule.shortest:
                found[written], found[written + 1] = tokens[group], length
                written += 2
        group = nodes[group].next_by_hash
    return written


def _retract(rules: Any, tokens: Any, nodes: Any, children: Any, buckets: Any, indexed: int, end: int) -> None:
    """Take the positions from `end` to `indexed` out of the index, newest first."""
    rule = rules[0]
    for position in range(indexed - 1, end - 1, -1):
        of_hash, of_pair = _lists(rule, tokens, nodes, buckets, position)
        group = _group(tokens, nodes, of_pair.by_pair, position)
        if group == position:
            of_hash.by_hash, of_pair.by_pair = nodes[position].next_by_hash, nodes[position].next_by_pair
        elif group != NOWHERE:  # spared tokens, and the first few positions, were never put in
            nodes[group].root = _join(rule, nodes, children, position)


_INTS = int32[::1]
_INDEX = (numba.from_dtype(RULE)[::1], _INTS, numba.from_dtype(NODE)[::1], _INTS, numba.from_dtype(BUCKET)[::1])
search = entry_point(numba.njit, int64(*_INDEX, _INTS, _INTS, int64, int64, int64, int64), _search)
retract = entry_point(numba.njit, numba.void(*_INDEX, int64, int64), _retract)
