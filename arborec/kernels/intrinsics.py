"""Machine operations for compiled loops, which Numba's own language lacks."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

CACHE_LINE = 64
# Typed as Any, because Numba supplies the first argument.
_operation: Any = intrinsic(prefer_literal=True)


@_operation
def allocate_on_stack(typing: Any, like: Any, count: Any) -> Any:
    """A pointer to a constant `count` of numbers like those of an array. They can be registers."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_data_type(like.dtype), count.literal_value)

    return types.CPointer(like.dtype)(like, count), generate_code


@_operation
def prefetch(typing: Any, address: Any) -> Any:
    """Start to load an address into the cache. It is a hint, so no address is a fault."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        word, pointer = cgutils.int32_t, cgutils.voidptr_t
        function_type = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        to_read, keep_near, is_data = word(0), word(3), word(1)
        builder.call(
            builder.module.declare_intrinsic("llvm.prefetch", [pointer], function_type),
            [builder.inttoptr(arguments[0], pointer), to_read, keep_near, is_data],
        )

    return types.none(types.uintp), generate_code


@_operation
def add_scaled(typing: Any, total: Any, scale: Any, address: Any, count: Any) -> Any:
    """`total += scale · row`, for a row of a constant `count` of numbers at an address.

    The vector operations are spelled out. LLVM would unroll a short loop of constant length
    before it looks for loops to vectorise, and so leave it scalar.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        scalar_type = context.get_data_type(total.dtype)
        size, first = context.get_abi_sizeof(scalar_type), 0
        rows = arguments[0], builder.inttoptr(arguments[2], scalar_type.as_pointer())
        while remaining := count.literal_value - first:
            lanes = 1 << remaining.bit_length() - 1  # only powers of two stay in registers
            vector, word = ir.VectorType(scalar_type, lanes), cgutils.int32_t
            target, source = (
                builder.bitcast(builder.gep(row, [word(first)]), vector.as_pointer())
                for row in rows
            )
            one_lane = builder.insert_element(vector(None), arguments[1], word(0))
            scales = builder.shuffle_vector(one_lane, one_lane, ir.VectorType(word, lanes)(None))
            term = builder.fmul(scales, builder.load(source, align=size), flags=["contract"])
            added = builder.fadd(builder.load(target, align=size), term, flags=["contract"])
            builder.store(added, target, align=size)
            first += lanes

    return types.none(total, total.dtype, types.intp, count), generate_code
