"""The one place that decides where a lane's batches end, for loaders, the server and peers alike."""

from collections.abc import Callable, Iterator

from lazydata.order.chunk import Chunk, Cursor
from lazydata.order.lane import Lane
from lazydata.order.stage import Stage


class BatchCutter:
    """Cuts a lane's items into batches, from `cursor` on. The first batch lacks the `taken` items given before."""

    def __init__(self, plan: Stage, lane: Lane, cursor: Cursor, batch_size: int, taken: int = 0) -> None:
        self._batcher = plan.open(lane, cursor)
        self._taken = taken % batch_size
        self.batch_size = batch_size
        """The size may be changed between batches, as when a lane passes to another peer."""
        self.room = batch_size
        """The latest batch had room for this many items. It has fewer only at the end of the lane."""

    def __iter__(self) -> Iterator[Chunk]:
        while (batch := self.cut()) is not None:
            yield batch

    @property
    def cursor(self) -> Callable[[], Cursor]:
        """A function that gives the cursor after the latest batch. Later batches do not change what it gives."""
        return self._batcher.cursor

    def start(self) -> None:
        """Read as far as the lane's next item, without taking it."""
        self._batcher.fill(1)

    def cut(self) -> Chunk | None:
        """Return the lane's next batch, or None once the lane is dry."""
        self.room = self.batch_size - self._taken
        self._taken = 0
        return self._batcher.take(self.room)
