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
    """Its description."""
    steps: str
    """A digest of all else that its deal rests on, but for:"""
    columns: list[list[str]] | None
    """Those that its task needs, which decide the sizes of rows. None if the task could not be made again."""
    shape: str
    """A digest of what decides how a row divides into instances."""
    cursors: list[Cursor]
    past: Past
    rewound: int
    """In how many lanes it could not be read again, so that the cursor is that of the start of the open window."""


@dataclass(frozen=True)
class History:
    changes: list[dict[str, Any]]
    """The last ones, for people."""
    pasts: dict[str, Past] = field(default_factory=dict)
    """By the path of each source."""
    paused: dict[str, Stop] = field(default_factory=dict)
    """By the name of each source that was removed, or has no weight, in case it comes back."""

    @property
    def count(self) -> int:
        """Of all the changes so far."""
        return self.changes[-1]["number"]

    @cached_property
    def text(self) -> str:
        """As JSON."""
        pasts = {path: past.to_json() for path, past in self.pasts.items()}
        paused = {name: stop._asdict() | {"past": stop.past.to_json()} for name, stop in self.paused.items()}
        return json.dumps({"changes": self.changes, "pasts": pasts, "paused": paused})

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "History":
        stored = json.loads(json.dumps(stored))
        pasts = {path: Past.from_json(past) for path, past in stored["pasts"].items()}
        paused = {name: Stop(**own | {"past": Past.from_json(own["past"])}) for name, own in stored["paused"].items()}
        return cls(stored["changes"], pasts, paused)
