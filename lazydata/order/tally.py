"""What a run has delivered of each source, through all its passes, resumes and changes."""

import copy
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lazydata.order.chunk import is_count

Epochs = dict[str, float]


@dataclass
class Tally:
    """The counts of one consumer, by the names of the sources. It moves only forward, unlike a position."""

    names: list[str]
    """The sources of the present stream, by their numbers."""
    merged: Counter[str] = field(default_factory=Counter)
    """The tokens of all consumers up to the merged state from which this one went on."""
    own: Counter[str] = field(default_factory=Counter)
    """This consumer's tokens since then, apart from the latest."""
    passes: Epochs = field(default_factory=dict)
    """The epochs of the passes before the present one."""
    stopped: Epochs = field(default_factory=dict)
    """The epochs, in the present pass, of the sources that a change has taken out of use."""
    first_slot: int = 0
    """A run that began with a release which kept no tally has had its tokens counted only from this slot on."""

    def __post_init__(self) -> None:
        self._latest = np.zeros(len(self.names), np.int64)

    def add(self, tokens: NDArray[np.int64]) -> None:
        """Count tokens of each source, by its number."""
        self._latest += tokens

    def own_tokens(self) -> dict[str, int]:
        latest = zip(self.names, self._latest.tolist(), strict=True)
        return {**self.own, **{name: self.own[name] + count for name, count in latest if count}}

    def copy(self) -> "Tally":
        twin = copy.copy(self)
        twin._latest = self._latest.copy()
        return twin

    def of_worker(self, worker: int) -> "Tally":
        """Return a copy for a DataLoader worker. The first of them takes over what its rank has counted."""
        return replace(self, own=Counter(self.own_tokens() if worker == 0 else ()))

    def after_pass(self, epochs: Epochs) -> "Tally":
        """Return the tally once a pass is over that gave these `epochs` of the present sources."""
        sums = {name: self.passes.get(name, 0) + given for name, given in (self.stopped | epochs).items()}
        return replace(self, own=Counter(self.own_tokens()), passes=self.passes | sums, stopped={})

    def after_change(self, names: list[str], renamed: Mapping[str, str], stopped: Epochs) -> "Tally":
        """Return the tally of a merged state for the stream with the sources `names`."""

        def moved(counts: Mapping[str, Any]) -> dict[str, Any]:
            return {renamed.get(name, name): count for name, count in counts.items()}

        out_of_use = {name: epochs for name, epochs in moved(self.stopped | stopped).items() if name not in names}
        return Tally(names, Counter(moved(self.merged)), Counter(), moved(self.passes), out_of_use, self.first_slot)

    def to_json(self, *, is_alone: bool) -> dict[str, Any]:
        """Return the tally for a state. That of a consumer who `is_alone` is a merged one."""
        merged, own = dict(self.merged), self.own_tokens()
        if is_alone:
            merged, own = own | {name: count + own.get(name, 0) for name, count in merged.items()}, {}
        fields: dict[str, Mapping[str, float]] = {
            "tokens": merged,
            "own": own,
            "passes": self.passes,
            "stopped": self.stopped,
        }
        found: dict[str, Any] = {name: dict(counts) for name, counts in fields.items() if counts}
        return found | ({"first_slot": self.first_slot} if self.first_slot else {})

    @classmethod
    def from_json(cls, fields: Mapping[str, Any], names: list[str]) -> "Tally":
        merged, own, passes, stopped = (fields.get(name, {}) for name in ("tokens", "own", "passes", "stopped"))
        return cls(names, Counter(merged), Counter(own), dict(passes), dict(stopped), fields.get("first_slot", 0))

    @classmethod
    def of_all(cls, tallies: Sequence["Tally"]) -> "Tally":
        """Return the tally of a whole job, given that of each consumer."""
        tokens = Counter(tallies[0].merged)
        for tally in tallies:
            tokens.update(tally.own_tokens())
        passes, stopped = mean_epochs([t.passes for t in tallies]), mean_epochs([t.stopped for t in tallies])
        return replace(tallies[0], merged=tokens, own=Counter(), passes=passes, stopped=stopped)

    @staticmethod
    def is_sound(fields: object) -> bool:
        if not isinstance(fields, dict) or not is_count(fields.get("first_slot", 0)):
            return False
        parts = [part for name, part in fields.items() if name != "first_slot"]
        return all(isinstance(part, dict) and all(map(_is_amount, part.values())) for part in parts)


def mean_epochs(parts: Sequence[Epochs]) -> Epochs:
    """Return each source's mean over equal shares of the lanes."""
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: round(math.fsum(part.get(name, 0) for part in parts) / len(parts), 9) for name in names}


def _is_amount(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < 2**63
