"""One stage's dense and batch processors, run on rows that leave the kernel as float32 and go back to it afterwards."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch

from logitsmith.batch import BatchProcessor
from logitsmith.contracts import DenseProcessor
from logitsmith.kernels.backend import Backend
from logitsmith.kernels.layout import NONE, Stage, Status
from logitsmith.kernels.state import State
from logitsmith.sampler.failures import RowFailure, failure_in
from logitsmith.sampler.instance import ProcessorInstance
from logitsmith.sampler.pipeline.inputs import DenseResult, StepInputs
from logitsmith.sampler.v1.driver import BatchDriver, fail_all

# Each class in order, with its instance for each row that uses it. A batch processor has none, and sees every row.
Calls = list[tuple[Any, dict[int, ProcessorInstance]]]


class DensePass:
    """Takes rows from processor to processor. The kernel exports a row when the first of them wants it."""

    def __init__(self, backend: Backend, state: State, logits: torch.Tensor, inputs: StepInputs, stage: Stage) -> None:
        self._backend, self._state, self._logits, self._inputs, self._stage = backend, state, logits, inputs, stage
        self.emptied: dict[int, str] = {}
        self._places: dict[int, tuple[torch.Tensor, int]] = {}  # a processed row's logits: a block, and an index in it

    @cached_property
    def live(self) -> set[int]:
        """The rows that take part in this stage, and still have a token."""
        live = {row for row, slot in enumerate(self._inputs.rows.slots.tolist()) if slot != NONE}
        if self._stage == Stage.SCALED:
            return {row for row in live if self._inputs.layout.sequences[row].params.temperature > 0}
        return live

    def run(self, driver: BatchDriver, calls: Calls) -> dict[int, str]:
        """Returns the rows in which no token is left, each with the processor that masked the last."""
        with torch.set_grad_enabled(False):
            for cls, users in calls:
                if users:
                    self._apply_dense(cls, users)
                elif self._any_live():
                    self._apply_batch(driver, cls)
        if self._places:
            self._return_to_kernel()
        return self.emptied

    def _any_live(self) -> bool:
        """Listing the live rows is slow, and they are known to be all the rows until one fails or is exported."""
        all_live = self._stage is Stage.EDITED and not self._inputs.failures and "live" not in vars(self)
        return bool(self._inputs.layout.sequences if all_live else self.live)

    def _apply_dense(self, cls: type[DenseProcessor], users: dict[int, ProcessorInstance]) -> None:
        rows, given = self._export([row for row in users if row in self.live])
        if not rows:
            return
        masked, lent = _masked(given), given.detach()
        try:
            result = cls.apply(lent, [users[row].dense_row() for row in rows])
            _copy_result(lent if result is None else result, given)
        except Exception as error:
            if len(rows) == 1:
                self._fail(rows[0], failure_in(cls.name, error))
            else:
                for row in rows:  # `apply` is pure, so calling it for each row alone finds the rows at fault
                    self._apply_dense(cls, {row: users[row]})
            return
        for row in rows:
            users[row].collect_note(self._inputs.notes.setdefault(row, {}))
        self._store_result(cls.name, dict(enumerate(rows)), given, masked)

    def _apply_batch(self, driver: BatchDriver, cls: type[BatchProcessor]) -> None:
        """A batch processor takes all rows. They are exported only if it reads them, or some row has `extra_args`."""
        like = self._logits
        made: list[Any] = []  # once exported: the logits, and which of them were masked

        def make() -> torch.Tensor:
            rows, block = self._export(sorted(self.live))
            whole = block if len(rows) == len(like) else block.new_zeros(like.shape)  # the other rows are ignored
            if whole is not block and rows:
                whole[rows] = block
            made[:] = whole, _masked(whole)
            return whole.detach()

        given = make() if driver.has_extra_args else driver.lazy_logits.lend(like, make)
        try:
            result = driver.apply(cls, given)
            if not made and result is not None and result is not given:
                make()
            if made:
                _copy_result(given if result is None else result, made[0])
        except Exception as error:
            fail_all(self._inputs, cls, error)
            self.live.clear()
            return
        finally:
            driver.lazy_logits.take_back()
        if made:
            self._store_result(cls.__name__, {row: row for row in self.live}, *made)

    def _export(self, rows: list[int]) -> tuple[list[int], torch.Tensor]:
        """Those of `rows` that have a token, and their logits in a new block that a processor may overwrite."""
        places = {row: self._places[row] for row in rows if row in self._places}
        block = torch.empty(0, dtype=torch.float32)
        if fresh := [row for row in rows if row not in places]:
            block, status = self._backend.export(
                self._logits, self._state, self._inputs.rows, np.array(fresh), self._stage
            )
            places |= {row: (block, index) for index, row in enumerate(fresh) if status[index] == Status.OK}
            self.live -= set(fresh) - places.keys()  # the kernel will find the same fault, and report it
        kept = [row for row in rows if row in places]
        if not kept or kept == fresh:
            return kept, block[: len(kept)]
        return kept, torch.stack([places[row][0][places[row][1]] for row in kept])

    def _store_result(self, name: str, rows: dict[int, int], block: torch.Tensor, masked: Any) -> None:
        """Check and keep what a processor left in `block`. `rows` maps indices of the block to rows of the step."""
        _mask_again(block, masked)
        largest = block.amax(-1).tolist()
        for index, row in rows.items():
            self._places[row] = (block, index)
            if row in self._inputs.explained:
                self._inputs.explained[row].append(DenseResult(self._stage, name, block[index].clone()))
            if largest[index] == -math.inf:
                self.emptied[row] = name
                self.live.remove(row)
            elif not math.isfinite(largest[index]):
                self._fail(row, f"processor {name!r} gave a logit of NaN or plus infinity")

    def _fail(self, row: int, cause: str | RowFailure) -> None:
        self._inputs.fail(row, cause)
        self.live.discard(row)

    def _return_to_kernel(self) -> None:
        """Tell the kernel to take these rows up again from their processed logits."""
        places, rows = {row: place for row, place in self._places.items() if row in self.live}, self._inputs.rows
        if not places:
            return
        blocks = [] if rows.processed is None else [rows.processed]
        starts: dict[int, int] = {}
        for block, _ in places.values():
            if id(block) not in starts:
                starts[id(block)] = sum(map(len, blocks))
                blocks.append(block)
        rows.processed = blocks[0] if len(blocks) == 1 else torch.cat(blocks)
        extras = rows.with_extras()
        extras["stage"][list(places)] = self._stage
        extras["source"][list(places)] = [starts[id(block)] + index for block, index in places.values()]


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
