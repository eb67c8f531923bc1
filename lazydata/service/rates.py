"""How fast each peer takes items, and the cap on that."""

import math
import time

_BURST_SECONDS, _MEMORY_SECONDS = 1, 600


class RateCap:
    """Allows each name `rate` items a second, or any number if that is None. A batch at a time may be on credit."""

    def __init__(self, rate: float | None) -> None:
        self._rate = rate
        self._paid_until: dict[str, float] = {}

    def allowance(self, name: str, batch: int) -> float:
        """Return the items that the peer may take now."""
        if self._rate is None:
            return math.inf
        credit = _BURST_SECONDS - max(self._paid_until.get(name, 0) - time.monotonic(), 0)
        return max(credit * self._rate, batch) if credit > 0 else 0

    def charge(self, name: str, items: int) -> None:
        """Count items against a peer. A negative number gives back what it did not use."""
        if self._rate is not None and items:
            now = time.monotonic()
            self._paid_until = {other: until for other, until in self._paid_until.items() if until > now}
            self._paid_until[name] = self._paid_until.get(name, now) + items / self._rate


class Speeds:
    """The items that each peer has acknowledged in a second, over about the last `_MEMORY_SECONDS`."""

    def __init__(self) -> None:
        self._sums: dict[str | None, tuple[float, float, float]] = {}  # Items and seconds, and when they were summed.

    def add(self, holder: str | None, items: int) -> None:
        now = time.monotonic()
        if holder not in self._sums:
            self._sums = {other: sums for other, sums in self._sums.items() if now - sums[2] < 6 * _MEMORY_SECONDS}
        total, seconds, then = self._sums.get(holder, (0, 0, now))
        kept = math.exp((then - now) / _MEMORY_SECONDS)
        self._sums[holder] = total * kept + items, seconds * kept + now - then, now

    def of(self, holder: str | None) -> float:
        total, seconds, then = self._sums.get(holder, (0, 0, 0))
        return total / max(seconds + time.monotonic() - then, 1e-3)
