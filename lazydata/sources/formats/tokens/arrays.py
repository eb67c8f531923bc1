"""Flat arrays of numbers in a file, read by range."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from lazydata.sources.base.files import Range
from lazydata.sources.base.session import MB
from lazydata.sources.transport.handle import Handle

ReadRange = Callable[[int, int], np.ndarray]
_SMALL_FILE_BYTES = MB  # Such a file is fetched whole, which spares the requests for its many short ranges.


@dataclass(frozen=True)
class StoredArray:
    """`count` numbers of `dtype`, from byte `offset` of a local or remote file on."""

    handle: Handle
    dtype: np.dtype
    count: int
    offset: int = 0

    def byte_range(self, start: int, stop: int) -> Range:
        return self.offset + start * self.dtype.itemsize, self.offset + stop * self.dtype.itemsize

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return the numbers `start:stop`, read-only."""
        size = self.handle.file.size
        with self.reading([(0, size) if size <= _SMALL_FILE_BYTES else self.byte_range(start, stop)]) as read:
            return read(start, stop)

    def last(self) -> int:
        """Return the last number, or 0 if there is none."""
        return self.read(self.count - 1, self.count).item() if self.count else 0

    @contextmanager
    def reading(self, ranges: Iterable[Range]) -> Iterator[ReadRange]:
        """Yield a function like `read`, for many reads within the bytes `ranges`, which are fetched ahead."""
        with self.handle.open(ranges) as stream:

            def read(start: int, stop: int) -> np.ndarray:
                first, last = self.byte_range(start, stop)
                stream.seek(first)
                if len(data := stream.read(last - first)) < last - first:
                    raise self.handle.file.changed()
                return np.frombuffer(data, self.dtype).astype(self.dtype.newbyteorder("="), copy=False)

            yield read


def head_of(handle: Handle, size: int) -> bytes:
    """Return the first `size` bytes of a file, or all of a shorter one."""
    with handle.open() as stream:
        return bytes(stream.read(min(size, handle.file.size)))
