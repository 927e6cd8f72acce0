"""LLVM intrinsics that Numba does not expose."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


@intrinsic(prefer_literal=True)
def load_tuple(_typing_context: Any, array: Any, slot: Any, width: Any) -> Any:
    """`tuple(array[slot * width :][:width])` for a constant `width`, as scalar loads."""
    tuple_type = types.UniTuple(types.float64, width.literal_value)

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        start = builder.mul(arguments[1], arguments[1].type(len(tuple_type)))
        offsets = (builder.add(start, start.type(index)) for index in range(len(tuple_type)))
        loads = [builder.load(builder.gep(data, [offset], inbounds=True)) for offset in offsets]
        return context.make_tuple(builder, tuple_type, loads)

    return tuple_type(array, types.intp, width), generate_code


@intrinsic
def prefetch_element(_typing_context: Any, array: Any, position: Any) -> Any:
    """Prefetch `array[position]` into the CPU cache. `position` may be out of bounds."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        # Read access, maximum temporal locality, data cache.
        options = [cgutils.int32_t(option) for option in (0, 3, 1)]
        function_type = ir.FunctionType(
            ir.VoidType(), [argument.type for argument in (address, *options)]
        )
        prefetch = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(prefetch, [address, *options])
        return context.get_dummy_value()

    return types.void(array, types.intp), generate_code
