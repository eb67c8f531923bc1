"""Values that are computed once and shared between threads, within a budget of bytes if one is given."""

import math
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, TypeVar
from weakref import WeakSet

T = TypeVar("T")
_caches: WeakSet["Cache"] = WeakSet()


class Cache:
    """A cache that forgets what was used longest ago. The newest entry stays, even if it alone is over the budget."""

    def __init__(self, max_bytes: float = math.inf) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._forget_threads()
        _caches.add(self)

    def _forget_threads(self) -> None:
        self._loading: dict[Hashable, Future[Any]] = {}
        # Reentrant, because the garbage collector may finish a dropped read while this thread holds the lock.
        self._lock = threading.RLock()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries or key in self._loading

    def get(self, key: Hashable) -> Any:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def pop(self, key: Hashable) -> Any:
        with self._lock:
            value, size = self._entries.pop(key, (None, 0))
            self._bytes -= size
            return value

    def put(self, key: Hashable, value: Any, size: int) -> None:
        with self._lock:
            self.pop(key)
            if self._max_bytes:
                self._entries[key] = value, size
                self._bytes += size
            while self._bytes > self._max_bytes and len(self._entries) > 1:
                self.pop(next(iter(self._entries)))

    def load(self, key: Hashable, compute: Callable[[], T], weigh: Callable[[T], int] = lambda _: 0) -> T:
        """Return the value for `key`. Threads that ask at once share one call of `compute`; a failure is not kept."""
        with self._lock:
            if key in self._entries:
                return self.get(key)
            other_load = self._loading.get(key)
            if other_load is None:
                our_load = self._loading[key] = Future()
        if other_load is not None:
            return other_load.result()
        try:
            value = compute()
            self.put(key, value, weigh(value))
            our_load.set_result(value)
            return value
        except BaseException as error:
            our_load.set_exception(error)
            raise
        finally:
            with self._lock:
                del self._loading[key]

    def close(self) -> None:
        """Drop everything, and keep nothing from now on."""
        with self._lock:
            self._max_bytes = self._bytes = 0
            self._entries = OrderedDict()


def _reset_after_fork() -> None:
    """Reset each cache's locks in a forked child, which would otherwise wait for ever on a thread of its parent."""
    for cache in _caches:
        cache._forget_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
