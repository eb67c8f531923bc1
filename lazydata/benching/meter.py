"""Time and memory of the whole process, for `lazydata bench` and the benchmarks."""

import gc
import threading
import time
from typing import Self

import psutil

_SAMPLE_SECONDS = 0.01


class Meter:
    """A context that follows resident memory from its entry, with clocks that start again at `restart()`.

    Memory is sampled because the system's own high-water mark also covers the imports and the parent process.
    """

    def __enter__(self) -> Self:
        self._process = psutil.Process()
        self._floor = self._peak = self._process.memory_info().rss
        self._sampling_seconds = 0.0
        self._done = threading.Event()
        self._sampler = threading.Thread(target=self._sample, name="lazydata-meter", daemon=True)
        self._sampler.start()
        self.restart()
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()
        self._sampler.join()

    def restart(self) -> None:
        gc.collect()  # Imports leave a full collection due, of 0.2 s, which would fall into some runs and not others.
        self._wall_start = time.perf_counter()
        self._cpu_start = time.process_time() - self._sampling_seconds

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._wall_start

    @property
    def cpu_seconds(self) -> float:
        """User and system time of all threads but the meter's own."""
        return time.process_time() - self._sampling_seconds - self._cpu_start

    @property
    def peak_megabytes(self) -> float:
        """The most resident memory seen, above that at entry."""
        return (max(self._peak, self._process.memory_info().rss) - self._floor) / 1e6

    def _sample(self) -> None:
        while not self._done.wait(_SAMPLE_SECONDS):
            self._peak = max(self._peak, self._process.memory_info().rss)
            self._sampling_seconds = time.thread_time()
