"""One pass of the model over a step's chunks: choosing its drafts, and handing its logits to those who want them."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from logitsmith.engine.blocks.manager import BlockManager
from logitsmith.engine.chunk import Chunk
from logitsmith.engine.generation import Generation
from logitsmith.engine.model.attention import PackedBatch
from logitsmith.engine.model.loading import Model
from logitsmith.engine.model.serial import SerialReader
from logitsmith.engine.scheduler import Scheduler
from logitsmith.engine.speculation.budget import draft_counts, pass_cost
from logitsmith.sampler import Sampler

_SCORED_LOGITS = 2**18  # that one step may always score for `prompt_logprobs`
_WEIGHTS_PER_LOGIT = 1000  # scoring one logit takes about as long as passing a token through this many weights


class Pass(NamedTuple):
    """The logits of one pass, and whose they are. Twins have the same rows."""

    logits: torch.Tensor
    sampled: dict[Generation, range]  # the row of a sequence's newest token, and one for each draft
    scored: dict[Generation, range]  # rows of its prompt
    drafts: dict[Generation, list[int]]
    readers: set[Generation]  # those whose own blocks the model has written to, as opposed to their twins

    def rows_of(self, generations: Sequence[Generation]) -> torch.Tensor:
        rows = [row for generation in generations for row in self.sampled[generation]]
        return self.logits[: len(rows)] if rows == list(range(len(rows))) else self.logits[rows]


class Runner:
    def __init__(self, model: Model, sampler: Sampler, scheduler: Scheduler, *, speculation: bool) -> None:
        self._model, self._sampler, self._scheduler = model, sampler, scheduler
        self._speculation = speculation and not model.serial  # a state cannot give back the drafts that are refused
        self._cost = pass_cost(model.device, model.dtype)
        self._scored_tokens = _scored_tokens(model, scheduler.prefill_tokens)

    def run(self) -> Pass | None:
        """Pass the running sequences' next tokens through the model, if there are any."""
        if not (chunks := self._scheduler.chunks(self._scored_tokens)):
            return None
        chunks.sort(key=lambda chunk: chunk.is_prefill)
        if self._speculation:
            self._add_drafts(chunks)
        starts = list(itertools.accumulate(map(len, chunks), initial=0))  # among the packed tokens
        wanted, sampled, scored = _wanted_rows(chunks, starts)
        if self._model.serial:
            logits = self._read_serially(self._model.serial, chunks)
        else:
            logits, spoiled = self._read_packed(chunks, starts, wanted)
            for chunk in spoiled:
                for generation in (chunk.generation, *chunk.twins):
                    del sampled[generation]
        drafts = {each: chunk.drafts for chunk in chunks if chunk.drafts for each in (chunk.generation, *chunk.twins)}
        return Pass(logits, sampled, scored, drafts, {chunk.generation for chunk in chunks})

    def _read_packed(
        self, chunks: list[Chunk], starts: list[int], wanted: list[int]
    ) -> tuple[torch.Tensor, list[Chunk]]:
        """The wanted logits, and the chunks that must be read again."""
        blocks = self._scheduler.blocks
        assert isinstance(blocks, BlockManager)
        blocks.compact()
        batch = PackedBatch(chunks, blocks.cache)
        logits = self._model.logits(batch, wanted)
        finite, spoiled = batch.are_finite(), []
        for chunk, start in zip(chunks, starts, strict=False):
            if not self._keep(chunk, blocks, is_finite=all(finite[start : start + len(chunk)])):
                spoiled.append(chunk)
        return logits, spoiled

    def _read_serially(self, reader: SerialReader, chunks: list[Chunk]) -> torch.Tensor:
        """The wanted logits, in the order of `_wanted_rows`, from a pass for each chunk."""
        sampled, scored = [], []
        for chunk in chunks:
            generation, offsets = chunk.generation, [*chunk.scored, *chunk.sampled]
            assert generation.table.state is not None
            # A model that would start again for every chunk waits for one that has logits to give.
            if offsets or reader.most_new_tokens == math.inf:
                rows = len(chunk) - min(offsets, default=len(chunk))
                logits = reader.read(generation.table.state, generation.token_ids[: chunk.end], rows)
                sampled.append(logits[[offset - len(chunk) for offset in chunk.sampled]])
                scored.append(logits[[offset - len(chunk) for offset in chunk.scored]])
            self._scheduler.advance(generation, chunk.end)
        return torch.cat(sampled + scored) if sampled else torch.empty(0)

    def _keep(self, chunk: Chunk, blocks: BlockManager, *, is_finite: bool) -> bool:
        """Count the chunk as read, or return False if it must be read again.

        A NaN survives a weight of zero, so one token's NaN also spoils the tokens before it in its chunk.
        """
        generation = chunk.generation
        if not is_finite and chunk.drafts:  # the fault may be a draft's alone
            blocks.erase_unread(generation.table)
            generation.takes_drafts, chunk.drafts = False, []
            return False
        if not is_finite:  # the sequence will fail, and must not take those that start like it along
            blocks.isolate(generation.table)
        self._scheduler.advance(generation, chunk.end)
        return True

    def _add_drafts(self, chunks: list[Chunk]) -> None:
        takers = [
            chunk for chunk in chunks if chunk.generation.takes_drafts and chunk.is_sampled and not chunk.is_prefill
        ]
        generations = [chunk.generation for chunk in takers]
        forced = self._sampler.forced_tokens([generation.key for generation in generations])
        guesses = [each.drafter.guess(each.token_ids, own) for each, own in zip(generations, forced, strict=True)]
        tokens = sum(map(len, chunks))
        counts = draft_counts([guess.chances for guess in guesses], tokens, self._cost)
        for chunk, guess, count in zip(takers, guesses, counts, strict=True):
            if count:
                self._scheduler.reserve_drafts(chunk, chunk.generation.usable_drafts(guess.token_ids[:count]))


def _wanted_rows(
    chunks: list[Chunk], starts: list[int]
) -> tuple[list[int], dict[Generation, range], dict[Generation, range]]:
    """Which packed tokens need logits; and among those logits, the rows to sample from and the rows to score."""
    wanted: list[int] = []

    def take(start: int, offsets: range) -> range:
        wanted.extend(start + offset for offset in offsets)
        return range(len(wanted) - len(offsets), len(wanted))

    sampled: dict[Generation, range] = {}
    scored: dict[Generation, range] = {}
    for chunk, start in zip(chunks, starts, strict=False):
        if rows := take(start, chunk.sampled):
            sampled |= dict.fromkeys((chunk.generation, *chunk.twins), rows)
    for chunk, start in zip(chunks, starts, strict=False):
        if rows := take(start, chunk.scored):
            scored[chunk.generation] = rows
    return wanted, sampled, scored


def _scored_tokens(model: Model, prefill_tokens: int) -> int:
    """How many prompt tokens a step may score: those that take about as long as the model's own full prefill."""
    layers, width = (getattr(model.config, size, 0) for size in ("num_hidden_layers", "hidden_size"))
    weights = 12 * layers * width**2  # the usual estimate for a transformer
    logits = max(_SCORED_LOGITS, prefill_tokens * weights // _WEIGHTS_PER_LOGIT)
    return max(int(logits // model.vocab_size), 1)
