"""How a source was dealt in the epochs that had begun when its run was changed. Those end as they began."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

SEGMENT_POOLS = 1 << 24  # The pools of each further segment of an epoch are numbered from the next multiple of this.


class Files(tuple[tuple[int, int], ...]):
    """Some of a source's files, as ranges of their numbers."""

    @classmethod
    def of(cls, numbers: NDArray[np.int64]) -> "Files":
        runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
        return cls((run.item(0), run.item(-1) + 1) for run in runs)

    def numbers(self) -> NDArray[np.int64]:
        return np.concatenate([np.arange(start, stop) for start, stop in self])


class Segment(NamedTuple):
    """Files that are dealt together in the epochs `first:until`, and what their deal rests on."""

    first: int
    until: int
    first_pool: int
    key: int
    share: float
    lanes: int
    files: Files | None = None
    """The segment's files, or None for all files of the source."""
    piece_bytes: int = 0


class Split(NamedTuple):
    """New lane `j` is a child of lane `j mod` the old count, and shares what that had not read with its siblings."""

    lanes: int
    untouched: Sequence[tuple[int, int, int]]
    """For each old lane, the epoch, pool and round from which on it had read nothing."""

    def children(self, parent: int) -> range:
        return range(parent, self.lanes, len(self.untouched))


class Past(NamedTuple):
    """The deals of a source's unfinished epochs, and the splits of its lanes since they began."""

    segments: Sequence[Segment] = ()
    """The segments of one epoch come in the order of their pools."""
    splits: Sequence[Split] = ()

    @property
    def until(self) -> int:
        """The first epoch that is dealt as the run now stands."""
        return max((segment.until for segment in self.segments), default=0)

    def of_epoch(self, epoch: int) -> list[Segment]:
        return [segment for segment in self.segments if segment.first <= epoch < segment.until]

    def segment_at(self, epoch: int, pool: int) -> Segment:
        return [segment for segment in self.of_epoch(epoch) if segment.first_pool <= pool][-1]

    def descent(self, segment: Segment, lane: int) -> tuple[int, list[tuple[Split, int]]]:
        """Return the lane's ancestor in the segment's deal, and each split since with the lane that it led to."""
        steps: list[tuple[Split, int]] = []
        for split in reversed(self.splits):
            if split.lanes > segment.lanes:
                steps.insert(0, (split, lane))
                lane %= len(split.untouched)
        return lane, steps

    def since(self, epoch: int) -> "Past":
        """Return this past without the segments and splits that only epochs before `epoch` need."""
        segments = [segment for segment in self.segments if segment.until > epoch]
        splits = [split for split in self.splits if any(split.lanes > segment.lanes for segment in segments)]
        return Past(segments, splits)

    def to_json(self) -> dict[str, Any]:
        # Many readers of JSON would round a 64-bit number.
        segments = [segment._asdict() | {"key": f"{segment.key:x}"} for segment in self.segments]
        return {"segments": segments, "splits": [split._asdict() for split in self.splits]}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Past":
        segments = []
        for fields in stored["segments"]:
            files = fields["files"] and Files(map(tuple, fields["files"]))
            segments.append(Segment(**fields | {"key": int(fields["key"], 16), "files": files}))
        splits = [Split(fields["lanes"], list(map(tuple, fields["untouched"]))) for fields in stored["splits"]]
        return cls(segments, splits)
