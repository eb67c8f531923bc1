"""Compiled kernels on disk, in Numba's folders: for each kernel an index, and a file of code for each signature.

Numba trusts these files, and would run damaged machine code. Here each has a checksum, and one that fails it counts as
missing, so it is compiled and written again. A cache that cannot be written only costs time.
"""

import hashlib
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any, ClassVar

import numba
from filelock import FileLock, Timeout
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.runtime import rtsys

_LOCK_SECONDS = 30
_CHECKSUM_BYTES = 32


class KernelCache(FunctionCache):
    """The cache of one kernel, whose entries are valid for one `source_digest`. Numba's compiler lock guards it.

    Of the processes that miss an entry at the same time, one compiles it under a file lock, and the others wait to load
    it. The lock only saves work: writers that do without it can lose an entry, but cannot make a wrong one.
    """

    _is_waiting_useful: ClassVar[bool] = True
    _has_warned: ClassVar[bool] = False

    def __init__(self, function: Callable[..., Any], source_digest: str) -> None:
        super().__init__(function)
        name = self._impl.filename_base
        self._cache_file = _CheckedFiles(self.cache_path, name, f"{numba.__version__} {source_digest}")
        self._lock_path = Path(self.cache_path, f"{name}.lock")
        self._held_lock: Any = None

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Return the compiled kernel, or None if the caller must compile it. Call `unlock` afterwards."""
        # Numba would first import all that it can compile, SciPy included. Cached code needs only its runtime.
        rtsys.initialize(context)
        if (overload := self._load_overload(signature, context)) is not None:
            return overload
        if KernelCache._is_waiting_useful and self._held_lock is None:
            self._lock_or_wait()
        return self._load_overload(signature, context)

    def save_overload(self, signature: Any, overload: Any) -> None:
        try:
            self._save_overload(signature, overload)
        except OSError as error:
            KernelCache._is_waiting_useful = False  # Other processes are not likely to store their kernels either.
            if not KernelCache._has_warned:
                KernelCache._has_warned = True
                logging.getLogger("lazydata").warning(
                    "lazydata: cannot keep compiled kernels in %s (%s); set NUMBA_CACHE_DIR to a writable folder",
                    self.cache_path,
                    error.strerror,
                )

    def unlock(self) -> None:
        """Let the processes go on that wait for this one to compile the kernel."""
        lock, self._held_lock = self._held_lock, None
        if lock is not None:
            with suppress(OSError):
                lock.release()

    def _lock_or_wait(self) -> None:
        """Take the lock if it is free. Otherwise wait for its holder, and go on without it.

        So if the holder has stored nothing, those who waited compile side by side, and not each in turn.
        """
        lock = FileLock(self._lock_path)
        try:
            with suppress(Timeout):
                lock.acquire(timeout=0)
                self._held_lock = lock
                return
            with lock.acquire(timeout=_LOCK_SECONDS):
                pass
        except (OSError, NotImplementedError):  # There are no locks here, or a job that hangs may hold many of them.
            KernelCache._is_waiting_useful = False


class _CheckedFiles(IndexDataCacheFile):
    """The index and the code of one kernel. Each file ends with a checksum, and Numba gets only those that pass it."""

    def __init__(self, folder: str, name: str, version: str) -> None:
        super().__init__(folder, name, source_stamp=None)
        self._version = version

    def load(self, key: Any) -> Any:
        # The index is written first, and by any process, so the file that it names may hold another signature's code.
        return (super().load(key) or {}).get(key)

    def save(self, key: Any, code: Any) -> None:
        super().save(key, {key: code})

    def _load_index(self) -> dict[Any, str]:
        return self._if_sound(self._index_path, super()._load_index)

    def _load_data(self, name: str) -> dict[Any, Any]:
        return self._if_sound(self._data_path(name), partial(super()._load_data, name))

    def _if_sound(self, path: str, load: Callable[[], dict[Any, Any]]) -> dict[Any, Any]:
        """Return what `load` finds in a file, or nothing if the file is missing, damaged or of another version."""
        with suppress(Exception):  # Even a sound file may name a type that is gone, such as a caller's named tuple.
            stored = Path(path).read_bytes()
            if stored[-_CHECKSUM_BYTES:] == self._checksum(path, stored[:-_CHECKSUM_BYTES]):
                return load()
        return {}

    @contextmanager
    def _open_for_write(self, path: str) -> Iterator[BytesIO]:
        yield (content := BytesIO())
        with super()._open_for_write(path) as file:
            file.write(content.getvalue() + self._checksum(path, content.getvalue()))

    def _checksum(self, path: str, content: bytes) -> bytes:
        return hashlib.sha256(f"{self._version} {Path(path).name} ".encode() + content).digest()
