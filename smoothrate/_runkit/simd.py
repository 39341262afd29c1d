"""Fixed-length vectors for numba kernels.

numba vectorises long loops only, and never keeps a row in registers from one loop to the next.
`load` gives such a row: it supports `+`, `-` and `*` with vectors and scalars. LLVM splits it into
the registers that the processor has, so no instruction set is required.

Indices are flat positions in a C-contiguous array, and are not checked.
"""

import functools
import math
import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import (
    NativeValue,
    intrinsic,
    lower_builtin,
    models,
    overload,
    register_model,
    type_callable,
    unbox,
)

Lanes = tuple[bool, ...]


def lanes(count: int) -> Lanes:
    """A vector length as a kernel argument; a tuple's length is known when numba compiles."""
    return (False,) * count


class _LengthType(types.Type):
    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(f"Length({count})")

    def __len__(self) -> int:
        return self.count


class Length:
    """Does the job of `lanes`, but is no data: a kernel is compiled and called sooner with it."""

    def __init__(self, count: int) -> None:
        self.count, self._numba_type_ = count, _LengthType(count)

    def __len__(self) -> int:
        return self.count


register_model(_LengthType)(models.OpaqueModel)


@unbox(_LengthType)
def _unbox_length(kind: _LengthType, value: Any, unboxer: Any) -> Any:
    return NativeValue(unboxer.context.get_dummy_value())


@type_callable(len)
def _type_len(typing: Any) -> Any:
    return lambda length: types.intp if isinstance(length, _LengthType) else None


