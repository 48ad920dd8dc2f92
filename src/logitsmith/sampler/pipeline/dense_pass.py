"""One stage's dense and batch processors, run on rows that leave the kernel as float32 and go back to it afterwards."""

import math
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from logitsmith.batch import BatchProcessor
from logitsmith.contracts import DenseProcessor
from logitsmith.contracts.processor import overrides
from logitsmith.kernels.backend import Backend, ProcessedRows, is_cpu_kernel
from logitsmith.kernels.layout import Stage, Status
from logitsmith.kernels.state import State
from logitsmith.kernels.survivors import save_row, survivors
from logitsmith.params.hosted import why_not_raw
from logitsmith.sampler.failures import RowFailure, failure_in
from logitsmith.sampler.instance import ProcessorInstance
from logitsmith.sampler.pipeline.inputs import DenseResult, StepInputs, not_finite_after
from logitsmith.sampler.pipeline.masking import masked_by_min_tokens
from logitsmith.sampler.v1.driver import BatchDriver, fail_all

# Each class in order, with its instance for each row that uses it. A batch processor has none, and sees every row.
Calls = list[tuple[Any, dict[int, ProcessorInstance]]]


class _Exported(NamedTuple):
    """Rows that have left the kernel, in a tensor that a processor may overwrite."""

    logits: torch.Tensor
    live: Any  # the tokens that were not masked: bit masks from the CPU kernel, and otherwise a boolean tensor


