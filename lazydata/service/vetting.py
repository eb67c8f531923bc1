"""Checking the cursors of peers that read for themselves."""

import json

from lazydata.base.errors import LazyDataError
from lazydata.order.checks import MARK
from lazydata.order.chunk import Cursor
from lazydata.order.lane import Lane
from lazydata.order.piles import top_stage
from lazydata.order.stage import fits
from lazydata.order.stages.read import source_cursors
from lazydata.plan.job import Job
from lazydata.service.records import LaneRecord
from lazydata.service.wire import MAX_CLAIM, Mark


def vetted_mark(job: Job, lane: Lane, record: LaneRecord, claimed: Mark) -> Mark:
    """Return what to store of the mark that a peer reports, or refuse it."""
    plan, stored = job.plan, json.loads(record.cursor)
    if claimed.cursor is None or not fits(top_stage(plan, claimed.cursor), claimed.cursor):
        raise LazyDataError(f"the cursor for lane {record.lane} does not match the recipe")
    # The server cannot verify a check without reading, and a wrong one would stop the lane for every later holder.
    cursor, epoch = _without_checks(claimed.cursor), claimed.epoch
    if _largest_number(cursor) > _largest_number(stored) + MAX_CLAIM:
        raise LazyDataError(f"the cursor for lane {record.lane} is further on than one report can take it")
    before, after = (source_cursors(top_stage(plan, place), lane, place) for place in (stored, cursor))
    for (_, _, old), (_, _, new) in zip(before, after, strict=True):
        old_place, old_remainder = old[:4], old[4:]
        place, remainder = new[:4], new[4:]
        if remainder not in ([], old_remainder):
            raise LazyDataError(f"the cursor for lane {record.lane} does not match the recipe")
        is_past_end = job.epochs is not None and place[0] >= job.epochs
        if place < old_place or is_past_end:
            raise LazyDataError(f"the cursor for lane {record.lane} goes backwards or past the last epoch")
        epoch = min(epoch, place[0] + 1)
    return Mark(claimed.offset, cursor, epoch)


def _without_checks(cursor: Cursor) -> Cursor:
    if not isinstance(cursor, list):
        return cursor
    return [_without_checks(part) for part in cursor if not (isinstance(part, str) and part.startswith(MARK))]


def _largest_number(cursor: Cursor) -> int:
    if isinstance(cursor, list):
        return max(map(_largest_number, cursor), default=0)
    return cursor if isinstance(cursor, int) else 0
