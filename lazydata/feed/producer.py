"""The threads that make batches ahead of the training loop, for a local loader and for the service's client."""

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from queue import Empty
from typing import Generic, TypeVar, cast

from prefetch_generator import BackgroundGenerator

from lazydata.base.errors import LazyDataError

_Item = TypeVar("_Item")
_Actions = Sequence[Callable[[], object]]
_Depth = int | Callable[[], int]  # A function is asked again at each item.

# A thread that is stuck in user code is a daemon, and ends by itself once that code returns.
_PATIENCE_SECONDS = 2.0
_ITEM_SECONDS, _LONGEST_NAP_SECONDS = 30e-6, 1e-3  # No item is made faster, so the queue cannot fill during a nap.
QUEUE_BYTES = 24 << 20
LEAST_DEPTH = 2


class Producer:
    """Owns threads, and ends them on `close`, when it is dropped or at exit. They must not refer to it.

    `interrupt` wakes those that wait for data, and `finish` is called once they have ended.
    """

    def __init__(self, *, interrupt: _Actions = (), finish: _Actions = ()) -> None:
        self._queues: list[Prefetcher] = []
        self.close = weakref.finalize(self, _close, interrupt, self._queues, finish, os.getpid())

    def start(self, items: Iterable[_Item], depth: _Depth, size: Callable[[_Item], int]) -> "Prefetcher[_Item]":
        self._queues.append(queue := Prefetcher(items, depth, size))
        return queue

    def stop(self, queue: "Prefetcher[_Item]") -> None:
        queue.close()
        self._queues.remove(queue)


def _close(interrupt: _Actions, queues: "list[Prefetcher]", finish: _Actions, pid: int) -> None:
    if pid == os.getpid():  # A forked child has the objects but not the threads.
        for action in *interrupt, *(queue.close for queue in list(queues)), *finish:
            action()


class Prefetcher(Generic[_Item]):
    """Iterates `items` ahead on a thread, up to `depth` of them or `QUEUE_BYTES` by `size`, and forwards exceptions."""

    def __init__(self, items: Iterable[_Item], depth: _Depth, size: Callable[[_Item], int]) -> None:
        self._stopped = threading.Event()
        self._taken: deque[_Item] = deque()
        self._thread = BackgroundGenerator(_run_ahead(items, depth, size, self._stopped))
        self._thread.name = "lazydata-prefetch"

    def __iter__(self) -> "Prefetcher[_Item]":
        return self

    def __next__(self) -> _Item:
        if self._stopped.is_set():
            raise StopIteration
        if not self._taken:
            if not self._thread.queue.qsize():
                # Waiting on the queue would make the threads trade the GIL at every item, which slows the one at work.
                time.sleep(min(self._thread.queue.maxsize * _ITEM_SECONDS, _LONGEST_NAP_SECONDS))
            # Taking an item wakes the thread, which costs more than all else here, so take several at a time.
            ready = min(self._thread.queue.qsize() - 2, self._thread.queue.maxsize // 4)  # The last two may be ends.
            self._taken.extend([next(self._thread) for _ in range(max(ready, 1))])
        return self._taken.popleft()

    def close(self) -> None:
        self._stopped.set()
        thread, deadline = self._thread, time.monotonic() + _PATIENCE_SECONDS
        while True:
            with suppress(Empty):
                while True:
                    thread.queue.get_nowait()
            if thread is threading.current_thread() or not thread.is_alive() or time.monotonic() > deadline:
                break
            thread.join(0.005)
        thread.queue.maxsize = 0  # No limit, since a thread that was stuck will still put its end marker.
        thread.queue.put((False, StopIteration))  # Wakes a consumer that waits in another thread.


def _run_ahead(
    items: Iterable[_Item], depth: _Depth, size: Callable[[_Item], int], stopped: threading.Event
) -> Iterator[_Item]:
    """Yield `items` on the thread of a `BackgroundGenerator`, and fit the length of its queue to each item."""
    queue = cast(BackgroundGenerator, threading.current_thread()).queue
    with suppress(AttributeError, OSError):
        # On Linux this keeps the thread, when it is woken, from taking the core of the training loop that woke it.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        for item in items:
            if stopped.is_set():
                return
            wanted = depth() if callable(depth) else depth
            queue.maxsize = max(1, min(max(wanted, LEAST_DEPTH), QUEUE_BYTES // (size(item) + 1)))
            yield item
    except Exception:
        if not stopped.is_set():
            raise
    except GeneratorExit:
        raise
    except BaseException as error:  # BackgroundGenerator would turn these into a normal end.
        raise LazyDataError(f"the background thread was ended by {error!r}") from error
