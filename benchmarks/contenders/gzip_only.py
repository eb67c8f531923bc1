"""The usual cost of reading compressed text: Python's zlib decompresses the files, and nothing else happens."""

import gzip
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from contenders.works import Work
from harness import Figures


class Pipeline:
    def __init__(self, work: Work, threads: int = 1) -> None:
        self._work, self._threads = work, threads

    def batches(self) -> Iterator[Any]:
        with ThreadPoolExecutor(self._threads) as pool:
            yield from pool.map(_first_byte, self._work.files)

    def findings(self) -> Figures:
        return {}


def _first_byte(file: str) -> bytes:
    return gzip.decompress(Path(file).read_bytes())[:1]
