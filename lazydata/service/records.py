"""What the ledger knows of a lane."""

import json
from dataclasses import dataclass, replace
from typing import NamedTuple

from lazydata.order.budget import Budget


class Progress(NamedTuple):
    """A place in a lane, in the fields that a `LaneRecord` has once the items before it are acknowledged."""

    acknowledged: int
    cursor: str
    epoch: int
    places: str


class Announcement(NamedTuple):
    """A lane's items up to `progress` were about to go into an optimizer step."""

    step: int
    progress: Progress
    is_made: bool = False
    """Whether some peer has since acknowledged that step."""


@dataclass(frozen=True)
class LaneRecord:
    lane: int
    acknowledged: int = 0
    cursor: str = "null"
    """This is the cursor after the acknowledged items, as JSON."""
    sent: int = 0
    """The present holder may have given its training loop the items up to this offset."""
    repeats: int = 0
    expiries: int = 0
    finished: bool = False
    fence: int = 0
    """The fence grows with each grant, so that calls under an earlier lease can be told apart."""
    holder: str | None = None
    account: str = ""
    """The lease counts against this account's limit of leases."""
    name: str = ""
    batch_size: int = 1
    max_tokens: int = 0
    multiple: int = 1
    epoch: int = 0
    """This is the epoch of the next item, or 0 where the stream has no one epoch, as in a mix."""
    places: str = ""
    """These are the cursor's `weighted_places` as JSON, if they are known."""
    announced: str = ""

    @property
    def budget(self) -> Budget:
        """The budget of the latest holder's batches."""
        return Budget(self.batch_size, self.max_tokens, self.multiple)

    @property
    def progress(self) -> Progress:
        return Progress(self.acknowledged, self.cursor, self.epoch, self.places)

    @property
    def announcement(self) -> Announcement | None:
        if not self.announced:
            return None
        step, progress, is_made = json.loads(self.announced)
        return Announcement(step, Progress(*progress), is_made)

    def announcing(self, announcement: Announcement | None) -> "LaneRecord":
        return replace(self, announced=json.dumps(announcement) if announcement else "")

    def with_made_step(self) -> tuple["LaneRecord", int | None]:
        """Acknowledge what the last holder had announced, if that step was made. Also return the step."""
        if (announcement := self.announcement) is None or not announcement.is_made:
            return self, None
        progress = announcement.progress
        repeats = max(self.repeats - (progress.acknowledged - self.acknowledged), 0)
        record = replace(self, announced="", sent=progress.acknowledged, repeats=repeats, **progress._asdict())
        return record, announcement.step

    def vacated(self) -> "LaneRecord":
        """Return the record with no lease and no announcement."""
        return replace(self, holder=None, sent=self.acknowledged, fence=self.fence + 1, announced="")


class Change(NamedTuple):
    """A lane's record before and after a call, with the optimizer step that used any items acknowledged in it."""

    before: LaneRecord
    after: LaneRecord
    step: int | None = None
