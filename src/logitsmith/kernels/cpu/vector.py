"""Vectors of 16 floats for Numba, so that kernels read as ordinary Python.

LLVM maps one to a single AVX-512 register, two of AVX2, or four of SSE or NEON. `+`, `-` and `*` work lane by lane,
with a scalar standing for all lanes; comparisons give an integer with one bit for each lane. Nothing uses fast-math:
NaN and minus infinity have to be seen, and equal inputs must give equal bits wherever the code is inlined.
"""

import operator
from collections.abc import Callable
from typing import Annotated, Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from logitsmith.kernels.cpu.memory import intrinsic

LANES = 16
ALL_LANES = 2**LANES - 1

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(ir.IntType(32), LANES)
_FLAGS = ir.VectorType(ir.IntType(1), LANES)


class _VectorType(types.Type):  # type: ignore[misc]
    pass


VECTOR = _VectorType("logitsmith_vector")
Vector = Annotated[Any, VECTOR]


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


def _as_vector(context: Any, builder: Any, value: Any, numba_type: Any) -> Any:
    if numba_type == VECTOR:
        return value
    first = builder.insert_element(_FLOATS(None), context.cast(builder, value, numba_type, types.float32), _int(0))
    return builder.shuffle_vector(first, first, _INTS([0] * LANES))


def _int(value: int) -> Any:
    return ir.IntType(32)(value)


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _lowering(emit: Callable[..., Any]) -> Callable[..., Any]:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit(
            builder, *(_as_vector(context, builder, *pair) for pair in zip(arguments, signature.args, strict=True))
        )

    return lower


def _define_operator(function: Any, result: Any, emit: Callable[..., Any]) -> None:
    type_callable(function)(lambda _: lambda left, right: result if left == VECTOR else None)
    for right in (_VectorType, types.Number):
        lower_builtin(function, _VectorType, right)(_lowering(emit))


def _comparison(symbol: str) -> Callable[..., Any]:
    def emit(builder: Any, left: Any, right: Any) -> Any:
        flags = builder.fcmp_ordered(symbol, left, right)
        return builder.zext(builder.bitcast(flags, ir.IntType(LANES)), ir.IntType(64))

    return emit


_define_operator(operator.add, VECTOR, ir.IRBuilder.fadd)
_define_operator(operator.sub, VECTOR, ir.IRBuilder.fsub)
_define_operator(operator.mul, VECTOR, ir.IRBuilder.fmul)
_define_operator(operator.gt, types.int64, _comparison(">"))
_define_operator(operator.ge, types.int64, _comparison(">="))
_define_operator(operator.lt, types.int64, _comparison("<"))
_define_operator(operator.eq, types.int64, _comparison("=="))


def _larger(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _reduction(combine: Callable[..., Any]) -> Callable[..., Any]:
    def emit(builder: Any, vector: Any) -> Any:
        while (half := vector.type.count // 2) >= 1:
            indices = ir.VectorType(ir.IntType(32), half)
            low, high = (
                builder.shuffle_vector(vector, vector, indices(list(range(at, at + half)))) for at in (0, half)
            )
            vector = combine(builder, low, high)
        return builder.extract_element(vector, _int(0))

    return _lowering(emit)


@intrinsic
def splat(_: Any, value: Any) -> Any:
    return VECTOR(value), _lowering(lambda builder, vector: vector)


@intrinsic
def maximum(_: Any, left: Any, right: Any) -> Any:
    """Lane by lane; `right` where `left` is NaN."""
    return VECTOR(left, right), _lowering(_larger)


@intrinsic
def multiply_add(_: Any, left: Any, right: Any, addend: Any) -> Any:
    def emit(builder: Any, *vectors: Any) -> Any:
        return _call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, *vectors)

    return VECTOR(left, right, addend), _lowering(emit)


@intrinsic
def magnitude(_: Any, vector: Any) -> Any:
    return VECTOR(vector), _lowering(lambda builder, value: _call(builder, f"llvm.fabs.v{LANES}f32", _FLOATS, value))


@intrinsic
def low_bits_as_exponent(_: Any, vector: Any) -> Any:
    def emit(builder: Any, value: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(value, _INTS), _INTS([23] * LANES)), _FLOATS)

    return VECTOR(vector), _lowering(emit)


@intrinsic
def largest_lane(_: Any, vector: Any) -> Any:
    return types.float32(vector), _reduction(_larger)


@intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    return types.float32(vector), _reduction(ir.IRBuilder.fadd)


def _flags(builder: Any, bits: Any) -> Any:
    return builder.bitcast(builder.trunc(bits, ir.IntType(LANES)), _FLAGS)


