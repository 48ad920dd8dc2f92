"""The prefix cache's index: a tree of blocks, in which each path from a scope spells the start of a sequence."""

import bisect
import operator
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from logitsmith.contracts.history import common_length

_TOKENS = operator.attrgetter("token_ids")


@dataclass(slots=True, eq=False)
class Block:
    place: int  # in the KV cache
    holders: int = 0  # how many running sequences use it
    token_ids: list[int] = field(default_factory=list)  # whose keys and values it has; empty unless it is in the tree
    parent: Hashable = None  # the full block before it, or else its requests' scope


class BlockTree:
    def __init__(self) -> None:
        self._children: dict[Hashable, list[Block]] = {}  # of each parent that has some, in order of their tokens

    def add(self, block: Block, parent: Hashable, token_ids: list[int]) -> None:
        block.parent, block.token_ids = parent, token_ids
        bisect.insort(self._children.setdefault(parent, []), block, key=_TOKENS)

    def remove(self, block: Block) -> None:
        """Take a block that has no children out of the tree, if it is there."""
        if not block.token_ids:
            return
        siblings = self._children[block.parent]
        del siblings[siblings.index(block, bisect.bisect_left(siblings, block.token_ids, key=_TOKENS))]
        if not siblings:
            del self._children[block.parent]
        block.parent, block.token_ids = None, []

    def closest(self, parent: Hashable, token_ids: list[int]) -> tuple[Block | None, int]:
        """The child whose start has the most in common with these tokens, and how many that is."""
        siblings = self._children.get(parent, [])
        at = bisect.bisect_left(siblings, token_ids, key=_TOKENS)
        neighbours = siblings[max(at - 1, 0) : at + 1]  # in sorted order, no other can have more
        matches = [(block, common_length(block.token_ids, token_ids)) for block in neighbours]
        return max([(None, 0), *matches], key=operator.itemgetter(1))

    def below(self, scope: Hashable) -> Iterator[Block]:
        """Every block of a scope, each after its children."""
        blocks = list(self._children.get(scope, ()))
        for block in blocks:
            blocks += self._children.get(block, ())
        return reversed(blocks)
