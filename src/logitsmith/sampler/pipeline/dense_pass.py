"""One stage's dense and batch processors, run on rows that leave the kernel as float32 and go back to it afterwards."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from logitsmith.batch import BatchProcessor
from logitsmith.contracts import DenseProcessor
from logitsmith.contracts.processor import overrides
from logitsmith.kernels.backend import Backend
from logitsmith.kernels.layout import Stage, Status
from logitsmith.kernels.state import State
from logitsmith.params.hosted import why_not_raw
from logitsmith.sampler.failures import RowFailure, failure_in
from logitsmith.sampler.instance import ProcessorInstance
from logitsmith.sampler.pipeline.inputs import DenseResult, StepInputs
from logitsmith.sampler.v1.driver import BatchDriver, fail_all

# Each class in order, with its instance for each row that uses it. A batch processor has none, and sees every row.
Calls = list[tuple[Any, dict[int, ProcessorInstance]]]


class _Place(NamedTuple):
    """Where a row's processed logits are."""

    tensor: torch.Tensor
    at: int


class DensePass:
    """Takes rows from processor to processor. The kernel exports a row when the first of them wants it."""

    def __init__(
        self, backend: Backend, state: State, logits: torch.Tensor, inputs: StepInputs, stage: Stage, rows: set[int]
    ) -> None:
        self._backend, self._state, self._logits, self._inputs, self._stage = backend, state, logits, inputs, stage
        self._live = rows  # a row leaves this set when it fails or has no token left
        self._emptied: dict[int, str] = {}
        self._places: dict[int, _Place] = {}
        self._all_rows: tuple[torch.Tensor, Any] | None = None  # for a batch processor: logits, and which were masked

    def run(self, driver: BatchDriver, calls: Calls) -> dict[int, str]:
        """Returns the rows in which no token is left, each with the processor that masked the last."""
        with torch.set_grad_enabled(False):
            for cls, instances in calls:
                if cls not in driver.classes:
                    self._apply_dense(cls, instances)
                elif self._live:
                    self._apply_batch(driver, cls)
        if places := {row: place for row, place in self._places.items() if row in self._live}:
            self._return_to_kernel(places)
        return self._emptied

    def _apply_dense(self, cls: type[DenseProcessor], instances: dict[int, ProcessorInstance]) -> None:
        rows, tensor = self._export([row for row in instances if row in self._live])
        if not rows:
            return
        masked, alias = _masked(tensor), tensor.detach()
        if overrides(cls, "observe_token"):
            given = {(row, cls.name): copy for row, copy in zip(rows, tensor.clone(), strict=True)}
            self._inputs.dense_inputs = {**self._inputs.dense_inputs, **given}
        try:
            result = cls.apply(alias, [instances[row].dense_row(partial(self._raw_logits, row)) for row in rows])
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
        self._store_result(cls.name, dict(enumerate(rows)), tensor, masked)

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
            _copy_result(result, self._all_rows[0])
        except Exception as error:
            fail_all(self._inputs, cls, error)
            self._live.clear()
            return
        finally:
            driver.lazy_logits.take_back()
        self._store_result(cls.__name__, {row: row for row in self._live}, *self._all_rows)

    def _export_all(self) -> torch.Tensor:
        """An alias of the whole step's logits. A row that is not live is zeros, and its result is ignored."""
        rows, tensor = self._export(sorted(self._live))
        if len(rows) < len(self._logits):
            live, tensor = tensor, tensor.new_zeros(self._logits.shape)
            if rows:
                tensor[rows] = live
        self._all_rows = tensor, _masked(tensor)
        return tensor.detach()

    def _export(self, rows: list[int]) -> tuple[list[int], torch.Tensor]:
        """Those of `rows` that have a token, and their logits in a new tensor that a processor may overwrite."""
        places = {row: self._places[row] for row in rows if row in self._places}
        if new := [row for row in rows if row not in places]:
            tensor, status = self._backend.export(
                self._logits, self._state, self._inputs.rows, np.array(new), self._stage
            )
            if new == rows and not status.any():
                return rows, tensor
            places |= {row: _Place(tensor, at) for at, row in enumerate(new) if status[at] == Status.OK}
            self._live -= set(new) - places.keys()  # the kernel will find the same fault, and report it
        rows = [row for row in rows if row in places]
        if not rows:
            return rows, torch.empty(0, dtype=torch.float32, device=self._logits.device)
        return rows, torch.stack([places[row].tensor[places[row].at] for row in rows])

    def _store_result(self, name: str, rows: dict[int, int], tensor: torch.Tensor, masked: Any) -> None:
        """Check and keep what a processor left in `tensor`. `rows` maps its indices to rows of the step."""
        _mask_again(tensor, masked)
        largest = tensor.amax(-1).tolist()
        for at, row in rows.items():
            self._places[row] = _Place(tensor, at)
            if row in self._inputs.explained:
                self._inputs.explained[row].append(DenseResult(self._stage, name, tensor[at].clone()))
            if largest[at] == -math.inf:
                self._emptied[row] = name
                self._live.remove(row)
            elif not math.isfinite(largest[at]):
                self._fail(row, f"processor {name!r} gave a logit of NaN or plus infinity")

    def _fail(self, row: int, cause: str | RowFailure) -> None:
        self._inputs.fail(row, cause)
        self._live.discard(row)

    def _return_to_kernel(self, places: dict[int, _Place]) -> None:
        """The kernel resumes each of these rows from a row of one tensor, `processed`, so the tensors are joined."""
        rows = self._inputs.rows
        tensors = [] if rows.processed is None else [rows.processed]
        offsets: dict[int, int] = {}  # where each tensor starts in the joined one, by its identity
        for tensor, _ in places.values():
            if id(tensor) not in offsets:
                offsets[id(tensor)] = sum(map(len, tensors))
                tensors.append(tensor)
        rows.processed = tensors[0] if len(tensors) == 1 else torch.cat(tensors)
        extras = rows.with_extras()
        extras["stage"][list(places)] = self._stage
        extras["source"][list(places)] = [offsets[id(tensor)] + at for tensor, at in places.values()]


def _copy_result(result: Any, tensor: torch.Tensor) -> None:
    """Bring what `apply` left or returned into our tensor, since it may use a returned one again.

    `apply` is given an alias, since the kernel reads our tensor by address: its shape, type and strides must hold.
    """
    if not isinstance(result, torch.Tensor) or result.shape != tensor.shape:
        got = tuple(result.shape) if isinstance(result, torch.Tensor) else type(result).__name__
        raise TypeError(f"apply must return logits of shape {tuple(tensor.shape)}, got {got}")
    if (result.data_ptr(), result.dtype, result.stride()) != (tensor.data_ptr(), tensor.dtype, tensor.stride()):
        tensor.copy_(result)


# On the CPU, NumPy's comparison and masked copy are vectorised, and several times faster than torch's.


def _masked(tensor: torch.Tensor) -> Any:
    return tensor.numpy() == -np.inf if tensor.is_cpu else tensor.isneginf()


def _mask_again(tensor: torch.Tensor, masked: Any) -> None:
    if not tensor.is_cpu:
        tensor.masked_fill_(masked, -math.inf)
    elif masked.any():
        np.copyto(tensor.numpy(), -np.inf, where=masked)
