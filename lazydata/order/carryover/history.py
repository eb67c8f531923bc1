"""What a changed run carries along, besides its cursors."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from lazydata.order.chunk import Cursor
from lazydata.order.deal.past import Past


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
    cursors: list[Cursor]
    past: Past
    rewound: int
    """The number of lanes whose cursor is that of the start of the open window, as it could not be read again."""

    @property
    def has_begun(self) -> bool:
        return bool(self.past.segments or self.rewound)


@dataclass(frozen=True)
class History:
    changes: list[dict[str, Any]]
    """The latest changes, for people to read."""
    pasts: dict[str, Past] = field(default_factory=dict)
    """How each source was dealt before the changes, by its path."""
    paused: dict[str, Stop] = field(default_factory=dict)
    """Where each source that was removed or has no weight stopped, by its name, in case it comes back."""

    @property
    def count(self) -> int:
        """The number of changes so far."""
        return self.changes[-1]["number"]

    @cached_property
    def text(self) -> str:
        """The history as JSON."""
        pasts = {path: past.to_json() for path, past in self.pasts.items()}
        paused = {name: stop._asdict() | {"past": stop.past.to_json()} for name, stop in self.paused.items()}
        return json.dumps({"changes": self.changes, "pasts": pasts, "paused": paused})

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "History":
        stored = json.loads(json.dumps(stored))
        pasts = {path: Past.from_json(past) for path, past in stored["pasts"].items()}
        paused = {
            name: Stop(**stop | {"past": Past.from_json(stop["past"])}) for name, stop in stored["paused"].items()
        }
        return cls(stored["changes"], pasts, paused)
