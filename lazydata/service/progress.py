"""How far through its sources a lane's cursor is."""

from collections.abc import Iterator

from lazydata.order.chunk import Cursor
from lazydata.order.deal import Deal
from lazydata.order.mix import Mix
from lazydata.order.read import Read
from lazydata.order.shuffle import Shuffle
from lazydata.order.stage import Stage, subpath
from lazydata.rows import Reader


def source_cursors(
    stage: Stage, cursor: Cursor, path: str = "", shuffled: bool = False
) -> Iterator[tuple[str, list[int], bool]]:
    """For each source inside a well-formed `cursor`: its path, its own cursor, and whether it is read shuffled."""
    if isinstance(stage, Read):
        yield path, cursor or [0, 0, 0, 0], shuffled
    for number, (name, below) in enumerate(stage.inputs().items()):
        inner = cursor and (cursor[number][1] if isinstance(stage, Mix) else cursor[0])
        yield from source_cursors(below, inner, subpath(path, name), shuffled or isinstance(stage, Shuffle))


def epochs_covered(cursor: list[int], shuffled: bool, reader: Reader, lane: int, lanes: int) -> float:
    """The epochs of a source that a lane has been through. The fraction takes every file to be like the first."""
    epoch, pool, part, taken = cursor
    deal = Deal(reader.file_count, lane, lanes, epoch, 0 if shuffled else None)
    pools = deal.pools()
    if pool >= len(pools):
        return epoch
    sizes = reader.blocks(0)
    parts = deal.parts({0: sizes})
    rows = (parts[0].stop or sizes[parts[0].block] or 0) - parts[0].start if parts else 0
    files = (part + (min(taken / rows, 1) if rows > 0 else 0)) / max(len(parts), 1)
    return epoch + (sum(map(len, pools[:pool])) + min(files, len(pools[pool]))) / sum(map(len, pools))
