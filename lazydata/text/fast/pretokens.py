"""Splits segments into pretokens, for all but byte-level BPE. Each kernel returns their number."""

from typing import NamedTuple

from lazydata.base.jit import kernel
from lazydata.base.machine import Pointer, pointers
from lazydata.text.fast.alphabet import ALONE, DROPPED, LETTER, OPENER
from lazydata.text.fast.work import DELEGATE, MARKER_CODE, NO_TOKEN, Work, byte_of, put, stretch, width_of


class Characters(NamedTuple):
    """The ids from which BPE over characters starts to merge, and what it does with a character that has none."""

    symbol_ids: Pointer  # By code, or -1. The forms of characters with a prefix or suffix follow the plain ones.
    code_limit: int  # No character from this code on has an id.
    continuing: int  # What to add to a code that is not the first of its pretoken,
    ending: int  # and to one that is the last.
    has_fallback: bool  # Whether a character with no id becomes its bytes.
    byte_ids: Pointer
    unknown: int  # -1 where only the tokenizer knows what to do with such a character.
    fuses_unknown: bool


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
def split_at_fallbacks(characters_: Characters, work_: Work, segments: int) -> int:
    """Split segments at each character that has no id, and move the codes of the others to the form for their place.

    A character with no id becomes its bytes or the unknown token, neither of which ever merges.
    """
    characters, work, count = pointers(characters_), pointers(work_), 0
    for segment in range(segments):
        first, end, token, word = stretch(work.segments, segment)
        start = first
        for at in range(first, end if token == NO_TOKEN else first):
            code = work.codes[at] + 0
            form = code + (characters.continuing if at > first else 0) + (characters.ending if at == end - 1 else 0)
            if code < characters.code_limit and characters.symbol_ids[form] >= 0:
                work.codes[at] = form
                continue
            if start < at:
                count = put(work.pretokens, count, start, at, NO_TOKEN, word)
            if characters.has_fallback:
                width = width_of(code)
                for index in range(width):
                    byte_id = characters.byte_ids[byte_of(code, width, index)] + 0
                    count = put(work.pretokens, count, at, at + 1, byte_id, word)
            elif characters.unknown < 0:
                work.lengths[word] = DELEGATE
            elif characters.fuses_unknown and first < start == at:
                unknown_start = stretch(work.pretokens, count - 1)[0]
                put(work.pretokens, count - 1, unknown_start, at + 1, characters.unknown, word)
            else:
                count = put(work.pretokens, count, at, at + 1, characters.unknown, word)
            start = at + 1
        if start < end:
            count = put(work.pretokens, count, start, end, token, word)
    return count


def split_by_kind_and_at_fallbacks(prefixes_all: bool, characters: Characters, work: Work, segments: int) -> int:
    """Split segments where the kind of symbol changes, and then split the results at characters that have no id."""
    count = split_by_kind(prefixes_all, work, segments)
    work.segments[: 4 * count] = work.pretokens[: 4 * count]
    return split_at_fallbacks(characters, work, count)
