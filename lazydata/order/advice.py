"""Warnings about files whose shape harms a run."""

from collections.abc import Iterable

from lazydata.base.rows import Reader
from lazydata.order.deal.parts import Part
from lazydata.order.lane import Lane

_NOTABLE_BYTES = 32 << 10
_REMEDY = (
    "Store it without compression, as Parquet with row groups of a few MB, or split it into {} or more files of like "
    "size, each under 100 MB."
)


def warn_of_poor_mixing(lane: Lane) -> None:
    lane.runtime.warn(
        "mixing",
        f"source '{lane.runtime.label(lane.path)}' cannot be shuffled well: it does not fit in memory, and can be read "
        f"at only a few places at once. If its rows are sorted or grouped, batches will be too. {_REMEDY.format(32)}",
    )


def check_fetching(lane: Lane, reader: Reader, parts: Iterable[Part], *, is_held: bool = False) -> None:
    """Warn if several processes each fetch the whole of files that they share."""
    if lane.runtime.consumers == 1 or not reader.is_remote:
        return
    fetched = used = 0.0
    for part in parts:
        if len(blocks := reader.blocks(part.file)) == 1:
            rows = blocks[0] or 1 << 20
            fetched += reader.file_sizes[part.file]
            used += reader.file_sizes[part.file] * part.row_count(rows) / rows
    if fetched > _NOTABLE_BYTES and (times := round(min(fetched / (used or 1), lane.runtime.consumers))) > 1:
        cause = (
            "it is small, so each process holds all of it to shuffle it fully. With cache=, processes on one machine "
            "share what was fetched."
            if is_held
            else "its files are compressed or have one row group, so each process downloads the whole of those that it "
            f"shares with others. {_REMEDY.format(32 * lane.seat.count)} With cache=, later epochs are read from disk."
        )
        label = lane.runtime.label(lane.path)
        lane.runtime.warn("fetching", f"source '{label}' is fetched up to {times} times over: {cause}")
