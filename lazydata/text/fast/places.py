"""The offsets of new words' tokens."""

import numpy as np

from lazydata.base.jit import kernel
from lazydata.base.machine import pointers
from lazydata.text.fast.words import FIRST, PLACED
from lazydata.text.fast.work import DELEGATE, SPACE, Work


@kernel
def place(work_: Work, words_: np.ndarray, new: np.ndarray, trims: bool, keeps_first_space: bool) -> None:
    """For the PLACED words of `new`, turn each token's range of symbols into a range of the word's characters."""
    work, (words,), stop = pointers(work_), pointers((words_,)), 0
    for word in range(len(new)):
        first, stop, flags = stop, max(stop, work.ends[word] + 0), words[new[word]]
        for token in range(first, stop if flags & PLACED and work.lengths[word] != DELEGATE else first):
            low, high = work.firsts[token] + 0, work.stops[token] + 0
            start, end = work.sources[low] + 0, work.sources[high - 1] + 1
            if trims:
                leading = trailing = 0
                while low + leading < high and work.codes[low + leading] == SPACE:
                    leading += 1
                while high - trailing > low and work.codes[high - trailing - 1] == SPACE:
                    trailing += 1
                if not (flags & FIRST and start == 0 and leading == 1 and keeps_first_space):
                    start = min(start + leading, end)
                if end >= trailing:
                    end = max(end - trailing, start)
            work.firsts[token], work.stops[token] = start, end
