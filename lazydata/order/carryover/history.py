"""What a changed run carries along, besides its cursors.

Whatever concerns one lane is kept by the lane's number, so that a rank can work out and save just its own part.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from lazydata.order.chunk import Cursor
from lazydata.order.deal.past import Past, by_lane, of_all_lanes


class Stop(NamedTuple):
    """Where a source stood at a change, with what must stay the same for it to go on from there."""

    data: dict[str, Any]
    """The description of the source."""
    steps: str
    """A digest of the steps on its rows, and of whether it is shuffled."""
    columns: list[list[str]] | None
    """The columns that its task needs, which decide the sizes of rows. None if the task could not be made again."""
    shape: str
    """A digest of what decides how a row divides into instances."""
    cursors: dict[int, Cursor]
    past: Past
    rewound: dict[int, int]
    """Counts the lanes whose cursor is that of the start of the open window, as it could not be read again."""

    @property
    def has_begun(self) -> bool:
        return bool(self.past.segments or self.rewound)

    def of_lanes(self, lanes: Collection[int]) -> "Stop":
        cursors, rewound = _only(self.cursors, lanes), _only(self.rewound, lanes)
        return self._replace(cursors=cursors, past=self.past.of_lanes(lanes), rewound=rewound)

    @classmethod
    def merged(cls, stops: Sequence["Stop"]) -> "Stop":
        cursors, rewound = of_all_lanes(stop.cursors for stop in stops), of_all_lanes(stop.rewound for stop in stops)
        return stops[0]._replace(cursors=cursors, past=Past.merged([stop.past for stop in stops]), rewound=rewound)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Stop":
        rewound = stored["rewound"]  # Format 2 had only the total, which the first lane now holds.
        rewound = by_lane(rewound) if isinstance(rewound, dict) else {0: rewound} if rewound else {}
        cursors, past = by_lane(stored["cursors"]), Past.from_json(stored["past"])
        return cls(**stored)._replace(cursors=cursors, past=past, rewound=rewound)


@dataclass(frozen=True)
class History:
    changes: list[dict[str, Any]]
    """The latest changes, for people to read."""
    pasts: dict[str, Past] = field(default_factory=dict)
    """How each source was dealt before the changes, by its path."""
    paused: dict[str, Stop] = field(default_factory=dict)
    """Where each source that was removed or has no weight stopped, by its name, in case it comes back."""
    half_used: dict[int, int] = field(default_factory=dict)
    """By lane, the half-used rows that the latest change dropped. Once all are known, that change counts them."""

    @property
    def count(self) -> int:
        """The number of changes so far."""
        return self.changes[-1]["number"]

    def of_lanes(self, lanes: Collection[int]) -> "History":
        """Return this history without what only other lanes need."""
        pasts = {path: past.of_lanes(lanes) for path, past in self.pasts.items()}
        paused = {name: stop.of_lanes(lanes) for name, stop in self.paused.items()}
        return History(self.changes, pasts, paused, _only(self.half_used, lanes))

    @classmethod
    def merged(cls, parts: Sequence["History"]) -> "History":
        """Return the history of the whole job, given parts of it that together have all lanes."""
        pasts = {path: Past.merged([part.pasts[path] for part in parts]) for path in parts[0].pasts}
        paused = {name: Stop.merged([part.paused[name] for part in parts]) for name in parts[0].paused}
        return cls(parts[0].changes, pasts, paused, of_all_lanes(part.half_used for part in parts)).summed()

    def summed(self) -> "History":
        """Return this history with the lanes' half-used rows among the counts of the latest change."""
        if not self.half_used:
            return self
        *earlier, latest = self.changes
        counts = {"half_used_rows": sum(self.half_used.values())} | latest["counts"]
        return replace(self, changes=[*earlier, latest | {"counts": counts}], half_used={})

    def text(self, lanes: range | None = None) -> str:
        """Return the history as JSON: the part of some lanes, or else that of the whole job."""
        if lanes not in self._texts:  # A state may be asked for at every batch.
            part = self.summed() if lanes is None else self.of_lanes(lanes)
            pasts = {path: past.to_json() for path, past in part.pasts.items()}
            paused = {name: stop._asdict() | {"past": stop.past.to_json()} for name, stop in part.paused.items()}
            half_used = {"half_used": part.half_used} if part.half_used else {}
            self._texts[lanes] = json.dumps({"changes": part.changes, "pasts": pasts, "paused": paused} | half_used)
        return self._texts[lanes]

    @cached_property
    def _texts(self) -> dict[range | None, str]:
        return {}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "History":
        stored = json.loads(json.dumps(stored))
        pasts = {path: Past.from_json(past) for path, past in stored["pasts"].items()}
        paused = {name: Stop.from_json(stop) for name, stop in stored["paused"].items()}
        return cls(stored["changes"], pasts, paused, by_lane(stored.get("half_used", {})))


def _only(values: Mapping[int, Any], lanes: Collection[int]) -> dict[int, Any]:
    return {lane: values[lane] for lane in lanes if lane in values}
