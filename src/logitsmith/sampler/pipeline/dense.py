"""Runs the processors that see logits. Their rows leave the kernel as float32, and go back to it afterwards."""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import torch

from logitsmith.batch import BatchProcessor
from logitsmith.contracts import DenseProcessor, DenseRow
from logitsmith.kernels.backend import Backend
from logitsmith.kernels.layout import NONE, Stage, Status
from logitsmith.kernels.state import State
from logitsmith.sampler.failures import RowFailure, failure_in
from logitsmith.sampler.pipeline import masking
from logitsmith.sampler.pipeline.inputs import Gathered
from logitsmith.sampler.sequence import Attached
from logitsmith.sampler.v1.driver import BatchDriver, fail_all

_Work = list[tuple[Any, dict[int, Attached]]]


class DenseStages:
    """The dense and batch processors of one sampler, in the order registered."""

    def __init__(self, ordered: Iterable[Any], backend: Backend, state: State, driver: BatchDriver) -> None:
        self._backend, self._state, self._driver = backend, state, driver
        self._stages: dict[Stage, list[Any]] = {Stage.EDITED: [], Stage.SCALED: []}
        for processor in ordered:
            if issubclass(processor, BatchProcessor):
                self._stages[Stage.SCALED if driver.is_invariant(processor) else Stage.EDITED].append(processor)
            elif issubclass(processor, DenseProcessor):
                self._stages[Stage.SCALED if processor.argmax_invariant else Stage.EDITED].append(processor)
        self._batch_work = self._work({})

    def run(self, logits: torch.Tensor, gathered: Gathered, last: Stage = Stage.SCALED) -> None:
        rows_to_ask = enumerate(gathered.sequences) if gathered.attached else ()
        dense = {row: sequence.dense for row, sequence in rows_to_ask if sequence.dense}
        if not dense and not self._driver.processors:
            return
        self._driver.update(gathered)
        for stage, work in (self._work(dense) if dense else self._batch_work).items():
            if stage <= last:
                rows = _Pass(self._backend, self._state, logits, gathered, stage)
                if emptied := rows.run(self._driver, work):
                    self._settle(logits, gathered, stage, work, emptied)

    def _work(self, dense: dict[int, list[Attached]]) -> dict[Stage, _Work]:
        """For each stage that has any: its processors in order, a dense one with the rows that use it."""
        owners: dict[Any, dict[int, Attached]] = {processor: {} for processor in self._driver.processors}
        for row, used in dense.items():
            for attached in used:
                owners.setdefault(attached.processor, {})[row] = attached
        work = {stage: [(each, owners[each]) for each in run if each in owners] for stage, run in self._stages.items()}
        return {stage: pairs for stage, pairs in work.items() if pairs}

    def _settle(
        self, logits: torch.Tensor, gathered: Gathered, stage: Stage, work: _Work, emptied: dict[int, str]
    ) -> None:
        """Deal with the rows in which a stage's processors left no token."""
        # min_tokens yields when nothing else is left, so those rows go through again with it lifted.
        if again := {row for row in emptied if stage == Stage.EDITED and masking.held_back(gathered.sequences[row])}:
            gathered.rows.with_extras()["may_stop"][list(again)] = 1
            emptied = {row: name for row, name in emptied.items() if row not in again}
            rows = _Pass(self._backend, self._state, logits, gathered, stage)
            rows.live &= again
            emptied |= rows.run(self._driver, work)
        for row, name in emptied.items():
            masks = " and ".join(masking.sources(gathered.sequences[row], gathered.edits.get(row)))
            gathered.fail(row, f"no token is left after processor {name!r}" + (masks and f" and {masks}"))


