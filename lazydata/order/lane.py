"""What a stage runs in: a lane, and the runtime that all lanes of one iterator share."""

import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.cache import Cache
from lazydata.base.errors import BadData, Closed, LazyDataError, RowError
from lazydata.base.rng import derive
from lazydata.base.rows import Reader, Source
from lazydata.base.values.sizes import NUMBER_BYTES, TOKEN_BYTES, item_bytes
from lazydata.order.budget import Shapes
from lazydata.order.chunk import BLOCK, DOCUMENTS, FILE, KEPT, MEMBERS, ROW, SOURCE, Chunk
from lazydata.order.deal.parts import DealOptions
from lazydata.order.deal.past import Files, Past
from lazydata.order.notes import NOTE
from lazydata.order.versions import Order


@dataclass(kw_only=True)
class Runtime:
    """A plan at work in one process: its open sources, and the only maker of lanes. `Job.open` makes one."""

    sources: dict[str, Source]
    session: Any
    order: Order
    lane_count: int
    consumers: int
    key: int
    epochs: int | None
    shapes: Callable[[Chunk], Shapes]
    """Tells the room that the plan's items take in a batch."""
    threads: int = 1
    """The number of threads that run its lanes."""
    open_lanes: int = 1
    """The number of lanes that may be part way through their reading at once."""
    drop_last: bool = False
    tracer: Callable[..., None] | None = None
    """Is told of all that a task builds, and makes packed items list their MEMBERS."""
    marks_places: bool = False
    """Whether origins also tell where a row was dealt, and what part of it an item holds. It needs a tracer."""
    pasts: Mapping[str, Past] = field(default_factory=dict)
    """For each source of a changed run, the deals of the epochs that had begun."""
    needs_checks: bool = False
    """Whether a cursor that is part way through some items must have a check of them."""
    replaced_columns: Mapping[str, tuple[str, ...] | None] = field(default_factory=dict)
    """The columns to read from some sources, by their paths, in place of those that are asked for."""

    def __post_init__(self) -> None:
        self.numbers = {path: number for number, path in enumerate(self.sources)}
        self.computed = Cache()  # What the first lane to need it works out for all.
        self.deals = Cache(64 << 20)  # The same, for what is outdated as the lanes go on.
        self.group_rows = Cache(192 << 20)  # The long rows that groups of lanes share.
        self.warnings: dict[str, str] = {}
        self.half_used: dict[int, tuple[int, ...]] = {}  # Where the unused spans of such a row start and stop.
        self._readers: dict[int, Reader] = {}
        self._counts: dict[int, Counter[str]] = {}
        self._stopped = threading.Event()

    def lane(self, index: int) -> "Lane":
        counts = self._counts.setdefault(index, Counter())
        return Lane(self, Seat(index, self.lane_count, self.key, self.epochs, self.pasts), counts=counts)

    def sample_lane(self, path: str) -> "Lane":
        """Return a lane that has all the rows under `path`, to look at the first. Its reading is not counted."""
        return Lane(self, Seat(0, 1, key=0, epochs=1), path=path)

    def reader(self, path: str, columns: tuple[str, ...] | None) -> Reader:
        reader = self.computed.load((path, columns), lambda: self.sources[path].open(self.session, columns))
        self._readers[self.numbers[path]] = reader
        return reader

    def reader_of(self, files: Files, path: str, columns: tuple[str, ...] | None) -> Reader:
        """Return a reader of only some of a source's files."""
        source = self.sources[path]
        return self.computed.load(
            (path, columns, files), lambda: source.only(files.numbers()).open(self.session, columns)
        )

    def warn(self, topic: str, message: str) -> None:
        """Give a warning once for each topic. Whoever traces a run shows `warnings` instead."""
        if self.warnings.setdefault(topic, message) is message and not self.tracer:
            warnings.warn(message, stacklevel=2)

    def label(self, path: str) -> str:
        return path or self.sources[path].name

    def locate(self, origin: NDArray[np.uint64]) -> str:
        """Return the source, file and row of an item, for people."""
        number = int(origin[SOURCE])
        place = self._readers[number].locate(int(origin[FILE]), int(origin[BLOCK]), int(origin[ROW]))
        return f"source '{self.label(list(self.sources)[number])}', {place}"

    @contextmanager
    def blaming(self, items: Chunk, step: str) -> Iterator[None]:
        """Turn a fault in working on `items` into an error that names the source, file and row."""
        try:
            yield
        except RowError as error:
            # Other causes, such as a lack of memory or of a package, may be this machine's alone.
            kind = BadData if isinstance(error.__cause__, ValueError | None) else LazyDataError
            raise kind(f"{self.locate(items.origins[error.index])}: {error}") from error.__cause__
        except LazyDataError:
            raise
        except Exception as error:
            place = self.locate(items.origins[0])
            raise LazyDataError(f"{place}: {step} failed with {error!r} in the batch that starts here") from error

    def counts(self) -> Counter[str]:
        """Return the counts of the lanes and of fetching. Each is copied at once, as other threads add to it."""
        total = Counter({f"fetch.{name}": count for name, count in dict(self.session.counts).items()})
        total.update({f"dropped.{name}": count for name, count in dict(self.session.damage).items()})
        for counts in list(self._counts.values()):
            total.update(dict(counts))
        return total

    def close(self) -> None:
        """Make every stage and read raise `Closed`."""
        self._stopped.set()
        self.session.close()
        self.computed.close()
        self.deals.close()
        self.group_rows.close()

    def check(self) -> None:
        if self._stopped.is_set():
            raise Closed("the loader was closed")