@intrinsic
def where(_: Any, bits: Any, chosen: Any, otherwise: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        flags = _flags(builder, arguments[0])
        return builder.select(flags, *(_as_vector(context, builder, arguments[i], signature.args[i]) for i in (1, 2)))

    return VECTOR(types.int64, chosen, otherwise), lower


@intrinsic
def count_bits(_: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, signature, arguments: builder.ctpop(arguments[0])


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    """The index of the lowest set bit."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return types.int64(types.int64), lower


def _address(builder: Any, arguments: Any, vector_type: Any) -> Any:
    pointer, index = arguments[:2]
    return builder.bitcast(builder.gep(pointer, [index]), vector_type.as_pointer())


@intrinsic
def load(_: Any, floats: Any, index: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(builder, arguments, _FLOATS), align=4)

    return VECTOR(floats, types.int64), lower


@intrinsic
def store(_: Any, floats: Any, index: Any, vector: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _address(builder, arguments, _FLOATS), align=4)

    return types.void(floats, types.int64, VECTOR), lower


@intrinsic
def store_past_cache(_: Any, floats: Any, index: Any, vector: Any) -> Any:
    """A non-temporal store, which does not read the cache line first. The address must be a multiple of 64.

    Other threads see it only after this one's next atomic operation.
    """

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        written = builder.store(arguments[2], _address(builder, arguments, _FLOATS), align=64)
        written.set_metadata("nontemporal", builder.module.add_metadata([_int(1)]))

    return types.void(floats, types.int64, VECTOR), lower


@intrinsic
def store_packed(_: Any, floats: Any, index: Any, bits: Any, vector: Any) -> Any:
    """Store the lanes `bits` next to each other. The rest of a vector's room is overwritten with anything."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        features = context.codegen().magic_tuple()[2]
        pack = _pack_avx512 if "+avx512f" in features else _pack_avx2 if "+avx2" in features else _pack_lanes
        pack(builder, *arguments)

    return types.void(floats, types.int64, types.int64, VECTOR), lower


def _pack_avx512(builder: Any, pointer: Any, index: Any, bits: Any, vector: Any) -> None:
    name = f"llvm.x86.avx512.mask.compress.v{LANES}f32"
    packed = _call(builder, name, _FLOATS, vector, _FLOATS(None), _flags(builder, bits))
    builder.store(packed, _address(builder, (pointer, index), _FLOATS), align=4)


def _pack_avx2(builder: Any, pointer: Any, index: Any, bits: Any, vector: Any) -> None:
    """Each half is permuted by a row of a table, which lists the set bits of every byte."""
    floats, ints, octets = (ir.VectorType(item, 8) for item in (ir.FloatType(), ir.IntType(32), ir.IntType(8)))
    orders = [octets(sorted(range(8), key=lambda lane: ~byte >> lane & 1)) for byte in range(256)]
    table = cgutils.global_constant(builder, "packings", ir.ArrayType(octets, 256)(orders))
    for first in (0, 8):
        byte = builder.and_(builder.lshr(bits, bits.type(first)), bits.type(255))
        order = builder.zext(builder.load(builder.gep(table, [_int(0), byte])), ints)
        half = builder.shuffle_vector(vector, vector, ints(list(range(first, first + 8))))
        packed = _call(builder, "llvm.x86.avx2.permps", floats, half, order)
        builder.store(packed, _address(builder, (pointer, index), floats), align=4)
        index = builder.add(index, builder.ctpop(byte))


def _pack_lanes(builder: Any, pointer: Any, index: Any, bits: Any, vector: Any) -> None:
    with builder.if_then(builder.icmp_unsigned("!=", bits, bits.type(0))):
        for lane in range(LANES):  # with no branch to mispredict
            builder.store(builder.extract_element(vector, _int(lane)), builder.gep(pointer, [index]))
            index = builder.add(index, builder.and_(builder.lshr(bits, bits.type(lane)), bits.type(1)))


def _load_halves(builder: Any, arguments: Any) -> Any:
    return builder.load(_address(builder, arguments, ir.VectorType(ir.IntType(16), LANES)), align=2)


@intrinsic
def load_bfloat16(_: Any, halves: Any, index: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        wide = builder.zext(_load_halves(builder, arguments), _INTS)
        return builder.bitcast(builder.shl(wide, _INTS([16] * LANES)), _FLOATS)

    return VECTOR(halves, types.int64), lower


@intrinsic
def load_float16(_: Any, halves: Any, index: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = _load_halves(builder, arguments)
        triple, _, features = context.codegen().magic_tuple()
        if "+f16c" in features or triple.startswith(("aarch64", "arm64")):
            return builder.fpext(builder.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)), _FLOATS)
        return _widen_float16(builder, builder.zext(bits, _INTS))

    return VECTOR(halves, types.int64), lower


def _widen_float16(builder: Any, bits: Any) -> Any:
    """For CPUs with no instruction for it, where LLVM would call a library routine that Numba does not link."""

    def each(value: int) -> Any:
        return _INTS([value] * LANES)

    size = builder.and_(bits, each(0x7FFF))
    moved = builder.shl(size, each(13))
    finite = builder.bitcast(builder.fmul(builder.bitcast(moved, _FLOATS), _FLOATS([2.0**112] * LANES)), _INTS)
    special = builder.icmp_unsigned(">=", size, each(0x7C00))
    unsigned = builder.select(special, builder.or_(moved, each(0x7F800000)), finite)
    return builder.bitcast(builder.or_(unsigned, builder.shl(builder.xor(bits, size), each(16))), _FLOATS)
