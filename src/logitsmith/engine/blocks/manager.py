"""Lends the KV cache's blocks to sequences, and keeps what they leave behind until the room is needed."""

import heapq
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from logitsmith.engine.blocks.tree import Block, BlockTree
from logitsmith.engine.model.cache import BLOCK, KVCache, blocks_for
from logitsmith.engine.model.serial import State


@dataclass(slots=True)
class BlockTable:
    """One sequence's blocks. It may share those that are full, but not those that it has yet to write to."""

    scope: Hashable
    blocks: list[Block] = field(default_factory=list)
    length: int = 0  # how many of the sequence's tokens they have the keys and values of
    first: int = 0  # the index of the block that hangs from the scope in the tree
    state: State | None = None  # in place of blocks, while it runs on the slow path

    def parent_of(self, index: int) -> Hashable:
        return self.blocks[index - 1] if index != self.first else self.scope


class BlockManager:
    """A place in the cache is *held* by running sequences, *idle* with tokens that may be wanted again, or empty."""

    def __init__(self, cache: KVCache) -> None:
        self.cache = cache
        self.clear()

    def clear(self) -> None:
        self._tree = BlockTree()
        self._held: dict[Block, None] = {}
        # Oldest first. A sequence lets go of its last block first, so the oldest never has a child.
        self._idle: OrderedDict[Block, None] = OrderedDict()
        self._empty = list(range(self.cache.size))  # a heap of places

    @property
    def usage(self) -> float:
        return len(self._held) / self.cache.size

    def has_room(self, tokens: int) -> bool:
        return len(self._held) + blocks_for(tokens) <= self.cache.size

    def open(self, table: BlockTable, token_ids: list[int], reusable: int) -> bool:
        """Give an empty table room for these tokens and what `reuse` finds of them, or return False."""
        self._share_full_blocks(table, token_ids, reusable)
        self._touch(self._closest(table, token_ids, reusable)[0])  # or `grow` might evict it just before its use
        if not self.grow(table, len(token_ids)):
            self.release(table)
            return False
        self.reuse(table, token_ids, reusable)
        return True

    def grow(self, table: BlockTable, tokens: int) -> bool:
        """Make room for this many tokens, or change nothing and return False."""
        missing = blocks_for(tokens) - len(table.blocks)
        if len(self._held) + missing > self.cache.size:
            return False
        for _ in range(missing):
            if not self._empty:
                self._discard(next(iter(self._idle)))
            table.blocks.append(self._hold(Block(heapq.heappop(self._empty))))
        return True

    def reuse(self, table: BlockTable, token_ids: list[int], reusable: int) -> None:
        """Take from the cache all that it has of the first `reusable` tokens. The table must have the room."""
        self._share_full_blocks(table, token_ids, reusable)
        index, offset = divmod(table.length, BLOCK)
        source, count = self._closest(table, token_ids, reusable)
        if source is None or count <= offset:
            return
        if not source.holders and len(source.token_ids) == count:  # writing on in it takes nothing from anyone
            self._replace(table, index, source)
        else:
            self.cache.copy(source.place, table.blocks[index].place, offset, count)
        self.extend(table, token_ids, index * BLOCK + count)

    def extend(self, table: BlockTable, token_ids: list[int], length: int) -> None:
        """Note that the table now has the keys and values of this many tokens, and offer them to other sequences."""
        for index in range(table.length // BLOCK, blocks_for(length)):
            own, parent = table.blocks[index], table.parent_of(index)
            tokens = token_ids[index * BLOCK : min((index + 1) * BLOCK, length)]
            self._tree.remove(own)
            if len(tokens) == BLOCK and (equal := self._full_block(parent, tokens)):
                self._replace(table, index, equal)
            else:
                self._tree.add(own, parent, tokens)
        table.length = length

    def erase_unread(self, table: BlockTable) -> None:
        """Clear what a pass has written past the table's length. A later block is cleared when it is begun."""
        index, offset = divmod(table.length, BLOCK)
        self.cache.clear(table.blocks[index].place, offset)

    def isolate(self, table: BlockTable) -> None:
        """From the block that it is writing on, let no other sequence find the table's blocks."""
        table.scope, table.first = object(), table.length // BLOCK

    def release(self, table: BlockTable) -> None:
        while table.blocks:
            if (block := table.blocks.pop()) in self._held:  # it is not, after `clear`
                self._let_go(block)
        table.length = table.first = 0

    def forget(self, blocks: Iterable[Block]) -> None:
        """Empty those of the blocks that are idle. Each must come after its children."""
        for block in blocks:
            if block in self._idle:
                self._discard(block)

    def forget_scope(self, scope: Hashable) -> None:
        self.forget(self._tree.below(scope))

    def compact(self) -> None:
        """Bring the held blocks to the front of the cache. Attention reads them in place only if they lie close."""
        limit = len(self._held) + len(self._held) // 4 + 1
        idle = (block for block in self._idle if block.place < limit)
        for block in [block for block in self._held if block.place >= limit]:
            if self._empty and self._empty[0] < limit:
                place = heapq.heapreplace(self._empty, block.place)
                if block.token_ids:
                    self.cache.move(block.place, place)
                block.place = place
            else:
                other = next(idle)
                if block.token_ids:
                    self.cache.swap(other.place, block.place)
                else:
                    self.cache.move(other.place, block.place)
                block.place, other.place = other.place, block.place

    def _share_full_blocks(self, table: BlockTable, token_ids: list[int], reusable: int) -> None:
        for index in range(table.length // BLOCK, reusable // BLOCK):
            block = self._full_block(table.parent_of(index), token_ids[index * BLOCK : (index + 1) * BLOCK])
            if block is None:
                return
            if index < len(table.blocks):
                self._replace(table, index, block)
            else:
                table.blocks.append(self._hold(block))
            table.length = (index + 1) * BLOCK

    def _closest(self, table: BlockTable, token_ids: list[int], reusable: int) -> tuple[Block | None, int]:
        """The cached block that has the most of the table's first block that is not full, and how many tokens."""
        index = table.length // BLOCK
        return self._tree.closest(table.parent_of(index), token_ids[index * BLOCK : min((index + 1) * BLOCK, reusable)])

    def _full_block(self, parent: Hashable, token_ids: list[int]) -> Block | None:
        block, count = self._tree.closest(parent, token_ids)
        return block if count == BLOCK else None

    def _replace(self, table: BlockTable, index: int, block: Block) -> None:
        """`block` has all that the table's own has there, which is therefore of no more use."""
        own, table.blocks[index] = table.blocks[index], self._hold(block)
        self._tree.remove(own)
        self._let_go(own)

    def _hold(self, block: Block) -> Block:
        block.holders += 1
        self._idle.pop(block, None)
        self._held[block] = None
        return block

    def _let_go(self, block: Block) -> None:
        block.holders -= 1
        if block.holders:
            return
        del self._held[block]
        self._idle[block] = None
        if not block.token_ids:
            self._discard(block)
        elif cover := self._cover(block):
            self._discard(block)
            self._touch(cover)

    def _cover(self, block: Block) -> Block | None:
        """Another block that starts with all the tokens of this one, as twins' last blocks do."""
        parent, token_ids = block.parent, block.token_ids
        if len(token_ids) == BLOCK:
            return None
        self._tree.remove(block)
        other, count = self._tree.closest(parent, token_ids)
        self._tree.add(block, parent, token_ids)
        return other if count == len(token_ids) else None

    def _touch(self, block: Block | None) -> None:
        """Count an idle block as just used. Its parent must be held, and so becomes idle later still."""
        if block and block in self._idle:
            self._idle.move_to_end(block)

    def _discard(self, block: Block) -> None:
        del self._idle[block]
        self._tree.remove(block)
        heapq.heappush(self._empty, block.place)
