"""The protocol of a stage, the context that it runs in, and the tap that draws items from it."""

import threading
import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from lazydata.errors import Closed, LazyDataError, RowError
from lazydata.order.chunk import BLOCK, FILE, ROW, SOURCE, Chunk, Cursor, is_count, joined
from lazydata.rows import Reader, Source

_Shared = TypeVar("_Shared")


class Stage(ABC):
    """An immutable step of a pipeline. Positions live in the generators that `read` makes."""

    @abstractmethod
    def read(self, lane: "Lane", cursor: Cursor) -> Iterator[Chunk]:
        """The lane's items from `cursor` on, in non-empty chunks."""

    @abstractmethod
    def accepts(self, cursor: Cursor) -> bool:
        """Whether a cursor other than None has the shape that `read` expects."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """The stage's own settings that decide the order, as plain JSON."""

    @abstractmethod
    def inputs(self) -> dict[str, "Stage"]:
        """The stages that feed this one. Only a mix gives them names."""

    def open(self, lane: "Lane", cursor: Cursor) -> "Tap":
        return Tap(self.read(lane, cursor), cursor)

    def walk(self, path: str = "") -> Iterator[tuple[str, "Stage"]]:
        """Every stage up to this one, inputs first, with the names of the mixes' branches that lead to it."""
        for name, stage in self.inputs().items():
            yield from stage.walk(subpath(path, name))
        yield path, self


@dataclass(frozen=True)
class Subdividing(Stage):
    """A stage whose cursor is `[its one input's cursor, an offset into what it makes from there]`."""

    input: Stage

    def accepts(self, cursor: Cursor) -> bool:
        return len(cursor) == 2 and fits(self.input, cursor[0]) and is_count(cursor[1])

    def describe(self) -> dict[str, Any]:
        return {}

    def inputs(self) -> dict[str, Stage]:
        return {"": self.input}


def subpath(path: str, name: str) -> str:
    return f"{path}/{name}" if path and name else path or name


def counts_under(prefix: str, counts: Counter[str]) -> dict[str, int]:
    return {name.removeprefix(prefix): int(count) for name, count in counts.items() if name.startswith(prefix)}


def fits(stage: Stage, cursor: Cursor) -> bool:
    return cursor is None or (isinstance(cursor, list) and stage.accepts(cursor))


class Run:
    """What the lanes of one running iterator share.

    A `tracer` is told of all that a task builds, and makes packed items list their MEMBERS.
    """

    def __init__(self, sources: dict[str, Source], session: Any, *, tracer: Callable[..., None] | None = None) -> None:
        self.tracer = tracer
        self.sources = sources
        self.numbers = {path: number for number, path in enumerate(sources)}
        self.session = session
        self.stopped = threading.Event()
        self._shared: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def once(self, key: Hashable, make: Callable[[], _Shared]) -> _Shared:
        """The result of `make`, which the first lane to ask computes for all."""
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._shared:
                self._shared[key] = make()
            return self._shared[key]

    def reader(self, path: str, columns: tuple[str, ...] | None) -> Reader:
        reader = self.once((path, columns), lambda: self.sources[path].open(self.session, columns))
        self._shared[self.numbers[path]] = reader
        return reader

    def label(self, path: str) -> str:
        return path or self.sources[path].name

    def locate(self, origin: NDArray[np.uint64]) -> str:
        """The source, file and row of an item, for people."""
        number = int(origin[SOURCE])
        place = self._shared[number].locate(int(origin[FILE]), int(origin[BLOCK]), int(origin[ROW]))
        return f"source '{self.label(list(self.sources)[number])}', {place}"

    def blaming(self, items: Chunk, step: str) -> "_Blame":
        """A context that turns a fault in working on `items` into an error that names the source, file and row."""
        return _Blame(self, items, step)

    def counts(self, of_lanes: Iterable[Counter[str]]) -> Counter[str]:
        """The lanes' counts with those of fetching. Each is copied in one step, as other threads may be adding."""
        total = Counter({f"fetch.{name}": count for name, count in dict(self.session.counts).items()})
        total.update({f"dropped.{name}": count for name, count in dict(self.session.damage).items()})
        for counts in of_lanes:
            total.update(dict(counts))
        return total

    def close(self) -> None:
        """Make every stage and read raise `Closed`."""
        self.stopped.set()
        self.session.close()

    def check(self) -> None:
        if self.stopped.is_set():
            raise Closed("the loader was closed")


@dataclass(slots=True)
class _Blame:
    run: Run
    items: Chunk
    step: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, RowError):
            raise LazyDataError(f"{self.run.locate(self.items.origins[error.index])}: {error}") from error.__cause__
        if isinstance(error, Exception) and not isinstance(error, LazyDataError):
            place = self.run.locate(self.items.origins[0])
            raise LazyDataError(f"{place}: {self.step} failed with {error!r} in the batch that starts here") from error


@dataclass(frozen=True)
class Lane:
    """One of `count` independent copies of the pipeline, and what the stages downstream ask of those upstream."""

    run: Run
    index: int
    count: int
    key: int
    epochs: int | None
    path: str = ""
    columns: tuple[str, ...] | None = None
    required: tuple[str, ...] = ()
    """Columns that every source must have, so a mix may not fill them with nulls."""
    shuffled: bool = False
    counts: Counter[str] = field(default_factory=Counter)

    def asking(self, **changes: Any) -> "Lane":
        return replace(self, **changes)

    def timed(self, stage: str) -> "_Timer":
        return _Timer(self.counts, f"nanoseconds.{stage}")


@dataclass(slots=True)
class _Timer:
    counts: Counter[str]
    name: str
    started: int = 0

    def __enter__(self) -> None:
        self.started = time.thread_time_ns()

    def __exit__(self, *error: object) -> None:
        self.counts[self.name] += time.thread_time_ns() - self.started


class Tap:
    """Draws any number of items at a time from a stream of chunks."""

    def __init__(self, chunks: Iterator[Chunk], cursor: Cursor) -> None:
        self._chunks = chunks
        self._waiting: deque[Chunk] = deque()
        self._available = 0
        self.cursor: Callable[[], Cursor] = lambda: cursor
        """Gives the cursor after the last item taken. Each `take` replaces it, so it can be kept for later."""

    def fill(self, count: int) -> int:
        """Read until `count` items wait or the stream ends. Returns how many wait."""
        while self._available < count and (chunk := next(self._chunks, None)) is not None:
            self._waiting.append(chunk)
            self._available += len(chunk)
        return self._available

    def upcoming(self) -> Iterator[Chunk]:
        """Look at the chunks that `take` will draw on, reading more as needed."""
        seen = 0
        while seen < len(self._waiting) or self._available < self.fill(self._available + 1):
            yield self._waiting[seen]
            seen += 1

    def take(self, count: int) -> Chunk | None:
        """The next `count` items; fewer at the end of the stream, and None after it."""
        count = min(count, self.fill(count))
        self._available -= count
        parts = []
        while count:
            part = self._waiting.popleft()
            if len(part) > count:
                self._waiting.appendleft(part.slice(count, len(part)))
                part = part.slice(0, count)
            parts.append(part)
            count -= len(part)
        if not parts:
            return None
        self.cursor = partial(parts[-1].at, len(parts[-1]))
        return joined(parts)
