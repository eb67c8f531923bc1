"""The text in which a state holds the rows that a lane had read and not given."""

import math
import random
import string

import pytest

from lazydata.order.carryover.remainder import WHOLE_ROW, Remainder


@pytest.mark.parametrize("seed", range(20))
def test_any_remainder_comes_back_from_its_cursor(seed):
    rng = random.Random(seed)

    def edges():
        unit = rng.choice([1, 1, 256])
        cuts = sorted(rng.sample(range(rng.choice([9, 10**6])), rng.randint(1, 6)))
        return rng.choice([WHOLE_ROW, tuple(cut * unit for cut in cuts)])

    def place():
        return rng.randrange(3), rng.choice([0, 1, 1 << 24]), rng.randrange(2), rng.randrange(rng.choice([50, 10**9]))

    rows = {place(): edges() for _ in range(rng.choice([1, 2, 300]))}
    front = rng.choice([2, 40]), 1 << 25, 0, rng.randrange(9)
    cursor = Remainder(front, rows).cursor()
    assert Remainder.is_sound(cursor[4]) and tuple(cursor[:4]) == min(rows)
    assert Remainder.at(cursor)[:2] == (front, rows)


@pytest.mark.parametrize(("left", "sequences"), [(0.01, 1), (0.5, 1), (0.99, 1), (0.5, 50)])
def test_the_text_is_hardly_longer_than_the_entropy_of_what_is_left(left, sequences):
    """Each of a window's 10,000 items is left by chance. They are rows, or the sequences of long documents."""
    rng, rows = random.Random(0), {}
    for row in range(10_000 // sequences):
        is_left = [False, *(rng.random() < left for _ in range(sequences)), False]
        edges = tuple(1024 * at for at in range(sequences + 1) if is_left[at] != is_left[at + 1])
        if edges:
            rows[0, 0, 0, row] = WHOLE_ROW if sequences == 1 else edges
    bits = -10_000 * (left * math.log2(left) + (1 - left) * math.log2(1 - left))
    bits += 8 * len(rows) * (sequences > 1)  # For where each document ends.
    assert len(Remainder((0, 0, 0, 10_000), rows).cursor()[4]) < 40 + 1.3 * bits / math.log2(85)


def test_a_damaged_text_is_unsound_or_another_remainder():
    rng = random.Random(0)
    text = Remainder((1, 0, 0, 9), {(0, 0, 0, row): (row, row + 8, row + 24) for row in range(0, 60, 3)}).cursor()[4]
    altered = [text[:at] + rng.choice(string.printable) + text[at + 1 :] for at in range(len(text)) for _ in range(20)]
    verdicts = [Remainder.is_sound(other) for other in (*altered, *(text[:at] for at in range(len(text))))]
    assert verdicts.count(False) > len(verdicts) / 2
