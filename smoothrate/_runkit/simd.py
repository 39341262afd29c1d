"""Fixed-length vectors for numba kernels.

numba vectorises long loops only, and never keeps a row in registers from one loop to the next.
`load` gives such a row: it supports `+`, `-` and `*` with vectors and scalars. LLVM splits it into
the registers that the processor has, so no instruction set is required.

Indices are flat positions in a C-contiguous array, and are not checked.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

Lanes = tuple[bool, ...]


def lanes(count: int) -> Lanes:
    """A vector length as a kernel argument; a tuple's length is known when numba compiles."""
    return (False,) * count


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