class _Pass:
    """Rows as they go from processor to processor. Each is exported when a processor first wants it."""

    def __init__(self, backend: Backend, state: State, logits: torch.Tensor, gathered: Gathered, stage: Stage) -> None:
        self._backend, self._state, self._logits, self._gathered, self._stage = backend, state, logits, gathered, stage
        self.emptied: dict[int, str] = {}
        self._held: dict[int, tuple[torch.Tensor, int]] = {}  # a processed row's logits: a block, and an index in it

    @cached_property
    def live(self) -> set[int]:
        """The rows that take part in this stage, and still have a token."""
        live = {row for row, slot in enumerate(self._gathered.rows.slots.tolist()) if slot != NONE}
        if self._stage == Stage.SCALED:
            return {row for row in live if self._gathered.sequences[row].params.temperature > 0}
        return live

    def run(self, driver: BatchDriver, work: _Work) -> dict[int, str]:
        """Returns the rows in which no token is left, each with the processor that masked the last."""
        with torch.set_grad_enabled(False):
            for processor, owners in work:
                if owners:
                    self.apply_dense(processor, owners)
                elif self._any_live():
                    self.apply_batch(driver, processor)
        if self._held:
            self.hand_back()
        return self.emptied

    def _any_live(self) -> bool:
        """A step in which nothing has happened is answered without listing its rows."""
        quiet = self._stage is Stage.EDITED and not self._gathered.failures and "live" not in vars(self)
        return bool(self._gathered.sequences if quiet else self.live)

    def apply_dense(self, processor: type[DenseProcessor], owners: dict[int, Attached]) -> None:
        rows, given = self._take([row for row in owners if row in self.live])
        if not rows:
            return
        masked, lent = _masked(given), given.detach()
        try:
            result = processor.apply(lent, [self._owner(row, owners[row]) for row in rows])
            _copy_result(lent if result is None else result, given)
        except Exception as error:
            if len(rows) == 1:
                self._fail(rows[0], failure_in(processor.name, error))
            for row in rows if len(rows) > 1 else ():  # `apply` is pure, so calls of one row find the culprit
                self.apply_dense(processor, {row: owners[row]})
            return
        for row in rows:
            owners[row].take_note(self._gathered.notes.setdefault(row, {}))
        self._keep(processor.name, dict(enumerate(rows)), given, masked)

    def _owner(self, row: int, attached: Attached) -> DenseRow:
        history = self._gathered.sequences[row].history
        history._lane, attached.instance._note = attached.lane, None
        return DenseRow(attached.instance, history)

    def apply_batch(self, driver: BatchDriver, processor: type[BatchProcessor]) -> None:
        like = self._logits
        made: list[Any] = []

        def make() -> torch.Tensor:
            rows, block = self._take(sorted(self.live))
            whole = block if len(rows) == len(like) else block.new_zeros(like.shape)  # the other rows are ignored
            if whole is not block and rows:
                whole[rows] = block
            made[:] = whole, _masked(whole)
            return whole.detach()

        given = make() if driver.has_extra_args else driver.stand_in.lend(like, make)
        try:
            result = driver.apply(processor, given)
            if not made and result is not None and result is not given:
                make()
            if made:
                _copy_result(given if result is None else result, made[0])
        except Exception as error:
            fail_all(self._gathered, processor, error)
            self.live.clear()
            return
        finally:
            driver.stand_in.take_back()
        if made:
            self._keep(processor.__name__, {row: row for row in self.live}, *made)

    def _take(self, rows: list[int]) -> tuple[list[int], torch.Tensor]:
        """Those of `rows` that have a token, and their logits in a new block that a processor may spoil."""
        places = {row: self._held[row] for row in rows if row in self._held}
        block = torch.empty(0, dtype=torch.float32)
        if fresh := [row for row in rows if row not in places]:
            block, status = self._backend.export(
                self._logits, self._state, self._gathered.rows, np.array(fresh), self._stage
            )
            places |= {row: (block, index) for index, row in enumerate(fresh) if status[index] == Status.OK}
            self.live -= set(fresh) - places.keys()  # the kernel will find the same fault, and report it
        kept = [row for row in rows if row in places]
        if not kept or kept == fresh:
            return kept, block[: len(kept)]
        return kept, torch.stack([places[row][0][places[row][1]] for row in kept])

    def _keep(self, name: str, rows: dict[int, int], block: torch.Tensor, masked: Any) -> None:
        """Take in a processor's result. `rows` maps indices of the block to rows of the step."""
        _mask_again(block, masked)
        largest = block.amax(-1).tolist()
        for index, row in rows.items():
            self._held[row] = (block, index)
            if row in self._gathered.watched:
                self._gathered.watched[row].append((self._stage, name, block[index].clone()))
            if largest[index] == -math.inf:
                self.emptied[row] = name
                self.live.remove(row)
            elif not math.isfinite(largest[index]):
                self._fail(row, f"processor {name!r} gave a logit of NaN or plus infinity")

    def _fail(self, row: int, cause: str | RowFailure) -> None:
        self._gathered.fail(row, cause)
        self.live.discard(row)

    def hand_back(self) -> None:
        held, rows = {row: place for row, place in self._held.items() if row in self.live}, self._gathered.rows
        if not held:
            return
        blocks = [] if rows.processed is None else [rows.processed]
        starts: dict[int, int] = {}
        for block, _ in held.values():
            if id(block) not in starts:
                starts[id(block)] = sum(map(len, blocks))
                blocks.append(block)
        rows.processed = blocks[0] if len(blocks) == 1 else torch.cat(blocks)
        extras = rows.with_extras()
        extras["stage"][list(held)] = self._stage
        extras["source"][list(held)] = [starts[id(block)] + index for block, index in held.values()]


def _copy_result(result: Any, given: torch.Tensor) -> None:
    """Bring what `apply` left or returned into the block. The result may be a tensor that it keeps.

    `apply` is lent an alias, since the kernel reads the block by address: its shape, type and strides must hold.
    """
    if not isinstance(result, torch.Tensor) or result.shape != given.shape:
        got = tuple(result.shape) if isinstance(result, torch.Tensor) else type(result).__name__
        raise TypeError(f"apply must return logits of shape {tuple(given.shape)}, got {got}")
    if (result.data_ptr(), result.dtype, result.stride()) != (given.data_ptr(), given.dtype, given.stride()):
        given.copy_(result)


# On the CPU, NumPy's comparison and masked copy are vectorised, and several times faster than torch's.


def _masked(block: torch.Tensor) -> Any:
    return block.numpy() == -np.inf if block.is_cpu else block.isneginf()


def _mask_again(block: torch.Tensor, masked: Any) -> None:
    if not block.is_cpu:
        block.masked_fill_(masked, -math.inf)
    elif masked.any():
        np.copyto(block.numpy(), -np.inf, where=masked)
