"""Dividing tokenized documents into pairs of adjacent segments whose shapes do not betray their order."""

import numpy as np
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets
from lazydata.base.jit import kernel
from lazydata.base.rng import Keys, draw
from lazydata.tasks.masking import below
from lazydata.text.vocabulary import BLANK, CLOSING, WORD_START

Traits = NDArray[np.uint8]

# The columns of a plan. The segments are flat token ranges, in the order in which the model sees them.
ROW, SWAPPED, FIRST_START, FIRST_STOP, SECOND_START, SECOND_STOP = range(6)
# What `plan_pairs` counts.
EMPTY_ROWS, SPACE_TOKENS, UNPAIRED_TOKENS, CLOSING_TOKENS = range(4)
# A document's draws. Those of its pairs come after.
_DIRECTION, _SPACING, _PAIRS = range(3)


@kernel
def plan_pairs(
    ids: NDArray[np.int32],
    traits: Traits,
    bounds: Offsets,
    marks: Offsets,
    keys: Keys,
    room: int,
    split_closers: NDArray[np.int32],
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return a plan with a row for each pair of at most `room` tokens, and the counts of what was left out.

    Document `i` is the tokens `bounds[i]:bounds[i + 1]`, and `marks` are the ascending sentence boundaries.
    """
    # Each pair but a document's last uses up a sentence boundary or a quarter of the room.
    plan = np.empty((2 * len(marks) + 2 * len(keys) + 8 * len(ids) // room, 6), np.int64)
    counts = np.zeros(4, np.int64)
    edges = np.empty(len(marks) + 2, np.int64)
    planned = mark = 0
    for row in range(len(keys)):
        key, first, last = keys[row], bounds[row], bounds[row + 1]
        while last > first and traits[last - 1] & BLANK:
            last -= 1
        counts[SPACE_TOKENS] += bounds[row + 1] - last
        counts[EMPTY_ROWS] += first == last
        edges[0] = first
        sentences = 1
        while mark < len(marks) and marks[mark] < last:
            if marks[mark] > edges[sentences - 1]:
                edges[sentences] = marks[mark]
                sentences += 1
            mark += 1
        edges[sentences] = last
        if sentences == 1 and last - first <= room:
            counts[UNPAIRED_TOKENS] += last - first
            continue

        # Greedy filling makes a pair's leading sentence long, as the one that did not fit before. Filling half of
        # the documents from the end makes that say nothing about order. There, positions are negated.
        sign = 1 if draw(key, _DIRECTION) & np.uint64(1) else -1
        if sign < 0:
            for low in range(sentences // 2 + 1):
                edges[low], edges[sentences - low] = -edges[sentences - low], -edges[low]
        start, following, first_pair = edges[0], 1, planned
        while following <= sentences:
            chance = draw(key, _PAIRS + abs(start - edges[0]))
            split, stop, whole = _next_pair(traits, edges[following : sentences + 1], start, room, sign, chance)
            if split == start:
                counts[UNPAIRED_TOKENS] += stop - start
            else:
                low, middle, high = min(sign * start, sign * stop), sign * split, max(sign * start, sign * stop)
                early_stop = _before_closers(ids, traits, low, middle, split_closers)
                late_stop = _before_closers(ids, traits, middle, high, split_closers)
                # Only one segment of a pair can end at a cut or at the document's end. If just one is punctuated
                # there, its punctuation gives the order away.
                cut = not whole or start != edges[following - 1]
                if (early_stop == middle) == (late_stop == high) or not (cut or high == last):
                    early_stop, late_stop = middle, high
                counts[CLOSING_TOKENS] += middle - early_stop + high - late_stop
                swapped = np.int64(chance & np.uint64(1))
                early, late = FIRST_START + 2 * swapped, SECOND_START - 2 * swapped
                pair = plan[planned]
                pair[ROW], pair[SWAPPED] = row, swapped
                pair[early], pair[early + 1], pair[late], pair[late + 1] = low, early_stop, middle, late_stop
                planned += 1
            start = stop
            while following <= sentences and edges[following] <= start:
                following += 1
        if sign < 0:
            for turn in range((planned - first_pair) // 2):
                ahead, behind = plan[first_pair + turn], plan[planned - 1 - turn]
                for column in range(6):
                    ahead[column], behind[column] = behind[column], ahead[column]
    return plan[:planned], counts


@kernel
def _next_pair(
    traits: Traits, ends: Offsets, start: int, room: int, sign: int, chance: np.uint64
) -> tuple[int, int, bool]:
    """Return the split and the stop of the pair that begins at `start`, and whether both are among sentence `ends`.

    A split equal to `start` means that the tokens up to the stop cannot be paired.
    """
    fit = 0
    while fit < len(ends) and ends[fit] - start <= room:
        fit += 1
    if 3 <= fit < len(ends):
        stranded = fit + 1 == len(ends) or ends[fit + 1] - ends[fit - 1] > room
        if stranded and ends[fit] - ends[fit - 2] <= room:
            fit -= 1
    if fit >= 2:
        # The boundary nearest to a random token: like a pair's outer boundaries, it favours long sentences.
        target = start + below(chance, ends[fit - 1] - start)
        nearest = 0
        while nearest + 2 < fit and ends[nearest] + ends[nearest + 1] <= 2 * target:
            nearest += 1
        return ends[nearest], ends[fit - 1], True

    length = ends[0] - start
    # A sentence that fits with no neighbour either takes in the start of the next one or is split itself. The
    # first leaves a fragment to lead a pair and the second to close one, so a coin keeps them even.
    if fit == 1 and len(ends) > 1 and length < room and (2 * length <= room or chance & np.uint64(2)):
        limit = min(start + room, (ends[0] + ends[1] + 1) // 2)
        stop = _word_start(traits, ends[0], limit + 1, limit, sign)
        if stop > ends[0]:
            return ends[0], stop, False
    stop = ends[0]
    if fit == 0:
        parts = (length + room - 1) // room
        target = start + max(2, length // parts)
        stop = _word_start(traits, start + max(1, room // 4), min(start + room + 1, stop), target, sign)
        if stop == start + max(1, room // 4):
            stop = target
    target = start + 1 + below(chance, max(stop - start - 1, 0))
    split = _word_start(traits, start, stop, target, sign)
    if split == start and 4 * (stop - start) > room and stop - start > 1:
        split = target
    return split, stop, False


@kernel
def _word_start(traits: Traits, low: int, high: int, target: int, sign: int) -> int:
    """Return the start of a word strictly between `low` and `high` that is nearest to `target`, or else `low`."""
    for distance in range(high - low):
        for position in (target - distance, target + distance):
            if low < position < high and 0 < sign * position < len(traits):
                at = sign * position
                if traits[at] & (WORD_START | CLOSING) == WORD_START and not traits[at - 1] & BLANK:
                    return position
    return low


@kernel
def _before_closers(
    ids: NDArray[np.int32], traits: Traits, start: int, stop: int, split_closers: NDArray[np.int32]
) -> int:
    """Return where a segment stops without its final punctuation. At most four marks go, and never all its tokens."""
    for _ in range(4):
        size = 1 if traits[stop - 1] & CLOSING else 0
        for closer in split_closers:
            if stop - start > 2 and ids[stop - 1] == closer[2] and ids[stop - 2] == closer[1]:
                size = 2 if closer[0] < 0 else 3 if ids[stop - 3] == closer[0] else size
        if size == 0 or stop - size <= start:
            break
        stop -= size
        if stop - 1 > start and traits[stop - 1] & BLANK:
            stop -= 1
    return stop


@kernel
def borrow_spacing(
    data: NDArray[np.uint8], offsets: Offsets, ends: Offsets, keys: Keys
) -> tuple[NDArray[np.uint8], Offsets]:
    """Return for each text the whitespace after a random one of its sentence `ends`, or a space if it has no end."""
    limit = 8
    spacing = np.empty(limit * len(keys), np.uint8)
    bounds = np.zeros(len(offsets), np.int64)
    size = high = 0
    for row in range(len(keys)):
        low = high
        while high < len(ends) and ends[high] < offsets[row + 1]:
            high += 1
        if high > low:
            at = ends[low + below(draw(keys[row], _SPACING), high - low)]
            for position in range(at, min(at + limit, offsets[row + 1])):
                if data[position] > 32:
                    break
                spacing[size] = data[position]
                size += 1
        elif offsets[row + 1] > offsets[row]:
            spacing[size] = 32
            size += 1
        bounds[row + 1] = size
    return spacing, bounds
