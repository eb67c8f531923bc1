"""The stage that keeps one side of a fixed split of the rows."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.buffers import REFUSALS, utf8
from lazydata.base.errors import RowError
from lazydata.base.jit import kernel
from lazydata.base.rng import derive, draw
from lazydata.base.values.json_text import JSON, typed, values_of
from lazydata.order.chunk import Chunk
from lazydata.order.lane import Lane
from lazydata.order.stage import Settings, Stage, subpath
from lazydata.order.stages.rename import Rename
from lazydata.order.stages.transform import Made, Transform, kept, require_columns


@dataclass(frozen=True)
class Holdout(Transform):
    """Keeps the rows on one side of a split by the hash of a column's text, so 7 and "7" fall on the same side."""

    fraction: float
    key: str
    held_out: bool
    seed: int | None = None
    is_independent: bool = True
    """Whether rows that were split by this key and seed before get another hash. With the same, a side is empty."""

    name = "holdout"

    def needs(self, columns: tuple[str, ...] | None) -> tuple[str, ...] | None:
        return None if columns is None else tuple(dict.fromkeys((*columns, self.key)))

    def apply(self, rows: Chunk, lane: Lane) -> Made:
        require_columns(rows, (self.key,))
        keys = rows.data[self.key]
        if keys.null_count:
            raise RowError(f"the holdout key '{self.key}' is null; use another column", values_of(keys).index(None))
        if keys.type == JSON and all(type(key) in (int, str) for key in values_of(keys)):
            keys = pa.array(map(str, values_of(keys)), pa.large_string())
        try:
            held_out = _unit_hashes(*utf8(typed(keys)), self._salts(rows, lane)) < self.fraction
        except REFUSALS as error:
            raise RowError(f"the holdout key '{self.key}' holds {keys.type}; use text or a number") from error
        return kept(rows, held_out == self.held_out, lane, "other_split_rows")

    def describe(self) -> dict[str, Any]:
        seed = {} if self.seed is None else {"seed": self.seed}
        independent = {"is_independent": True} if any(self._earlier_splits.values()) else {}
        return {"fraction": self.fraction, "key": self.key, "held_out": self.held_out} | seed | independent

    @classmethod
    def from_settings(cls, settings: Settings, inputs: dict[str, Stage], model: Stage | None) -> Stage | None:
        return super().from_settings({"is_independent": False} | settings, inputs, model)

    def as_released(self, release: int) -> "Holdout":
        return replace(self, is_independent=False)

    @property
    def share(self) -> float:
        """The fraction of the rows that this side gets."""
        return self.fraction if self.held_out else 1 - self.fraction

    @cached_property
    def _earlier_splits(self) -> dict[str, int]:
        """The number of times that the rows of each source have been split by this hash, by the source's path."""
        return _splits_by(self.input, self.key, self.seed) if self.is_independent else {}

    def _salts(self, rows: Chunk, lane: Lane) -> NDArray[np.int64]:
        salts = np.full(len(lane.runtime.numbers), 0 if self.seed is None else derive(self.seed) >> 1 | 1)
        for path, splits in self._earlier_splits.items():
            if splits:
                salts[lane.runtime.numbers[subpath(lane.path, path)]] = derive(self.seed, splits) >> 1 | 1
        return salts[rows.sources]


def _splits_by(stage: Stage, key: str, seed: int | None) -> dict[str, int]:
    if not stage.inputs():
        return {"": 0}
    is_split = isinstance(stage, Holdout) and (stage.key, stage.seed) == (key, seed)
    if isinstance(stage, Rename):
        key = next((old for old, new in stage.names.items() if new == key), key)
    return {
        subpath(branch, path): splits + is_split
        for branch, below in stage.inputs().items()
        for path, splits in _splits_by(below, key, seed).items()
    }


@kernel
def _unit_hashes(data: NDArray[np.uint8], offsets: NDArray[np.int64], salts: NDArray[np.int64]) -> NDArray[np.float64]:
    """FNV-1a of each text, mixed and scaled to [0, 1). Users' splits rest on it, so it can never change."""
    hashes = np.empty(len(offsets) - 1, np.float64)
    for row in range(len(hashes)):
        value = np.uint64(0xCBF29CE484222325)
        for at in range(offsets[row], offsets[row + 1]):
            value = (value ^ np.uint64(data[at])) * np.uint64(0x100000001B3)
        hashes[row] = (draw(value, salts[row]) >> np.uint64(11)) / 2.0**53
    return hashes
