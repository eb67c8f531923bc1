"""The limit for raw text: Parquet is decoded to Arrow, and nothing else happens."""

from collections.abc import Iterator
from typing import Any

from contenders.common import record_batches
from contenders.works import Work
from harness import Figures


class Pipeline:
    def __init__(self, work: Work) -> None:
        self._work = work

    def batches(self) -> Iterator[Any]:
        return record_batches(self._work)

    def findings(self) -> Figures:
        return {}