@lower_builtin(len, _LengthType)
def _lower_len(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return context.get_constant(types.intp, signature.args[0].count)


class _Vector(types.Type):
    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Vector({dtype}, {count})")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.count))


def _is_dense(array: Any) -> bool:
    return isinstance(array, types.Array) and array.layout == "C"


def _address(context: Any, builder: Any, signature: Any, values: Any, vector: _Vector) -> Any:
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    index = context.cast(builder, values[1], signature.args[1], types.intp)
    return builder.bitcast(builder.gep(data, [index]), context.get_value_type(vector).as_pointer())


def _broadcast(context: Any, builder: Any, value: Any, kind: Any, vector: _Vector) -> Any:
    if isinstance(kind, _Vector):
        return value
    empty = context.get_value_type(vector)(ir.Undefined)
    scalar = context.cast(builder, value, kind, vector.dtype)
    first = builder.insert_element(empty, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(ir.IntType(32), vector.count)(None))


@intrinsic
def load(typing: Any, array: Any, index: Any, width: Any) -> Any:
    """`array.flat[index : index + len(width)]`."""
    if not _is_dense(array):
        return None
    vector = _Vector(array.dtype, len(width))

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _address(context, builder, signature, values, vector)
        return builder.load(address, align=vector.dtype.bitwidth // 8)

    return vector(array, index, width), emit


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    """`array.flat[index : index + len(vector)] = vector`."""
    if not _is_dense(array) or array.dtype != vector.dtype:
        return None

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _address(context, builder, signature, values, vector)
        builder.store(values[2], address, align=vector.dtype.bitwidth // 8)

    return types.void(array, index, vector), emit


@intrinsic
def zeros(typing: Any, array: Any, width: Any) -> Any:
    """A vector of `len(width)` zeros, of the array's element type."""
    vector = _Vector(array.dtype, len(width))
    return vector(array, width), lambda context, *_: context.get_value_type(vector)(None)


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    """The sum of a vector's elements."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        element = values[0].type.element
        name = f"llvm.vector.reduce.fadd.v{vector.count}f{vector.dtype.bitwidth}"
        shape = ir.FunctionType(element, [element, values[0].type])
        reduce = cgutils.get_or_insert_function(builder.module, shape, name)
        return builder.call(reduce, [element(0), values[0]], fastmath=("reassoc", "nsz"))

    return vector.dtype(vector), emit


@intrinsic
def positive(typing: Any, vector: Any) -> Any:
    """1 where an element is above 0, else 0."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        zero, one = values[0].type(None), values[0].type(1.0)
        return builder.select(builder.fcmp_ordered(">", values[0], zero), one, zero)

    return vector(vector), emit


def _call(builder: Any, name: str, *vectors: Any) -> Any:
    """One of LLVM's elementwise functions on float32 vectors."""
    kind = vectors[0].type
    shape = ir.FunctionType(kind, [kind] * len(vectors))
    full_name = f"llvm.{name}.v{kind.count}f32"
    return builder.call(cgutils.get_or_insert_function(builder.module, shape, full_name), vectors)


def _pick(builder: Any, vector: Any, indices: Any) -> Any:
    mask = ir.VectorType(ir.IntType(32), len(indices))(list(indices))
    return builder.shuffle_vector(vector, vector, mask)


def _is_float32(vector: Any) -> bool:
    return isinstance(vector, _Vector) and vector.dtype == types.float32


@intrinsic
def element(typing: Any, array: Any, index: Any) -> Any:
    """`array.flat[index]`."""
    if not _is_dense(array):
        return None

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(array)(context, builder, values[0]).data
        return builder.load(
            builder.gep(data, [context.cast(builder, values[1], index, types.intp)])
        )

    return array.dtype(array, index), emit


@intrinsic
def prefetch(typing: Any, array: Any, offset: Any) -> Any:
    """Ask for the memory `offset` bytes into an array. It may lie past the array's end."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        data = context.make_array(array)(context, builder, values[0]).data
        address = builder.gep(builder.bitcast(data, cgutils.voidptr_t), [values[1]])
        shape = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        request = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
        to_read, into_l2, is_data = map(cgutils.int32_t, (0, 2, 1))
        builder.call(request, [address, to_read, into_l2, is_data])

    return types.void(array, types.intp), emit


@intrinsic
def absolute(typing: Any, vector: Any) -> Any:
    """The magnitude of each element, in float32."""
    if not _is_float32(vector):
        return None
    return vector(vector), lambda _, builder, __, values: _call(builder, "fabs", values[0])


@intrinsic
def sqrt(typing: Any, vector: Any) -> Any:
    """The square root of each element, in float32."""
    if not _is_float32(vector):
        return None
    return vector(vector), lambda _, builder, __, values: _call(builder, "sqrt", values[0])


@intrinsic
def reciprocal(typing: Any, vector: Any) -> Any:
    """1 over each element."""
    return vector(vector), lambda _, builder, __, values: builder.fdiv(
        values[0].type(1.0), values[0]
    )


@intrinsic
def maximum(typing: Any, left: Any, right: Any) -> Any:
    """The larger of each pair of elements; that of `right` if either is NaN."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *values), *values)

    return left(left, right), emit


@intrinsic
def exp(typing: Any, vector: Any) -> Any:
    """exp(x) of float32 elements x ≤ 0, to about six digits. Below −80 it is exp(−80)."""
    if not _is_float32(vector):
        return None

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        x, floats = values[0], values[0].type
        integers = ir.VectorType(ir.IntType(32), vector.count)
        x = builder.select(builder.fcmp_ordered("<", x, floats(-80.0)), floats(-80.0), x)
        # x = power · log 2 + rest. Adding 1.5 · 2²³ rounds to an integer, held in the low bits.
        shifted = _call(builder, "fmuladd", x, floats(1 / math.log(2)), floats(1.5 * 2**23 + 127))
        power = builder.fsub(shifted, floats(1.5 * 2**23 + 127))
        rest = _call(builder, "fmuladd", power, floats(-math.log(2)), x)
        series = floats(1 / math.factorial(6))
        for order in reversed(range(6)):
            series = _call(builder, "fmuladd", series, rest, floats(1 / math.factorial(order)))
        two_to_the_power = builder.shl(builder.bitcast(shifted, integers), integers(23))
        return builder.fmul(series, builder.bitcast(two_to_the_power, floats))

    return vector(vector), emit


@intrinsic
def run_totals(typing: Any, vector: Any, runs: Any) -> Any:
    """Cut a vector into `len(runs)` equal runs, and sum each."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        sums = values[0]
        while (size := sums.type.count // len(runs)) > 1:
            step = 2 if size % 2 == 0 else size  # neighbours in pairs, while that is possible
            parts = [_pick(builder, sums, range(i, sums.type.count, step)) for i in range(step)]
            sums = functools.reduce(builder.fadd, parts)
        return sums

    return _Vector(vector.dtype, len(runs))(vector, runs), emit


@intrinsic
def repeat(typing: Any, vector: Any, width: Any) -> Any:
    """Repeat each element in place, to make a vector of `len(width)`."""
    indices = [i * vector.count // len(width) for i in range(len(width))]

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _pick(builder, values[0], indices)

    return _Vector(vector.dtype, len(width))(vector, width), emit


def _define(instruction: str, *operators: Any) -> None:
    @intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        vector = left if isinstance(left, _Vector) else right

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            a, b = (
                _broadcast(context, builder, value, kind, vector)
                for value, kind in zip(values, signature.args, strict=True)
            )
            return getattr(builder, instruction)(a, b, flags=("contract",))

        return vector(left, right), emit

    def resolve(left, right):  # type: ignore[no-untyped-def]  # numba compares the annotations
        if isinstance(left, _Vector) or isinstance(right, _Vector):
            return lambda left, right: apply(left, right)
        return None

    for name in operators:
        overload(name, jit_options={"forceinline": True})(resolve)


_define("fadd", operator.add, operator.iadd)
_define("fsub", operator.sub, operator.isub)
_define("fmul", operator.mul, operator.imul)
