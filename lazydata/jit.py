"""How kernels are compiled: cached on disk, free of the GIL, announced once, and never across a fork."""

import logging
import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core import event
from numba.core.compiler_lock import global_compiler_lock

_Function = TypeVar("_Function", bound=Callable[..., Any])


def kernel(function: _Function) -> _Function:
    """Compile `function` on its first call.

    Numba's cache notices changes to the kernel's own file only: after editing a kernel that other files call,
    delete the `__pycache__` folders.
    """
    return cast(_Function, numba.njit(nogil=True, cache=True, error_model="numpy")(function))


class _Announcer(event.Listener):
    """Explains the pause of a first-ever run. Loading from the cache raises no event."""

    announced = False

    def on_start(self, started: Any) -> None:
        if not self.announced and started.data["dispatcher"].py_func.__module__.startswith("lazydata."):
            self.announced = True
            logging.getLogger("lazydata").warning("lazydata: compiling kernels; later runs load them from a cache")

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _Announcer())

if hasattr(os, "register_at_fork"):
    # A child forked while another thread compiles would inherit a lock that nobody releases.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )
