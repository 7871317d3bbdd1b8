"""What the kernels need below numba's level: raw addresses, vector moves and calls by address.

Kernels take addresses and not arrays, so each is compiled for one signature only, and quickly.
"""

import gc
from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import ir
from numba import cfunc, extending, njit, types
from numba.core import cgutils

VECTOR = 32  # bytes that one vector move reads and writes

_I8, _I32, _I64, _F32 = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()
_BYTES, _WORDS = ir.VectorType(_I8, VECTOR), ir.VectorType(_I32, VECTOR // 4)
_HALF = ir.VectorType(_I8, VECTOR // 2)

# Values that exist only in compiled code.
Pointer = Any
Scalar = Any

Decorator = Callable[[Any], Any]
intrinsic: Decorator = extending.intrinsic

# For functions that only kernels call.
_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
helper: Decorator = njit(**_OPTIONS)
inline: Decorator = njit(**_OPTIONS, forceinline=True)


@cache
def compiled(kernel: Any) -> Any:
    """A function of integers as machine code, which numba keeps on disk."""
    signature = types.void(*[types.int64] * kernel.__code__.co_argcount)
    try:
        return cfunc(signature, cache=True, error_model="numpy")(kernel)
    except (RuntimeError, OSError):  # there is nowhere to write the cache
        return cfunc(signature, error_model="numpy")(kernel)
    finally:
        _collect_once()


@cache
def _collect_once() -> None:
    """Starting numba makes enough objects to bring on a full collection, which would stall a later step."""
    if gc.isenabled():
        gc.collect()


def _pointer_to(element: Any) -> Any:
    @intrinsic
    def cast(context: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

        return types.CPointer(element)(types.int64), generate

    return cast


u8, i32, i64, f32, f64 = map(
    _pointer_to, (types.uint8, types.int32, types.int64, types.float32, types.float64)
)


def _statement(arity: int, emit: Any) -> Any:
    """The typing and code of an intrinsic that takes integers and returns nothing."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emit(builder, *args)
        return context.get_dummy_value()

    return types.void(*[types.int64] * arity), generate


def _load(builder: Any, address: Any, vector: Any) -> Any:
    return builder.load(builder.inttoptr(address, vector.as_pointer()), align=1)


def _store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def _shuffle(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_I32, len(lanes)), list(lanes)))


@intrinsic
def move(context: Any, target: Any, source: Any) -> Any:
    """Copy one vector."""
    return _statement(2, lambda builder, to, start: _store(builder, to, _load(builder, start, _BYTES)))


@intrinsic
def move_past_cache(context: Any, target: Any, source: Any) -> Any:
    """Copy one vector to an aligned address, straight to memory. Other threads see it after `fence`."""

    def emit(builder: Any, target: Any, source: Any) -> None:
        pointer = builder.inttoptr(target, _WORDS.as_pointer())
        store = builder.store(_load(builder, source, _WORDS), pointer, align=VECTOR)
        store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))

    return _statement(2, emit)


@intrinsic
def fence(context: Any) -> Any:
    return _statement(0, lambda builder: builder.fence("seq_cst"))


def _reversing(vector: Any) -> Any:
    def emit(builder: Any, target: Any, source: Any) -> None:
        value = _load(builder, source, vector)
        _store(builder, target, _shuffle(builder, value, value, range(vector.count)[::-1]))

    @intrinsic
    def move_reversed(context: Any, target: Any, source: Any) -> Any:
        return _statement(2, emit)

    return move_reversed


move_bytes_reversed, move_words_reversed = _reversing(_BYTES), _reversing(_WORDS)


@intrinsic
def move_transposed(context: Any, target: Any, target_stride: Any, source: Any, source_stride: Any) -> Any:
    """Copy a tile of 8 by 8 four-byte values, exchanging rows and columns. Strides are in bytes."""

    def emit(builder: Any, target: Any, target_stride: Any, source: Any, source_stride: Any) -> None:
        def row(start: Any, stride: Any, number: int) -> Any:
            return builder.add(start, builder.mul(stride, _I64(number)))

        rows = [_load(builder, row(source, source_stride, number), _WORDS) for number in range(8)]
        # Exchange the off-diagonal halves of every 2x2, then 4x4, then 8x8 block.
        for span in (1, 2, 4):
            upper = [lane + 8 - span if lane & span else lane for lane in range(8)]
            for top in (number for number in range(8) if not number & span):
                pair = rows[top], rows[top + span]
                rows[top] = _shuffle(builder, *pair, upper)
                rows[top + span] = _shuffle(builder, *pair, [lane + span for lane in upper])
        for number, value in enumerate(rows):
            _store(builder, row(target, target_stride, number), value)

    return _statement(4, emit)


@intrinsic
def move_bytes_transposed(
    context: Any, target: Any, target_stride: Any, source: Any, source_stride: Any, rows: Any
) -> Any:
    """Copy 32 rows of 16 bytes as 16 rows of 32. Where there are fewer `rows`, the last is repeated."""

    def emit(
        builder: Any, target: Any, target_stride: Any, source: Any, source_stride: Any, rows: Any
    ) -> None:
        last = builder.sub(rows, _I64(1))

        def row(number: int) -> Any:
            held = builder.select(builder.icmp_signed("<", last, _I64(number)), last, _I64(number))
            return _load(builder, builder.add(source, builder.mul(source_stride, held)), _HALF)

        vectors = [_shuffle(builder, row(number), row(number + 16), range(32)) for number in range(16)]
        # Four rounds of interleaving transpose each half of the vectors.
        low = [half + lane + other for half in (0, 16) for lane in range(8) for other in (0, 32)]
        for _ in range(4):
            vectors = [
                _shuffle(builder, vectors[number], vectors[number + 8], [lane + skip for lane in low])
                for number in range(8)
                for skip in (0, 8)
            ]
        for number, value in enumerate(vectors):
            _store(builder, builder.add(target, builder.mul(target_stride, _I64(number))), value)

    return _statement(5, emit)


def _repeated(builder: Any, value: Any) -> Any:
    one = builder.insert_element(ir.Constant(ir.VectorType(value.type, 1), None), value, _I32(0))
    return _shuffle(builder, one, one, [0] * VECTOR)


@intrinsic
def move_weighted_sum(
    context: Any, target: Any, source: Any, stride: Any, weights: Any, count: Any, bits: Any
) -> Any:
    """Sum `count` vectors of bytes, `stride` apart, with int32 weights scaled by 2 ** bits, into bytes."""

    def emit(
        builder: Any, target: Any, source: Any, stride: Any, weights: Any, count: Any, bits: Any
    ) -> None:
        shift = builder.trunc(bits, _I32)
        half = _repeated(builder, builder.lshr(builder.shl(_I32(1), shift), _I32(1)))
        total = cgutils.alloca_once_value(builder, half)
        with cgutils.for_range(builder, count) as loop:
            row = _load(builder, builder.add(source, builder.mul(stride, loop.index)), _BYTES)
            weight = builder.load(builder.gep(builder.inttoptr(weights, _I32.as_pointer()), [loop.index]))
            term = builder.mul(builder.zext(row, half.type), _repeated(builder, weight))
            builder.store(builder.add(builder.load(total), term), total)
        value = builder.ashr(builder.load(total), _repeated(builder, shift))
        for comparison, bound in ("<", 0), (">", 255):
            bounds = _repeated(builder, _I32(bound))
            value = builder.select(builder.icmp_signed(comparison, value, bounds), bounds, value)
        _store(builder, target, builder.trunc(value, _BYTES))

    return _statement(6, emit)


@intrinsic
def copy(context: Any, target: Any, source: Any, size: Any) -> Any:
    """Copy exactly `size` bytes."""

    def emit(builder: Any, target: Any, source: Any, size: Any) -> None:
        to, start = (builder.inttoptr(address, _I8.as_pointer()) for address in (target, source))
        cgutils.raw_memcpy(builder, to, start, size, 1)

    return _statement(3, emit)


@intrinsic
def prefetch(context: Any, address: Any) -> Any:
    def emit(builder: Any, address: Any) -> None:
        pointer = _I8.as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [pointer, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(address, pointer), _I32(0), _I32(2), _I32(1)])

    return _statement(1, emit)


@intrinsic
def call(context: Any, kernel: Any, source: Any, target: Any, settings: Any, params: Any, work: Any) -> Any:
    """Run the kernel whose code is at this address."""
    kind = ir.FunctionType(ir.VoidType(), [_I64] * 5).as_pointer()
    return _statement(6, lambda builder, code, *args: builder.call(builder.inttoptr(code, kind), args))


@intrinsic
def fma(context: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c in float32, rounded once."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        function = builder.module.declare_intrinsic("llvm.fma", [_F32], ir.FunctionType(_F32, [_F32] * 3))
        return builder.call(function, args)

    return types.float32(types.float32, types.float32, types.float32), generate
