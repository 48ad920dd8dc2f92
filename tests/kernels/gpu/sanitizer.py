"""Finds the faults that the interpreter hides by running a program's threads in step, and programs in turn.

It logs every access to memory. Any thread may make any access, so two to one address, one of them a write, race
unless a launch or (within a program) a barrier lies between them, or both are atomic.
"""

import numpy as np
import torch
from triton.runtime.interpreter import interpreter_builder as builder

from logitsmith.kernels.gpu.records import Scratch
from tests.kernels.gpu.watching import Watch

_READ, _WRITE, _ATOMIC = range(3)


class Sanitizer(Watch):
    """Watches one step, and raises AssertionError at a fault."""

    def __init__(self, patch, state):
        super().__init__()
        self._state, self._log, self._barriers, self._written = state, [], 0, np.zeros(0, np.int64)
        self._hook(patch, "create_masked_load", _READ, pointers=0, mask=1)
        self._hook(patch, "create_masked_store", _WRITE, pointers=0, mask=2)
        self._hook(patch, "create_atomic_rmw", _ATOMIC, pointers=1, mask=3)
        patch.setattr(builder, "create_barrier", self.barrier)

    def barrier(self):
        self._barriers += 1

    def launch(self, launched):
        self._log = []
        super().launch(launched)
        accesses = np.concatenate(self._log, 1)
        address, kind, program, phase = accesses[:, np.argsort(accesses[0], kind="stable")]
        name, owned = launched.kernel.__name__, [*_tensors(launched.args), *self._state.mirror._slots._buffers.values()]
        assert _inside(address, owned).all(), f"{name} goes out of bounds"
        assert not _races(address, kind, program, phase), f"{name} has a race"
        unwritten = address[(np.diff(address, prepend=0) != 0) & (kind != _WRITE)]
        scratch = list(_tensors([arg for arg in launched.args if isinstance(arg, Scratch)]))
        assert np.isin(unwritten[_inside(unwritten, scratch)], self._written).all(), f"{name} reads stale memory"
        self._written = np.union1d(self._written, address[kind == _WRITE])

    def _hook(self, patch, name, kind, *, pointers, mask):
        original = getattr(type(builder), name)

        def access(*args):
            address = args[pointers].data[args[mask].data.astype(bool)].astype(np.int64)
            program = builder.grid_idx[0] << 20 | builder.grid_idx[1]
            self._log.append(np.stack(np.broadcast_arrays(address, kind, program, self._barriers)))
            return original(builder, *args)

        patch.setattr(builder, name, access)


def _races(address, kind, program, phase):
    """The accesses are in order of address, then of time."""
    same = np.diff(address) == 0
    shared = address[1:][same & (np.diff(program) != 0)]
    harmless = (kind[1:] == kind[:-1]) & (kind[1:] != _WRITE)
    return np.isin(address[kind != _READ], shared).any() or (same & (np.diff(phase) == 0) & ~harmless).any()


def _tensors(args):
    for arg in args:
        if isinstance(arg, torch.Tensor):
            yield arg
        elif isinstance(arg, tuple):
            yield from _tensors(arg)


def _inside(address, tensors):
    inside = np.zeros(len(address), bool)
    for storage in (tensor.untyped_storage() for tensor in tensors):
        first, last = address.searchsorted([storage.data_ptr(), storage.data_ptr() + storage.nbytes()])
        inside[first:last] = True
    return inside
