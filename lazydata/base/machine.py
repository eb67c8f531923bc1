"""Machine operations that Numba lacks: raw pointers, wide loads, prefetching and atomics.

Inner loops take pointers because an array costs two atomic reference counts per call and a sign check per index.
Nothing here checks bounds, and the caller keeps the arrays alive.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_jitable, register_model
from numpy.typing import NDArray

Pointer = Any
_Function = TypeVar("_Function", bound=Callable[..., Any])
_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)

SCATTER = 0x2545F4914F6CDD1D  # An odd multiplier for hashing; the high bits of a product are the well mixed ones.
_SALTS = [0x5851F42D, 0x4C957F2D, 0x14057B7E, 0x7767814F, 0x2F72B421, 0x5A3E8C17, 0x6B43A9B5, 0x3C6EF372]


def helper(function: _Function) -> _Function:
    """Compile `function` into the kernels that call it, without the cost of a Python entry point."""
    return cast(_Function, register_jitable(forceinline=True, no_cfunc_wrapper=True, error_model="numpy")(function))


def table_of_zeros(size: int) -> NDArray[np.int64]:
    """Return zeros that lie on huge pages where NumPy can get them.

    That spares random reads a walk of the page tables.
    """
    page = 2 << 20
    memory = np.zeros(size + page // 4, np.int64)
    return memory[-memory.ctypes.data % page // 8 :][:size]


def _widened(kind: Any) -> Any:
    return kind if kind == _BLOCK else types.int64


def _operation(result: Any, arguments: tuple[Any, ...], build: Callable[..., Any]) -> tuple[Any, Any]:
    """Return the signature and generator that `intrinsic` wants, for an int64 operation on `pointer[index]`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = build(builder, builder.gep(values[0], [values[1]]), *values[2:])
        return context.get_dummy_value() if result is types.none else value

    return result(arguments[0], *map(_widened, arguments[1:])), generate


@intrinsic
def pointers(_: Any, group: Any) -> Any:
    """Return the same tuple, with each array replaced by a pointer to its first item."""
    assert all(kind.layout == "C" for kind in group if isinstance(kind, types.Array)), "a pointer has no strides"
    kinds = [types.CPointer(kind.dtype) if isinstance(kind, types.Array) else kind for kind in group]
    result = types.BaseTuple.from_types(kinds, getattr(group, "instance_class", None))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        items = [
            context.make_array(kind)(context, builder, item).data if isinstance(kind, types.Array) else item
            for kind, item in zip(group, cgutils.unpack_tuple(builder, values[0]), strict=True)
        ]
        return context.make_tuple(builder, result, items)

    return result(group), generate


@intrinsic
def load_at(_: Any, address: Any) -> Any:
    """Return the int64 at an address."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(builder.inttoptr(values[0], _I64.as_pointer()), align=1)

    return types.int64(types.int64), generate


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, size: Any) -> Any:
    """Copy `size` bytes from the address `source` to the address `target`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        target, source = (builder.inttoptr(address, _I8.as_pointer()) for address in values[:2])
        cgutils.raw_memcpy(builder, target, source, values[2], 1)
        return context.get_dummy_value()

    return types.none(types.int64, types.int64, types.int64), generate


@intrinsic
def load8(_: Any, pointer: Any, index: Any) -> Any:
    """Return the eight bytes at `pointer[index]`, aligned or not."""

    def build(builder: Any, address: Any) -> Any:
        return builder.load(builder.bitcast(address, _I64.as_pointer()), align=1)

    return _operation(types.int64, (pointer, index), build)


def _broadcast_byte(builder: Any, byte: Any) -> Any:
    one = builder.insert_element(_V32(None), builder.trunc(byte, _I8), _I32(0))
    return builder.shuffle_vector(one, one, ir.VectorType(_I32, 32)(None))


def _compare64(builder: Any, relation: str, address: Any, byte: Any) -> Any:
    """Emit the comparison of 64 bytes with `byte`, which gives one bit for each.

    It goes in two halves, since LLVM makes slow code of 64 truth values unless a register holds them all.
    """
    halves, wanted, bits = builder.bitcast(address, _V32.as_pointer()), _broadcast_byte(builder, byte), []
    for half in 0, 1:
        matches = builder.icmp_unsigned(relation, builder.load(builder.gep(halves, [_I64(half)]), align=1), wanted)
        bits.append(builder.zext(builder.bitcast(matches, _I32), _I64))
    return builder.or_(bits[0], builder.shl(bits[1], _I64(32)))


@intrinsic
def find64(_: Any, pointer: Any, index: Any, byte: Any) -> Any:
    """Return one bit for each of the 64 bytes from `pointer[index]` on, set where it equals `byte`."""
    return _operation(types.int64, (pointer, index, byte), lambda builder, *rest: _compare64(builder, "==", *rest))


@intrinsic
def reach64(_: Any, pointer: Any, index: Any, byte: Any) -> Any:
    """Return one bit for each of the 64 bytes from `pointer[index]` on, set where it is at least `byte`."""
    return _operation(types.int64, (pointer, index, byte), lambda builder, *rest: _compare64(builder, ">=", *rest))


class _Block(types.Type):
    """32 bytes in a vector register."""


