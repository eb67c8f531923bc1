"""Turns the byte ranges that are wanted of a remote file into requests, and keeps the answers for their turn."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

from lazydata.base.cache import Cache
from lazydata.sources.base.files import File, Range
from lazydata.sources.base.policy import Policy
from lazydata.sources.base.session import KB, Session

_GAP_IN_BLOCK = 8 * KB
# Between blocks, a gap is fetched along if it is this small a part of the next block, or no dearer than a request.
_GAP_SHARE, _HEADER_BYTES = 16, KB


@dataclass(frozen=True)
class Downloader:
    file: File
    session: Session = field(compare=False)
    policy: Policy = field(compare=False)

    def divide(self, ranges: Iterable[Range]) -> list[Range]:
        """Return the ranges to `fetch` for `ranges`.

        Neighbours are merged, and long ones cut evenly near a request's size.
        """
        inside = [(start, min(stop, self.file.size)) for start, stop in ranges if start < min(stop, self.file.size)]
        divided: list[Range] = []
        for start, stop in _merge_ranges(inside, lambda size: _GAP_IN_BLOCK):
            count = max(1, round((stop - start) / self.session.request_bytes))
            divided += pairwise(start + (stop - start) * cut // count for cut in range(count + 1))
        return divided

    def fetch_ahead(self, ranges: Iterable[Range]) -> None:
        """Request in the background those of `ranges` that are not at hand, neighbours together."""
        requests = []
        with self.session.requesting:
            missing = [wanted for wanted in ranges if not self.is_at_hand(wanted)]
            for request in _merge_ranges(missing, self._gap_between_blocks, self.session.request_bytes):
                answer = Cache()
                requests.append(partial(self._send, request, answer))
                for start, stop in missing:
                    if request[0] <= start and stop <= request[1]:
                        self.session.unread.put((self.file, (start, stop)), (request, answer), stop - start + KB)
        for send in requests:
            self.session.read_ahead(send)

    def is_at_hand(self, wanted: Range) -> bool:
        """Return whether a range has been fetched, or is on its way."""
        return (self.file, wanted) in self.session.unread or (self.file, wanted) in self.session.fetched

    def fetch(self, wanted: Range) -> bytes:
        """Return the bytes of a range, from a request that was made ahead if there is one."""

        def take() -> bytes:
            request, answer = self.session.unread.pop((self.file, wanted)) or (wanted, Cache())
            data = answer.get(request) or self.session.call(partial(self._send, request, answer))
            self.session.note_use(wanted[1] - wanted[0])
            return data[wanted[0] - request[0] : wanted[1] - request[0]]

        return self.session.fetched.load((self.file, wanted), take, len)

    def _gap_between_blocks(self, size: int) -> int:
        # Which gaps are bridged depends on timing, so a later run would miss some of them in a disk cache.
        return max(size // _GAP_SHARE, _HEADER_BYTES) if self.policy.cache is None else 0

    def _send(self, request: Range, answer: Cache) -> bytes:
        """Return the bytes of `request`, which threads share through `answer`.

        Whichever thread comes first makes the request, so that a needed one never waits in the backlog.
        """
        return answer.load(request, partial(self._download, *request))

    def _download(self, start: int, stop: int) -> bytes:
        if self.policy.cache is None:
            return self._request(start, stop)
        from lazydata.sources.transport.disk_cache import DiskCache

        data, bytes_from_disk = DiskCache(self.policy.cache, self.policy.cache_bytes).read(
            self.file, start, stop, self._request
        )
        self.session.count("bytes_from_cache", bytes_from_disk)
        return data

    def _request(self, start: int, stop: int) -> bytes:
        if self.file.stored:
            store, path = self.file.stored
            return store.read(self.file, path, start, stop, self.session)
        from lazydata.sources.transport.http import HttpClient

        return self.session.client(HttpClient).read(self.file, start, stop, self.policy.patience)


def _merge_ranges(ranges: Iterable[Range], max_gap: Callable[[int], int], max_bytes: float = math.inf) -> list[Range]:
    """Return `ranges` in order, each joined to the one before across a gap of up to `max_gap` of its size."""
    merged: list[Range] = []
    for start, stop in sorted(ranges):
        if merged and start <= merged[-1][1] + max_gap(stop - start) and stop - merged[-1][0] <= max_bytes:
            merged[-1] = merged[-1][0], max(merged[-1][1], stop)
        else:
            merged.append((start, stop))
    return merged
