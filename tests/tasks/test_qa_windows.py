import random

import pytest

from lazydata import LazyDataError
from lazydata.tasks.parts.windows import max_context_windows, window_spans


def test_windows_follow_the_rule_and_cover_every_token():
    rng = random.Random(0)
    for _ in range(300):
        length, capacity, step = rng.randint(0, 400), rng.randint(1, 150), rng.randint(1, 180)
        expected, start = [], 0
        while length and (not expected or expected[-1][1] < length):
            expected.append((start, min(start + capacity, length)))
            start += min(step, capacity)
        spans = window_spans(length, capacity, step)
        assert spans == expected

        for token, best in enumerate(max_context_windows(spans, length)):
            scores = [min(token - a, b - 1 - token) + 0.01 * (b - a) if a <= token < b else 0 for a, b in spans]
            assert scores[best] > 0 and best == scores.index(max(scores))


def test_the_earliest_window_wins_a_tie():
    assert max_context_windows([(0, 4), (1, 5)], 5).tolist() == [0, 0, 0, 1, 1]


@pytest.mark.parametrize("sizes", [(-1, 4, 2), (9, 0, 2), (9, 4, 0)])
def test_impossible_sizes_are_refused(sizes):
    with pytest.raises(LazyDataError, match="whole number"):
        window_spans(*sizes)
