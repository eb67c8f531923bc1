"""Running a kernel's own source as Python at first, so that a new process need not wait for the compiler.

That suits only kernels that give the same results in Python. They may use no machine operations but `pointers` and
`choose`, and must read integers of fewer than 64 bits through pointers if they calculate with them.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import FunctionType
from typing import Any, TypeVar, cast

import numba
import numpy as np

from lazydata.base.machine import choose, pointers

_Function = TypeVar("_Function", bound=Callable[..., Any])

_PYTHON_SECONDS = 0.2  # The CPU time after which a kernel is compiled. Loading one from the cache costs about as much.
_WAIT_SECONDS = 0.2  # Calls that came in quick succession would otherwise keep the GIL from the compiler.
_MOST_VALUES = 1 << 20  # With more in its arrays, a single call in Python takes longer than it can save.


def _memory_views(group: tuple[Any, ...]) -> tuple[Any, ...]:
    """Do as `pointers` does. A view gives Python's integers, which do not wrap at 8 bits as NumPy's would."""
    return tuple(item.data if isinstance(item, np.ndarray) else item for item in group)


_OPERATIONS = {id(pointers): _memory_views, id(choose): lambda condition, yes, no: yes if condition else no}


@cache
def deferred(kernel: _Function) -> _Function:
    """Return a function that does what `kernel` does, and has it compiled only once that is worth the cost."""
    return cast(_Function, _Deferred(kernel))


class _Deferred:
    """A kernel that runs as Python until a background thread, or any other caller, has compiled it."""

    def __init__(self, kernel: Any) -> None:
        self._kernel, self._function = kernel, _as_python(kernel)
        self._seconds = 0.0
        self._compiler: threading.Thread | None = None

    def __call__(self, *arguments: Any) -> Any:
        if self._kernel.overloads:
            return self._kernel(*arguments)
        is_large = sum(argument.size for argument in arguments if isinstance(argument, np.ndarray)) > _MOST_VALUES
        if is_large or self._seconds > _PYTHON_SECONDS:
            compiler = self._compiler or self._start_compiler(arguments)
            compiler.join(None if is_large else _WAIT_SECONDS)
            if not compiler.is_alive():
                return self._kernel(*arguments)
        start = time.thread_time()
        with np.errstate(over="ignore"):  # Random numbers rely on uint64 wrapping around.
            result = self._function(*arguments)
        self._seconds += time.thread_time() - start
        return result

    def _start_compiler(self, arguments: tuple[Any, ...]) -> threading.Thread:
        """Start to compile for these arguments. If two threads do so at once, Numba still compiles only once."""
        signature = tuple(map(numba.typeof, arguments))

        def compile_kernel() -> None:
            with suppress(Exception):  # The next call of the kernel meets the same error, and raises it to its caller.
                self._kernel.compile(signature)

        # It is no daemon, since a process that exits while LLVM is at work may crash.
        compiler = threading.Thread(target=compile_kernel, name="lazydata-compile", daemon=False)
        compiler.start()
        self._compiler = compiler
        return compiler


def _as_python(value: Any) -> Any:
    """Return what stands in Python for a kernel, or for a helper, machine operation or constant that it names."""
    function = getattr(value, "py_func", value)
    if not isinstance(function, FunctionType):
        return _OPERATIONS.get(id(value), value)
    names = function.__globals__.keys() & function.__code__.co_names
    scope = function.__globals__ | {name: _as_python(function.__globals__[name]) for name in names}
    return FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
