"""Swaps the kernels' raw pointers for ones that know their length, since Numba's bounds checks cover only arrays."""

import operator
import sys

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from lazydata.base import machine

# The rest touch eight.
BYTES_TOUCHED = {"find64": 64, "reach64": 64, "least16": 64, "load32": 32, "store32": 32, "prefetch": None}
BYTES_TOUCHED |= {"acquire": 4, "release": 4}


class Bounded(types.Type):
    def __init__(self, dtype):
        self.dtype = dtype
        super().__init__(f"Bounded({dtype})")


@register_model(Bounded)
class BoundedModel(models.StructModel):
    def __init__(self, manager, kind):
        super().__init__(manager, kind, [("data", types.CPointer(kind.dtype)), ("length", types.intp)])


def address(context, builder, signature, values, size=1):
    """That of `pointer[index]`, after a check that `size` bytes from there lie inside. Negative indices fail too."""
    data, length = cgutils.unpack_tuple(builder, values[0], 2)
    index = context.cast(builder, values[1], signature.args[1], types.intp)
    if size is not None:
        last = (size - 1) * 8 // signature.args[0].dtype.bitwidth
        inside = builder.and_(
            builder.icmp_unsigned("<", index, length),
            builder.icmp_unsigned("<", builder.add(index, index.type(last)), length),
        )
        with cgutils.if_unlikely(builder, builder.not_(inside)):
            context.call_conv.return_user_exc(builder, IndexError, ("pointer out of bounds",))
    return builder.gep(data, [index])


@type_callable(operator.getitem)
def type_read(_):
    return lambda pointer, index: pointer.dtype if isinstance(pointer, Bounded) else None


@type_callable(operator.setitem)
def type_write(_):
    return lambda pointer, index, value: types.none if isinstance(pointer, Bounded) else None


@lower_builtin(operator.getitem, Bounded, types.Integer)
def read(context, builder, signature, values):
    return builder.load(address(context, builder, signature, values))


@lower_builtin(operator.setitem, Bounded, types.Integer, types.Any)
def write(context, builder, signature, values):
    value = context.cast(builder, values[2], signature.args[2], signature.args[0].dtype)
    builder.store(value, address(context, builder, signature, values))
    return context.get_dummy_value()


@intrinsic
def pointers(_, group):
    kinds = [Bounded(kind.dtype) if isinstance(kind, types.Array) else kind for kind in group]
    result = types.BaseTuple.from_types(kinds, getattr(group, "instance_class", None))

    def generate(context, builder, signature, values):
        items = cgutils.unpack_tuple(builder, values[0])
        for place, kind in enumerate(group):
            if isinstance(kind, types.Array):
                array = context.make_array(kind)(context, builder, items[place])
                items[place] = cgutils.make_anonymous_struct(builder, [array.data, array.nitems])
        return context.make_tuple(builder, result, items)

    return result(group), generate


def operation(result, arguments, build):
    size = BYTES_TOUCHED.get(build.__qualname__.partition(".")[0], 8)

    def generate(context, builder, signature, values):
        value = build(builder, address(context, builder, signature, values, size), *values[2:])
        return context.get_dummy_value() if result is types.none else value

    return result(arguments[0], *map(machine._widened, arguments[1:])), generate


def install():
    """Call before any kernel is compiled, in a process whose NUMBA_CACHE_DIR no ordinary run uses."""
    machine._operation = operation
    for name, module in sys.modules.items():
        if name.startswith("lazydata.") and "pointers" in vars(module):
            module.pointers = pointers