class DensePass:
    """The kernel exports each processor's rows, and later resumes them from what the processor left.

    A row that is not finite or has no token left shows in the kernel's status, at its next export or at the draw.
    """

    def __init__(
        self, backend: Backend, state: State, logits: torch.Tensor, inputs: StepInputs, stage: Stage, rows: set[int]
    ) -> None:
        self._backend, self._state, self._logits, self._inputs, self._stage = backend, state, logits, inputs, stage
        self._live = rows  # a row leaves this set when it fails, or when an export finds a fault in it
        self._waiting: list[ProcessedRows] = []  # not yet given to the kernel, so that they are joined only once
        self._all_rows: _Exported | None = None  # for a batch processor

    def run(self, driver: BatchDriver, calls: Calls) -> None:
        with torch.set_grad_enabled(False):
            for cls, instances in calls:
                if cls not in driver.classes:
                    self._apply_dense(cls, instances)
                elif self._any_row_is_sound():
                    self._apply_batch(driver, cls)
        self._resume_waiting()

    def _any_row_is_sound(self) -> bool:
        """Nearly always the first one is, so they are tried one at a time."""
        return any(row not in self._inputs.last_dense or self._export([row])[0] for row in sorted(self._live))

    def _apply_dense(self, cls: type[DenseProcessor], instances: dict[int, ProcessorInstance]) -> None:
        if not (rows := [row for row in instances if row in self._live]):
            return
        rows, exported = self._export(rows)
        if not rows:
            return
        tensor, alias = exported.logits, exported.logits.detach()
        survivors_at = cache(lambda at: survivors(exported.live[at]))
        if overrides(cls, "observe_token"):
            given = {(row, cls.name): save_row(tensor[at], survivors_at(at)) for at, row in enumerate(rows)}
            self._inputs.dense_inputs = {**self._inputs.dense_inputs, **given}
        owners = [
            instances[row].dense_row(partial(self._raw_logits, row), partial(survivors_at, at))
            for at, row in enumerate(rows)
        ]
        try:
            result = cls.apply(alias, owners)
            _copy_result(alias if result is None else result, tensor)
        except Exception as error:
            if len(rows) == 1:
                self._fail(rows[0], failure_in(cls.name, error))
            else:
                for row in rows:  # `apply` is pure, so calling it for each row alone finds the rows at fault
                    self._apply_dense(cls, {row: instances[row]})
            return
        for row in rows:
            instances[row].collect_note(self._inputs.notes.setdefault(row, {}))
        self._store_result(cls.name, rows, list(range(len(rows))), exported)

    def _raw_logits(self, row: int) -> torch.Tensor:
        if reason := why_not_raw(self._inputs.layout.owners[row].params):
            raise ValueError(f"raw_logits {reason}")
        return self._logits[row].to(torch.float32, copy=True)

    def _apply_batch(self, driver: BatchDriver, cls: type[BatchProcessor]) -> None:
        """Requests ask for a batch processor in `extra_args`. If none has any, the export waits until it reads."""
        self._all_rows = None
        alias = self._export_all() if driver.has_extra_args else driver.lazy_logits.lend(self._logits, self._export_all)
        try:
            result = driver.apply(cls, alias)
            result = alias if result is None else result
            if result is not alias and self._all_rows is None:
                self._export_all()  # it has returned logits of its own, in which the masked tokens must stay masked
            if self._all_rows is None:
                return
            _copy_result(result, self._all_rows.logits)
        except torch.OutOfMemoryError:  # it is no request's fault, so the caller hears of it as from the kernel
            raise
        except Exception as error:
            self._fail_faulty_rows()
            fail_all(self._inputs, cls, error)
            self._live.clear()
            return
        finally:
            driver.lazy_logits.take_back()
        self._store_result(cls.__name__, list(self._live), list(self._live), self._all_rows)

    def _export_all(self) -> torch.Tensor:
        """An alias of the whole step's logits. A row that is not live is zeros, and its result is ignored."""
        rows, exported = self._export(sorted(self._live))
        if len(rows) < len(self._logits):
            exported = _Exported(*(_among_zeros(each, rows, len(self._logits)) for each in exported))
        self._all_rows = exported
        return exported.logits.detach()

    def _export(self, rows: list[int]) -> tuple[list[int], _Exported]:
        """Those of `rows` that have a token, and their logits."""
        if any(not set(part.rows).isdisjoint(rows) for part in self._waiting):
            self._resume_waiting()
        arguments = self._logits, self._state, self._inputs.rows, np.array(rows, np.int64), self._stage
        live: Any
        if is_cpu_kernel(self._backend):
            tensor, status, live = self._backend.export_with_masks(*arguments)
        else:
            tensor, status = self._backend.export(*arguments)
            live = tensor > -math.inf
        if not status.any():  # Status.OK is 0
            return rows, _Exported(tensor, live)
        good = np.flatnonzero(status == Status.OK).tolist()
        self._live -= {*rows} - {rows[at] for at in good}  # the kernel will find the same fault, and report it
        return [rows[at] for at in good], _Exported(tensor[good], live[good])

    def _store_result(self, name: str, rows: list[int], sources: list[int], exported: _Exported) -> None:
        """Keep what a processor left for each of `rows`, in the exported row that is beside it in `sources`."""
        inputs, (tensor, live) = self._inputs, exported
        if is_cpu_kernel(self._backend):  # which masks and checks the rows as it reads them
            self._waiting.append(ProcessedRows(rows, sources, tensor, live))
        else:
            self._waiting.append(ProcessedRows(rows, sources, tensor, None))
            largest = tensor.masked_fill_(~live, -math.inf).amax(-1).tolist()
            for row, source in zip(rows, sources, strict=True):
                if not largest[source] < math.inf:
                    self._fail(row, not_finite_after(name))
        inputs.last_dense = {**inputs.last_dense, **dict.fromkeys(rows, name)}
        for row in inputs.explained.keys() & self._live & {*rows}:
            self._resume_waiting()
            result, _ = self._backend.export(self._logits, self._state, inputs.rows, np.array([row]), self._stage)
            inputs.explained[row].append(DenseResult(self._stage, name, result[0].clone()))

    def _resume_waiting(self) -> None:
        if parts := [part for part in self._waiting if part.rows]:
            self._inputs.rows.resume(self._stage, parts)
        self._waiting = []

    def _fail_faulty_rows(self) -> None:
        """Before all rows fail for a batch processor, those that an earlier processor spoiled get their own cause."""
        self._resume_waiting()
        inputs, rows = self._inputs, list(self._inputs.last_dense)
        _, status = self._backend.export(self._logits, self._state, inputs.rows, np.array(rows, np.int64), self._stage)
        for row, code in zip(rows, status.tolist(), strict=True):
            could_retry = code == Status.EMPTY and masked_by_min_tokens(inputs.layout.owners[row])
            if code != Status.OK and not (could_retry and self._stage == Stage.EDITED):
                self._fail(row, inputs.cause(row, code))

    def _fail(self, row: int, cause: str | RowFailure) -> None:
        self._inputs.fail(row, cause)
        self._live.discard(row)


def _among_zeros(values: Any, rows: list[int], count: int) -> Any:
    shape = count, values.shape[1]
    padded = np.zeros(shape, values.dtype) if isinstance(values, np.ndarray) else values.new_zeros(shape)
    padded[rows] = values
    return padded


def _copy_result(result: Any, tensor: torch.Tensor) -> None:
    """Bring what `apply` left or returned into our tensor, since it may use a returned one again.

    `apply` is given an alias, since the kernel reads our tensor by address: its shape, type and strides must hold.
    """
    if not isinstance(result, torch.Tensor) or result.shape != tensor.shape:
        got = tuple(result.shape) if isinstance(result, torch.Tensor) else type(result).__name__
        raise TypeError(f"apply must return logits of shape {tuple(tensor.shape)}, got {got}")
    if (result.data_ptr(), result.dtype, result.stride()) != (tensor.data_ptr(), tensor.dtype, tensor.stride()):
        tensor.copy_(result)
