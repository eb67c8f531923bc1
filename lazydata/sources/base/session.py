"""What all the readers of one running iterator share: a memory budget, threads and connections."""

import contextlib
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar
from weakref import WeakSet

from lazydata.base.cache import Cache
from lazydata.base.errors import Closed, whole_number
from lazydata.base.rows import BlockSizes

T = TypeVar("T")
KB, MB = 1 << 10, 1 << 20
THREAD_NAME = "lazydata-read"
_READ_AHEAD_THREADS = 32
_READ_AHEAD_BACKLOG = 4096
_FIRST_READ_AHEAD_BYTES = 256 * KB
_JOIN_SECONDS = 1.0
_MOST_OPEN_FILES = 400  # A process may usually have 1,024.
_SHARED_STREAMS = 64  # About the most that the lanes of a process read side by side.
_MANY_OPEN_BLOCKS = 64


def _clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))


class Session:
    """The caches, threads and connections that readers share. Create a session in the process that uses it.

    `open_blocks` is how many blocks will be read at once.

    If `interleaved`, each of those stands for up to some dozens that are read side by side. A `hurried` one is asked
    for the places of many rows, and may name them roughly.
    """

    def __init__(
        self,
        *,
        open_blocks: int = 1,
        block_sizes: BlockSizes = BlockSizes(),
        interleaved: bool = False,
        hurried: bool = False,
    ) -> None:
        self.block_sizes = block_sizes
        self.interleaved = interleaved
        self.hurried = hurried
        open_blocks = whole_number("open_blocks", open_blocks)
        fetch_budget = _clamp(open_blocks * 32 * MB, (128 if interleaved else 64) * MB, 256 * MB)
        self.batch_bytes = _clamp(256 * MB // open_blocks, 32 * KB, MB // 2 if interleaved else MB)
        self.request_bytes = _clamp(fetch_budget // (8 * open_blocks), 256 * KB, MB // 2 if interleaved else 2 * MB)
        # Each open block has bytes fetched ahead twice over: its own, and those of the blocks after it.
        self._max_read_ahead = fetch_budget * 2 // (5 * open_blocks)
        self._open_blocks = open_blocks
        self.streams: WeakSet[object] = WeakSet()
        """The remote files that are open."""
        self._bytes_used = 0
        self.parsing = threading.Semaphore(2)
        """Held while a footer is parsed, which takes many times its size for a moment."""
        self.requesting = threading.Lock()
        """Held while ranges are noted as requested, since lanes that share blocks want the same ones at once."""
        self.block_files = Cache(192 * MB)
        # Apart from what has been read, which would push out the bytes of a slow source before their turn.
        self.unread = Cache(fetch_budget)
        self.fetched = Cache(fetch_budget // 2)
        # In a mix of hundreds of sources, the first lane leaves a block of each here for the lanes that share it.
        batch_budget = min(open_blocks, 8) * (48 if interleaved else 32) * MB
        self.batches = Cache(_clamp(open_blocks * MB // 2, batch_budget, 1024 * MB))
        self.most_joined_batches = _clamp(batch_budget // (2 * _SHARED_STREAMS * self.batch_bytes), 1, 4)
        """How many batches of a shared block wait as one. Each stream has such a group waiting, and all must fit."""
        # Blocks are read in turn, so if one decoder is evicted then all are, and each starts again at its first byte.
        decoder_budget = _clamp(open_blocks * 16 * MB, 1280 * MB, 4096 * MB)
        self.decoders = Cache(decoder_budget)
        self.keeps_files_open = open_blocks <= _MANY_OPEN_BLOCKS
        """Whether a local file stays open between reads, which is a little quicker."""
        self.least_decoder_bytes = decoder_budget // _MOST_OPEN_FILES if self.keeps_files_open else 0
        """The least that a paused decoder is charged, which bounds the number of open files."""
        self.counts: Counter[str] = Counter(bytes_fetched=0, requests=0, retries=0)
        self.damage: Counter[str] = Counter()
        self._damaged_places: set[int] = set()
        self._closed = False
        self._changed = threading.Condition()
        self._threads: list[threading.Thread] = []
        self._backlog: deque[Callable[[], object]] = deque()
        self._reading_ahead = 0
        self._failing = 0
        self._http: Any = None

    def check(self) -> None:
        """Raise `Closed` if the session has been closed."""
        if self._closed:
            raise Closed("the loader was closed; iterate over it again to read on")

    def count(self, name: str, amount: int = 1) -> None:
        with self._changed:
            self.counts[name] += amount

    def note_damage(self, place: int, counts: Mapping[str, int]) -> bool:
        """Add the `counts` of what a damaged place has lost, unless it was met before. Returns whether it is new."""
        with self._changed:
            if is_new := place not in self._damaged_places:
                self._damaged_places.add(place)
                self.damage.update({f"damaged_{lost}": count for lost, count in counts.items() if count})
            return is_new

    @property
    def read_ahead_bytes(self) -> int:
        """How far to fetch ahead of a block. It grows with what was read, so the first batch waits for little else."""
        return min(_FIRST_READ_AHEAD_BYTES + 2 * self._bytes_used // self._open_blocks, self._max_read_ahead)

    @property
    def stream_ahead_bytes(self) -> int:
        """How far to fetch ahead within one of `streams`.

        The streams share the room of `open_blocks`, but each can have a request out.
        """
        shared = self.read_ahead_bytes * self._open_blocks // max(len(self.streams), 1)
        return min(self.read_ahead_bytes, max(shared, self.request_bytes * 3 // 2))

    def note_use(self, size: int) -> None:
        """Count `size` fetched bytes as read, which lets `read_ahead_bytes` grow."""
        with self._changed:
            self._bytes_used += size

    @contextlib.contextmanager
    def incident(self) -> Iterator[bool]:
        """Mark a request as failing, and yield whether it is the first, as overlapping failures are one incident."""
        with self._changed:
            self._failing += 1
            is_first = self._failing == 1
        try:
            yield is_first
        finally:
            with self._changed:
                self._failing -= 1

    def sleep(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed, seconds)
        self.check()

    def client(self, connect: Callable[["Session"], T]) -> T:
        """Return the session's one HTTP client, which `connect` makes.

        `close` calls its `interrupt`, then its `close`.
        """
        with self._changed:
            self.check()
            self._http = self._http or connect(self)
            return self._http

    def call(self, work: Callable[[], T]) -> T:
        """Do `work`, which may block for long, so that closing the session ends the wait for it."""
        outcome: Future[T] = Future()

        def attempt() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)
            with self._changed:
                self._changed.notify_all()

        with self._changed:
            self.check()
            self._start_thread(attempt)
            self._changed.wait_for(lambda: self._closed or outcome.done())
        self.check()
        return outcome.result()

    def read_ahead(self, work: Callable[[], object]) -> bool:
        """Queue `work` for the background, and return whether it was taken.

        A failure is dropped: the read that needs the data will meet it.
        """
        with self._changed:
            if self._closed or len(self._backlog) >= _READ_AHEAD_BACKLOG:
                return False
            self._backlog.append(work)
            if self._reading_ahead < _READ_AHEAD_THREADS:
                self._reading_ahead += 1
                self._start_thread(self._work_off_backlog)
            return True

    def close(self) -> None:
        """Make every read raise `Closed`, and release threads, sockets, files and memory."""
        with self._changed:
            self._closed = True
            self._backlog.clear()
            self._changed.notify_all()
        if self._http:
            self._http.interrupt()
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))
        if self._http:
            self._http.close()
        for cache in self.decoders, self.batches, self.unread, self.fetched, self.block_files:
            cache.close()

    def _start_thread(self, target: Callable[[], None]) -> None:
        thread = threading.Thread(target=target, name=THREAD_NAME, daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def _work_off_backlog(self) -> None:
        while True:
            with self._changed:
                if not self._backlog:
                    self._reading_ahead -= 1
                    return
                work = self._backlog.popleft()
            with contextlib.suppress(Exception):
                work()
