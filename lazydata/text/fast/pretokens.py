"""Splits segments into pretokens, for all but byte-level BPE. Each kernel returns their number."""

import numpy as np

from lazydata.base.jit import kernel
from lazydata.base.machine import pointers
from lazydata.text.fast.alphabet import ALONE, DROPPED, LETTER, OPENER
from lazydata.text.fast.work import MARKER_CODE, NO_TOKEN, Work, byte_of, put, stretch, width_of


@kernel
def split_by_kind(prefixes_all: bool, work_: Work, segments: int) -> int:
    """Split segments into pretokens where the kind of symbol changes."""
    work, count = pointers(work_), 0
    codes, kinds = work.codes, work.kinds
    for segment in range(segments):
        at, end, token, word = stretch(work.segments, segment)
        if token != NO_TOKEN:
            at, count = end, put(work.pretokens, count, at, end, token, word)
        fresh = True
        while at < end:
            if kinds[at] == DROPPED:
                at, fresh = at + 1, True
                continue
            if fresh and prefixes_all and kinds[at] != OPENER:
                at -= 1  # The place before is free: it is the segment's spare one, or dropped whitespace.
                kinds[at], work.sources[at] = OPENER, work.sources[at + 1]
            kind, stop, fresh = kinds[at] + 0, at + 1, False
            if kind == OPENER:
                codes[at], kind = MARKER_CODE, LETTER
            while stop < end and kinds[stop] == kind and kind != ALONE:
                stop += 1
            at, count = stop, put(work.pretokens, count, at, stop, NO_TOKEN, word)
    return count


@kernel
def split_at_fallbacks(ids: tuple[np.ndarray, np.ndarray], work_: Work, segments: int) -> int:
    """Split segments at each character that has no id.

    Such a character becomes its bytes, which never merge. `ids` are the ids of characters and of bytes.
    """
    work, (character_ids, byte_ids), count = pointers(work_), pointers(ids), 0
    for segment in range(segments):
        start, end, token, word = stretch(work.segments, segment)
        for at in range(start, end if token == NO_TOKEN else start):
            code = work.codes[at] + 0
            if code >= len(ids[0]) or character_ids[code] < 0:
                if start < at:
                    count = put(work.pretokens, count, start, at, NO_TOKEN, word)
                start, width = at + 1, width_of(code)
                for index in range(width):
                    count = put(work.pretokens, count, at, start, byte_ids[byte_of(code, width, index)] + 0, word)
        if start < end:
            count = put(work.pretokens, count, start, end, token, word)
    return count