_BLOCK, _V32 = _Block("Block"), ir.VectorType(_I8, 32)
register_model(_Block)(lambda manager, kind: models.PrimitiveModel(manager, kind, _V32))


@intrinsic
def load32(_: Any, pointer: Any, index: Any) -> Any:
    def build(builder: Any, address: Any) -> Any:
        return builder.load(builder.bitcast(address, _V32.as_pointer()), align=1)

    return _operation(_BLOCK, (pointer, index), build)


@intrinsic
def store32(_: Any, pointer: Any, index: Any, block: Any) -> Any:
    def build(builder: Any, address: Any, block: Any) -> Any:
        builder.store(block, builder.bitcast(address, _V32.as_pointer()), align=1)

    return _operation(types.none, (pointer, index, block), build)


@intrinsic
def differences(_: Any, left: Any, right: Any) -> Any:
    """Return one bit for each of the 32 bytes of two blocks, set where they differ."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.zext(builder.bitcast(builder.icmp_unsigned("!=", *values), _I32), _I64)

    return types.int64(_BLOCK, _BLOCK), generate


@intrinsic
def digest32(_: Any, block: Any, size: Any) -> Any:
    """Return a sum of products of the first `size` bytes of a block, which any change to them is likely to change."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        halves, wholes = ir.VectorType(_I32, 8), ir.VectorType(_I64, 4)
        is_inside = builder.icmp_signed("<", _V32(list(range(32))), _broadcast_byte(builder, values[1]))
        kept = builder.bitcast(builder.select(is_inside, values[0], _V32(None)), halves)
        pairs = builder.bitcast(builder.add(kept, halves(_SALTS)), wholes)
        low, high = builder.and_(pairs, wholes([0xFFFFFFFF] * 4)), builder.lshr(pairs, wholes([32] * 4))
        return _reduce_vector(builder, "add.v4i64", builder.mul(low, high))

    return types.int64(_BLOCK, types.int64), generate


@intrinsic
def least16(_: Any, pointer: Any, index: Any) -> Any:
    """Return the least of the 16 int32 from `pointer[index]` on."""

    def build(builder: Any, address: Any) -> Any:
        row = builder.load(builder.bitcast(address, ir.VectorType(_I32, 16).as_pointer()), align=4)
        return builder.sext(_reduce_vector(builder, "smin.v16i32", row), _I64)

    return _operation(types.int64, (pointer, index), build)


def _reduce_vector(builder: Any, name: str, row: Any) -> Any:
    kind = ir.FunctionType(row.type.element, [row.type])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.vector.reduce.{name}"), [row])


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    """Return the index of the lowest bit that is set."""
    return types.int64(types.int64), lambda _, builder, __, values: builder.cttz(values[0], cgutils.false_bit)


@intrinsic
def settled(_: Any, bits: Any) -> Any:
    """Return the same bits, hidden from LLVM, which makes very slow code of many `find64` in one expression."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.asm(ir.FunctionType(_I64, [_I64]), "", "=r,0", values, False)

    return types.int64(types.int64), generate


@intrinsic
def count_bits(_: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda _, builder, __, values: builder.ctpop(values[0])


@intrinsic
def fold(_: Any, left: Any, right: Any) -> Any:
    """Return the two halves of a 128-bit product, xored: every bit of it depends on every bit of both factors."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(*(builder.zext(value, wide) for value in values))
        return builder.xor(builder.trunc(product, _I64), builder.trunc(builder.lshr(product, wide(64)), _I64))

    return types.int64(types.int64, types.int64), generate


@intrinsic
def choose(_: Any, condition: Any, yes: Any, no: Any) -> Any:
    """Return `yes if condition else no` for two int64 or two float64, without a branch."""
    kind = types.float64 if isinstance(yes, types.Float) else types.int64

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        chosen = builder.select(*values)
        chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
        return chosen

    return kind(types.boolean, kind, kind), generate


@intrinsic
def prefetch(_: Any, pointer: Any, index: Any) -> Any:
    def build(builder: Any, address: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [_I8.as_pointer(), _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.bitcast(address, _I8.as_pointer()), _I32(0), _I32(3), _I32(1)])

    return _operation(types.none, (pointer, index), build)


@intrinsic
def acquire(_: Any, pointer: Any, index: Any) -> Any:
    """Read a uint32, and with it all that the thread which released it wrote before."""

    def build(builder: Any, address: Any) -> Any:
        return builder.zext(builder.load_atomic(address, "acquire", 4), _I64)

    return _operation(types.int64, (pointer, index), build)


@intrinsic
def release(_: Any, pointer: Any, index: Any, value: Any) -> Any:
    """Write a uint32, so that a thread which `acquire`s it also sees all that this thread wrote before."""

    def build(builder: Any, address: Any, value: Any) -> Any:
        builder.store_atomic(builder.trunc(value, _I32), address, "release", 4)

    return _operation(types.none, (pointer, index, value), build)


@intrinsic
def fetch_add(_: Any, pointer: Any, index: Any, amount: Any) -> Any:
    """Add `amount` to `pointer[index]` atomically, and return the value from before."""

    def build(builder: Any, address: Any, amount: Any) -> Any:
        return builder.atomic_rmw("add", address, amount, "monotonic")

    return _operation(types.int64, (pointer, index, amount), build)
