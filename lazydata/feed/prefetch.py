"""The hand-off thread: a `BackgroundGenerator` that can be closed and that forwards every exception."""

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from queue import Empty
from typing import Any, Generic, TypeVar

from prefetch_generator import BackgroundGenerator

from lazydata.errors import LazyDataError

_Item = TypeVar("_Item")

# A thread that is stuck in user code is a daemon, and ends by itself once that code returns.
_PATIENCE_SECONDS = 2.0


class Prefetcher(Generic[_Item]):
    """Iterates `items` up to `depth` ahead on a thread, which ends on `close`, on garbage collection or at exit."""

    def __init__(self, items: Iterable[_Item], depth: int) -> None:
        self._stopped = threading.Event()
        self._taken: deque[_Item] = deque()
        # After a stop the thread may still put one item and the end marker, so the queue has room for two.
        self._thread = BackgroundGenerator(_guarded(items, self._stopped), max_prefetch=max(depth, 2))
        self._thread.name = "lazydata-prefetch"
        self.close = weakref.finalize(self, _stop, self._thread, self._stopped, os.getpid())

    def __iter__(self) -> "Prefetcher[_Item]":
        return self

    def __next__(self) -> _Item:
        if self._stopped.is_set():
            raise StopIteration
        if not self._taken:
            # Taking an item wakes the thread, which costs more than all else here, so take several at a time.
            ready = min(self._thread.queue.qsize() - 2, self._thread.queue.maxsize // 4)  # The last two may be ends.
            self._taken.extend([next(self._thread) for _ in range(max(ready, 1))])
        return self._taken.popleft()


def _guarded(items: Iterable[_Item], stopped: threading.Event) -> Iterator[_Item]:
    with suppress(AttributeError, OSError):
        # On Linux this keeps the thread, when it is woken, from taking the core of the training loop that woke it.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        for item in items:
            if stopped.is_set():
                return
            yield item
    except Exception:
        if not stopped.is_set():
            raise
    except GeneratorExit:
        raise
    except BaseException as error:  # BackgroundGenerator would turn these into a normal end.
        raise LazyDataError(f"the background thread was ended by {error!r}") from error


def _stop(thread: Any, stopped: threading.Event, pid: int) -> None:
    if pid != os.getpid():
        return
    stopped.set()
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        with suppress(Empty):
            while True:
                thread.queue.get_nowait()
        if thread is threading.current_thread() or not thread.is_alive() or time.monotonic() > deadline:
            break
        thread.join(0.005)
    thread.queue.put((False, StopIteration))  # Wakes a consumer that waits in another thread.
