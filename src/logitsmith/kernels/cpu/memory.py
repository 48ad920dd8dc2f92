"""Raw memory for Numba. Kernels take addresses, not arrays, so that a launch costs no unboxing."""

from collections.abc import Callable
from typing import Annotated, Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from logitsmith.kernels.layout import SLOT

intrinsic: Callable[[Callable[..., Any]], Any] = numba.extending.intrinsic

AHEAD = 8192  # bytes to prefetch by; the hardware's own prefetcher stops at each page's end

Floats = Annotated[Any, types.CPointer(types.float32)]
Doubles = Annotated[Any, types.CPointer(types.float64)]
Ints = Annotated[Any, types.CPointer(types.int32)]
Longs = Annotated[Any, types.CPointer(types.int64)]
Slot = Annotated[Any, numba.from_dtype(SLOT)]


def _from_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))


def _pointer_to(element: Any) -> Any:
    return intrinsic(lambda _, address: (types.CPointer(element)(types.int64), _from_address))


floats = _pointer_to(types.float32)
doubles = _pointer_to(types.float64)
halves = _pointer_to(types.uint16)
ints = _pointer_to(types.int32)
longs = _pointer_to(types.int64)


def record_reader(dtype: np.dtype[np.void]) -> Any:
    """A kernel function `(address, index)` that gives a record of an array of `dtype`, by reference."""
    record = numba.from_dtype(dtype)

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        offset = builder.mul(arguments[1], ir.IntType(64)(dtype.itemsize))
        return _from_address(context, builder, signature, [builder.add(arguments[0], offset)])

    return intrinsic(lambda _, address, index: (record(types.int64, types.int64), lower))


@intrinsic
def address_of(_: Any, pointer: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(arguments[0], ir.IntType(64))

    return types.int64(pointer), lower


@intrinsic
def move(_: Any, target: Any, source: Any, size: Any) -> Any:
    """As C's `memmove`."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointers = (builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2])
        cgutils.raw_memmove(builder, *pointers, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), lower


@intrinsic
def take_ticket(_: Any, counter: Any) -> Any:
    """Add one to a counter that threads share, and return what it held."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", arguments[0], ir.IntType(64)(1), "monotonic")

    return types.int64(counter), lower


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """A hint that never faults, so the address may lie past the data."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(32)
        prototype = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, prototype, "llvm.prefetch.p0")
        read, every_level, data = word(0), word(3), word(1)
        builder.call(function, [builder.inttoptr(arguments[0], cgutils.voidptr_t), read, every_level, data])

    return types.void(types.int64), lower
