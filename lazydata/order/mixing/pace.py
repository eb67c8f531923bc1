"""How much a stream gives over time, at weights that change."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


class Pace:
    """From time `starts[j]` on, a stream gives `weights[j]` units (items or tokens) per unit of time."""

    def __init__(self, starts: Sequence[float], weights: Sequence[float]) -> None:
        self._starts, self._weights = np.array(starts, float), np.array(weights, float)
        self._amounts = np.append(0, np.cumsum(np.diff(self._starts) * self._weights[:-1]))

    def times(self, amounts: np.ndarray) -> NDArray[np.float64]:
        """When each of `amounts` is reached: infinite for those beyond a final weight of 0."""
        phases = self._amounts.searchsorted(amounts, "right") - 1
        weights = self._weights[phases]
        spans = np.divide(
            amounts - self._amounts[phases], weights, out=np.full(len(amounts), np.inf), where=weights > 0
        )
        return self._starts[phases] + spans

    def amount(self, time: float) -> float:
        phase = self._phase(time)
        return float(self._amounts[phase] + (time - self._starts[phase]) * self._weights[phase])

    def weight(self, time: float) -> float:
        return float(self._weights[self._phase(time)])

    def next_change(self, time: float) -> float:
        following = self._phase(time) + 1
        return float(self._starts[following]) if following < len(self._starts) else math.inf

    def _phase(self, time: float) -> int:
        return int(self._starts.searchsorted(time, "right")) - 1 if len(self._starts) > 1 else 0