def counts_under(prefix: str, counts: Counter[str]) -> dict[str, int]:
    return {name.removeprefix(prefix): int(count) for name, count in counts.items() if name.startswith(prefix)}


@dataclass(frozen=True)
class Seat:
    """Which share of the data a lane is dealt."""

    index: int
    count: int
    """The number of lanes that share the data."""
    key: int
    """The key from which all of the lane's random choices are derived."""
    epochs: int | None
    pasts: Mapping[str, Past] = field(default_factory=dict)
    """For each source of a changed run, the deals of the epochs that had begun."""


class Demand(NamedTuple):
    """What the stages downstream ask of those upstream."""

    columns: tuple[str, ...] | None = None
    """The columns that are read downstream. None stands for all."""
    required: tuple[str, ...] = ()
    """Columns that every source must have, so a mix may not fill them with nulls."""
    measures_required: bool = False
    """Whether only the `required` columns count in an item's size, although all are read."""
    window: int = 0
    """The largest shuffle window downstream; 0 if there is none."""
    share: float = 1.0
    """The fraction of the memory for mixing that the sources upstream may take."""
    piece_bytes: int = 0
    """About the text in one instance, if lanes may share a long row by its instances. Otherwise 0."""
    pads_rows: bool = False
    """Whether the task gives even the shortest of those rows a whole instance."""
    row_steps: tuple[Callable[[Chunk], Chunk], ...] = ()
    """What is done to such a row on its way to the task, in that order. A trial of these counts nothing."""
    task_columns: tuple[str, ...] = ()
    """The columns of such a row that the task reads, by their names after those steps."""

    @property
    def measured(self) -> tuple[str, ...] | None:
        """The columns that count in an item's size, and so decide the order. None stands for all."""
        return self.required if self.measures_required or self.columns is not None else None


@dataclass(frozen=True)
class Lane:
    """One independent copy of the plan, as the stage at `path` sees it."""

    runtime: Runtime
    seat: Seat
    demand: Demand = Demand()
    path: str = ""
    """The names of the mixes' branches that lead to the stage."""
    counts: Counter[str] = field(default_factory=Counter)
    """The counts behind `stats()`."""
    start_others: Callable[[], None] = lambda: None
    """Has the lanes of the same thread begin, while blocks that they share with this one are still in memory."""

    @property
    def order(self) -> Order:
        return self.runtime.order

    def asking(self, **demand: Any) -> "Lane":
        """Return the lane with these fields of its `Demand` replaced."""
        return replace(self, demand=self.demand._replace(**demand))

    def seated(self, **seat: Any) -> "Lane":
        """Return the lane with these fields of its `Seat` replaced."""
        return replace(self, seat=replace(self.seat, **seat))

    def deal_options(self, epoch: int) -> DealOptions:
        key = derive(self.seat.key, "deal") if self.demand.window else None
        return DealOptions(self.seat.index, self.seat.count, epoch, key, self.demand.share, self.runtime.deals)

    def measured_names(self, items: pa.RecordBatch) -> list[str]:
        """Return the columns of `items` that decide the order. Kept columns and notes are not among them."""
        names = (name for name in items.schema.names if not name.startswith((KEPT, MEMBERS, NOTE)))
        measured = self.demand.measured
        return [name for name in names if measured is None or name in measured]

    def sizes(self, items: pa.RecordBatch, *, built: bool = False) -> NDArray[np.int64]:
        """Return the bytes that each item counts for. A packed sequence counts as if it had a position for each id."""
        names = ["input_ids" if name == DOCUMENTS else name for name in self.measured_names(items)]
        return item_bytes(items, names, TOKEN_BYTES if built else NUMBER_BYTES)

    def count_by_source(self, name: str, sources: NDArray[np.intp]) -> None:
        self.counts.update({f"{name}.{number}": n for number, n in enumerate(np.bincount(sources).tolist()) if n})

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        """Count the thread's CPU time for `stage`, and apart from that the time for which it was blocked."""
        started, cpu_started = time.perf_counter_ns(), time.thread_time_ns()
        yield
        worked = time.thread_time_ns() - cpu_started
        self.counts[f"nanoseconds.{stage}"] += worked
        self.counts[f"blocked.{stage}"] += max(time.perf_counter_ns() - started - worked, 0)
