"""How kernels are compiled: cached on disk, free of the GIL, announced once, and never across a fork."""

import hashlib
import logging
import os
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from filelock import FileLock
from numba.core import event
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys

from lazydata.base.errors import LazyDataError

_Function = TypeVar("_Function", bound=Callable[..., Any])
_ROOT = Path(__file__).parents[2]
_LOCK_SECONDS = 300
_IMPORT = re.compile(r"^from (lazydata[\w.]*) import \W*(\w+)", re.MULTILINE)


def kernel(function: _Function) -> _Function:
    """Compile `function` on its first call, or load it from the cache."""
    if numba.config.DISABLE_JIT:
        raise LazyDataError("lazydata's kernels cannot run as Python; unset NUMBA_DISABLE_JIT")
    compile_ = partial(numba.njit, function, nogil=True, error_model="numpy", no_cfunc_wrapper=True)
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
        _compile_under_lock(compiled, Path(index._index_path))
    return cast(_Function, compiled)


class _NotCached(Exception):
    """The kernel is not in the disk cache, so it must be compiled under the file lock."""


def _compile_under_lock(compiled: Any, index: Path) -> None:
    """Make processes take turns to compile a kernel.

    One process compiles a kernel, and the others wait to load it. Two writers could mix up its files.
    """
    disk_cache = compiled._cache
    compile_ = compiled.compile
    load = disk_cache._load_overload
    is_writer = False  # Guarded by Numba's own lock.

    def load_or_leave(signature: Any, context: Any) -> Any:
        # Numba would first import all that it can compile, SciPy included. Cached code needs only its runtime.
        rtsys.initialize(context)
        if (overload := load(signature, context)) is None and not is_writer:
            raise _NotCached
        return overload

    @global_compiler_lock
    def compile_once(signature: Any) -> Any:
        nonlocal is_writer
        with suppress(_NotCached):
            return compile_(signature)
        with ExitStack() as lock_stack:
            with suppress(OSError, NotImplementedError):  # Without locks, or after a long wait, it is done anyway.
                lock_stack.enter_context(FileLock(index.with_suffix(".lock"), timeout=_LOCK_SECONDS))
                if (
                    not disk_cache._cache_file._load_index()
                ):  # Numba names a file in the index before it replaces its code.
                    for outdated in index.parent.glob(f"{index.stem}.*.nbc"):
                        outdated.unlink()
            is_writer = True
            try:
                return compile_(signature)
            finally:
                is_writer = False

    disk_cache.load_overload, compiled.compile = load_or_leave, compile_once
    compiled._compilation_chain_init_hook = lambda: None  # It imports every package that extends Numba.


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
