"""A stand-in for a CUDA device, which logs each wait and allocation. It follows torch's rules, and is not a GPU.

Inside it, `device="cuda"` gives a tensor that says it is on CUDA and lies in host memory. Work counts as unfinished
until something waits for it, or a test says that the device has got that far.
"""

import contextlib
import sys
import weakref
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

CUDA, MIB = torch.device("cuda", 0), 2**20

_READS = {"item", "tolist", "__bool__", "__int__", "__index__", "__float__", "__contains__", "equal", "allclose"}
_HOST_ONLY = {"numpy", "__array__"}
_SIZED_BY_VALUES = {"nonzero", "argwhere", "masked_select", "unique", "bincount", "repeat_interleave"}
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
_WORKSPACE = {"sort": 32, "argsort": 32, "sum": 8, "cumsum": 8}  # bytes for each element, beside the result
_PROPERTIES = {"is_cpu": False, "is_cuda": True, "is_meta": False, "device": CUDA}


class StandIn(TorchFunctionMode):
    """Without values no arithmetic is done and every read gives zeros, so that a batch can have its real size."""

    def __init__(self, *, has_values=True):
        super().__init__()
        self._backing = torch.device("cpu" if has_values else "meta")
        self._sizes = {}  # of each storage on the device, by its address
        self._pinned = {}  # for each pinned storage, how far the device must get before the host may read it
        self.queued = self.finished = 0  # counts of the device's operations
        self.waits, self.operations, self.launches = [], set(), []
        self.allocated = self.peak = 0
        self.capacity = sys.maxsize

    @contextlib.contextmanager
    def installed(self):
        stream = SimpleNamespace(record_event=lambda: _Event(self))
        fakes = {"current_stream": lambda device=None: stream, "is_current_stream_capturing": lambda: False}
        with mock.patch.multiple(torch.cuda, **fakes, device=contextlib.nullcontext), self:
            yield self

    @contextlib.contextmanager
    def recording_triton(self):
        """Launches are logged in `launches` and not run, so their results are zeros."""
        from triton.runtime import KernelInterface

        def launcher(kernel, grid):
            return lambda *arguments, **options: self.launches.append(
                (kernel.__name__, *_build_key(arguments, options))
            )

        trusted = mock.patch("logitsmith.kernels.gpu.check.kernels_agree", lambda *_: True)
        with trusted, mock.patch.object(KernelInterface, "__getitem__", launcher):
            yield

    def wait(self, cause, until=None):
        if caller := _our_caller():
            self.waits.append(f"{cause} in {caller}")
            self.finished = max(self.finished, self.queued if until is None else until)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        if subclasses := [each for each in types if each not in (torch.Tensor, torch.nn.Parameter)]:
            with self:  # torch has left this mode for the call, and would not show us what the subclass does
                return subclasses[0].__torch_function__(function, types, args, kwargs)
        if name == "__get__":
            known = function.__self__.__name__ in _PROPERTIES and self._holds(args[0])
            return _PROPERTIES[function.__self__.__name__] if known else function(*args)
        if name == "pin_memory":
            return self._pin(args[0].clone())
        if kwargs.pop("pin_memory", False):
            return self._pin(function(*args, **kwargs))
        if name in ("to", "cpu", "cuda") and (moved := self._move(name, args, kwargs)) is not None:
            return moved
        tensors = _tensors((args, tuple(kwargs.values())))
        if torch.device(kwargs.get("device") or "cpu").type == "cuda":
            kwargs["device"] = self._backing
        elif not any(map(self._holds, tensors)):
            if name in _READS | _HOST_ONLY:
                assert self._pinned.get(_address(args[0]), 0) <= self.finished, "a copy was read before it arrived"
            return function(*args, **kwargs)
        return self._run(name, function, args, kwargs, tensors)

    def _run(self, name, function, args, kwargs, tensors):
        if name in _READS:
            self.wait(name)
            return function(*map(_readable, args))
        if name == "data_ptr" and args[0].is_meta:
            return 512 + args[0].storage_offset() * args[0].itemsize
        if name in ("__getitem__", "__setitem__"):
            self._check_index(*args)
        elif name in _SIZED_BY_VALUES or self._copies_across(name, args):
            self.wait(name)
        elif name in _HOST_ONLY or any(each.dim() and not self._holds(each) for each in tensors):
            assert not _our_caller(), f"{name} mixes the host's memory with the device's"
        self.queued += 1
        self.operations.add(name)
        result = function(*args, **kwargs)
        if name == "empty" and result.nbytes < MIB:  # it may be for a Triton kernel to fill
            result.zero_()
        if name != "copy_":
            self._allocate(_tensors(result), _workspace(name, tensors))
        return result

    def _copies_across(self, name, args):
        if name == "copy_":
            return self._holds(args[0]) != self._holds(args[1])
        return name in _FROM_DATA and not self._holds(args[-1])

    def _check_index(self, tensor, index, value=None):
        """torch uploads a list or a scalar value from pageable memory, and counts a mask's items on the host."""
        parts = index if isinstance(index, tuple) else (index,)
        gathers = [each for each in parts if isinstance(each, list | range | np.ndarray | torch.Tensor)]
        if any(not self._holds(each) or each.dtype == torch.bool for each in gathers):
            self.wait("an index")
        elif value is not None and not self._holds(value) and (gathers or isinstance(value, torch.Tensor)):
            self.wait("a value")
        assert self._holds(tensor) or not _our_caller(), "the host's memory is indexed with the device's"

    def _move(self, name, args, kwargs):
        """A copy between host and device. None if the call is not one."""
        tensor, *rest = args
        given = [each for each in (*rest, kwargs.get("device")) if isinstance(each, str | torch.device)]
        if name == "to" and not given:
            return None
        dtype = next((each for each in (*rest, kwargs.get("dtype")) if isinstance(each, torch.dtype)), tensor.dtype)
        to_device, is_queued = torch.device([*given, name][0]).type == "cuda", kwargs.get("non_blocking", False)
        self.queued += 1
        if to_device:
            if not self._holds(tensor) and not (is_queued and _address(tensor) in self._pinned):
                self.wait("an upload")
            moved = tensor.to(self._backing, dtype, copy=not self._holds(tensor))
            self._allocate([moved])
            return moved
        if not self._holds(tensor):
            return tensor.to(dtype)
        if not is_queued:
            self.wait("a download")
        return self._pin(_readable(tensor).to(dtype, copy=True), self.queued if is_queued else 0)

    def _holds(self, tensor):
        return isinstance(tensor, torch.Tensor) and _address(tensor) in self._sizes

    def _pin(self, tensor, arrival=0):
        self._pinned[_address(tensor)] = arrival
        weakref.finalize(tensor.untyped_storage(), self._pinned.pop, _address(tensor), None)
        return tensor

    def _allocate(self, tensors, workspace=0):
        if not (new := {_address(each): each.untyped_storage() for each in tensors if not self._holds(each)}):
            return
        for address, storage in new.items():
            self._sizes[address] = -(-storage.nbytes() // 512) * 512
            self.allocated += self._sizes[address]
            weakref.finalize(storage, self._free, address)
        if self.allocated + workspace > self.capacity:
            raise torch.OutOfMemoryError("the stand-in is out of memory")
        self.peak = max(self.peak, self.allocated + workspace)

    def _free(self, address):
        self.allocated -= self._sizes.pop(address)


class _Event:
    def __init__(self, device):
        self._device, self._after = device, device.queued

    def query(self):
        return self._after <= self._device.finished

    def synchronize(self):
        if not self.query():
            self._device.wait("an event", self._after)


def _address(tensor):
    return tensor.untyped_storage()._cdata


def _readable(value):
    is_blank = isinstance(value, torch.Tensor) and value.is_meta
    return torch.zeros(value.shape, dtype=value.dtype) if is_blank else value


def _tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if isinstance(value, torch.Tensor) else []


def _workspace(name, tensors):
    """A sort has buffers of its own, and a sum of booleans first makes integers of them."""
    if name not in _WORKSPACE or ("sum" in name and tensors[0].is_floating_point()):
        return 0
    return _WORKSPACE[name] * tensors[0].numel()


def _our_caller():
    """The function that made the call, or None if it is the stand-in for vLLM, whose own waits are not ours."""
    frame = sys._getframe()
    while (module := frame.f_globals["__name__"]) == __name__ or not module.startswith(("logitsmith", "tests.")):
        frame = frame.f_back
    return None if module.startswith("tests.hosts.fake_vllm") else f"{module}.{frame.f_code.co_name}"


def _build_key(arguments, options):
    """What Triton compiles a kernel anew for, by its own rule. It is told not to for a bare integer, `width`."""
    from triton.backends.compiler import BaseBackend
    from triton.runtime.jit import native_specialize_impl

    kinds = [native_specialize_impl(BaseBackend, each, False, not isinstance(each, int), True) for each in arguments]
    return repr(kinds), repr(options)
