"""How kernels are compiled: cached on disk, free of the GIL, announced once, and never across a fork."""

import hashlib
import logging
import os
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import event
from numba.core.compiler_lock import global_compiler_lock

from lazydata.base.errors import LazyDataError
from lazydata.base.kernel_cache import KernelCache

_Function = TypeVar("_Function", bound=Callable[..., Any])
_ROOT = Path(__file__).parents[2]
_IMPORT = re.compile(r"^from (lazydata[\w.]*) import \W*(\w+)", re.MULTILINE)


def kernel(function: _Function) -> _Function:
    """Compile `function` on its first call, or load it from the cache."""
    if numba.config.DISABLE_JIT:
        raise LazyDataError("lazydata's kernels cannot run as Python; unset NUMBA_DISABLE_JIT")
    compiled = numba.njit(function, nogil=True, error_model="numpy", no_cfunc_wrapper=True)
    try:
        # Numba watches only the kernel's own file, and would run stale code after a change to a helper or a constant.
        disk_cache = KernelCache(function, _source_digest(function.__module__))
    except RuntimeError:  # Neither the package's folder nor the user's cache folder can be written to.
        _Announcer.message = "lazydata: compiling kernels; set NUMBA_CACHE_DIR to a writable folder to keep them"
        return cast(_Function, compiled)
    load_or_compile = compiled.compile

    @global_compiler_lock
    def compile_and_unlock(signature: Any) -> Any:
        try:
            return load_or_compile(signature)
        finally:
            disk_cache.unlock()

    compiled._cache, compiled.compile = disk_cache, compile_and_unlock
    compiled._compilation_chain_init_hook = lambda: None  # It imports every package that extends Numba.
    return cast(_Function, compiled)


@cache
def _source_digest(module: str) -> str:
    """Return a digest of the source of `module` and of all that it imports from lazydata, however indirectly."""
    sources, waiting = {}, [module]
    while waiting:
        path = _ROOT.joinpath(*waiting.pop().split(".")).with_suffix(".py")
        if path not in sources and path.is_file():
            sources[path] = path.read_text(encoding="utf-8")
            for package, name in _IMPORT.findall(sources[path]):
                waiting += [package, f"{package}.{name}"]
    return hashlib.sha256("".join(sources.values()).encode()).hexdigest()


class _Announcer(event.Listener):
    """A listener that explains the pause of a first-ever run. Loading from the cache raises no event."""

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
