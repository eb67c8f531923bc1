"""How kernels are compiled: cached on disk, free of the GIL, announced once, and never across a fork."""

import hashlib
import logging
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import event
from numba.core.compiler_lock import global_compiler_lock

from lazydata.errors import LazyDataError

_Function = TypeVar("_Function", bound=Callable[..., Any])
_ROOT = Path(__file__).parents[1]
_IMPORT = re.compile(r"^from (lazydata[\w.]*) import \W*(\w+)", re.MULTILINE)


def kernel(function: _Function) -> _Function:
    """Compile `function` on its first call, or load it from the cache."""
    if numba.config.DISABLE_JIT:
        raise LazyDataError("lazydata's kernels cannot run as Python; unset NUMBA_DISABLE_JIT")
    compile_ = partial(numba.njit, function, nogil=True, error_model="numpy")
    try:
        compiled = compile_(cache=True)
    except RuntimeError:  # Neither the package's folder nor the user's cache folder can be written to.
        _Announcer.message = "lazydata: compiling kernels; set NUMBA_CACHE_DIR to a writable folder to keep them"
        return cast(_Function, compile_())
    # Numba watches only the kernel's own file, and would run stale code after a change to a helper or a constant.
    with suppress(AttributeError):  # This is private to Numba. Without it, only editable installs are at risk.
        index = compiled._cache._cache_file
        # Unlike the stamp, the version is compared before an old entry's types, which may be gone, are looked up.
        index._version, index._source_stamp = f"{numba.__version__} {_source_digest(function.__module__)}", None
    return cast(_Function, compiled)


@cache
def _source_digest(module: str) -> str:
    """Of a module and of all that it imports from this package, however indirectly."""
    sources, waiting = {}, [module]
    while waiting:
        path = _ROOT.joinpath(*waiting.pop().split(".")).with_suffix(".py")
        if path not in sources and path.is_file():
            sources[path] = path.read_text(encoding="utf-8")
            for package, name in _IMPORT.findall(sources[path]):
                waiting += [package, f"{package}.{name}"]
    return hashlib.sha256("".join(sources.values()).encode()).hexdigest()


class _Announcer(event.Listener):
    """Explains the pause of a first-ever run. Loading from the cache raises no event."""

    announced = False
    message = "lazydata: compiling kernels; later runs load them from a cache"

    def on_start(self, started: Any) -> None:
        if not self.announced and started.data["dispatcher"].py_func.__module__.startswith("lazydata."):
            self.announced = True
            logging.getLogger("lazydata").warning(self.message)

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
