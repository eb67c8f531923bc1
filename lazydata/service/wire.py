"""What peers and the server say to each other. Every call is a Flight action with a JSON body.

The first result of a call is its JSON reply. After that of `fetch` come the batches, as `items.encode` gives them.
"""

from importlib.metadata import version
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, RootModel

from lazydata.order.budget import MOST_TOKENS

PROTOCOL = 1
RELEASE = version("lazydata")
SAME_RELEASE = "use the same release of lazydata on both sides"
MAX_MESSAGE_BYTES = 1 << 20
MAX_FETCH_ITEMS = 8192
MAX_UNACKNOWLEDGED = 1 << 18
MAX_LEASES = 16
MAX_FAULT_CHARACTERS = 2000
# The most that one report adds. It keeps the ledger's sums, and the counts of a lane's next holder, far from overflow.
MAX_CLAIM = 1 << 32

Count = Annotated[int, Field(ge=0, lt=2**62)]
StepEvent = Literal["announced", "withdrawn", "made", "failed"]
Refusal = Literal["taken", "soon", "lapsing", "later", "limit", "finished"]
"""Why a peer gets no lane. After "soon" another peer will give one back, and after "later" this peer should.

After "lapsing", the holder of some lane has gone silent, so its lease may soon run out.
"""


class Mark(NamedTuple):
    """A place in a lane: the items before it, the cursor there if that is known, and the epoch of the next item."""

    offset: int
    cursor: Any
    epoch: int


class Note(NamedTuple):
    """Goes with each batch or piece of one: the cursor before it, a check of its items, and the epoch after it."""

    cursor: Any
    check: str
    epoch: int


class Message(BaseModel):
    model_config = ConfigDict(strict=True, hide_input_in_errors=True)


class Hello(Message):
    """What a peer needs to know of the run. With a `recipe`, it reads the data itself."""

    protocol: int
    release: str
    """A peer works only with a server of its own release, since they share layouts, cursors and fingerprints."""
    run: str
    lease_seconds: float
    turn_items: int
    turn_seconds: float
    lanes: int
    seed: int
    epochs: int | None
    labels: dict[str, str]
    forms: list[tuple[dict[str, Any] | None, str | None]]
    info: dict[str, Any]
    recipe: dict[str, Any] | None
    fingerprint: dict[str, Any] | None
    order: int
    history: dict[str, Any] | None
    batching: dict[str, int] = {}
    """The `max_tokens`, `pad_to_multiple_of` and `source_ids` of the recipe, for a peer that gives none."""
    runs_on: list[int] = []
    """The numbers of the sources whose form has `runs_on`."""
    receipt: dict[str, Any] = {}
    """What all receipts of the run have in common."""


class _FromPeer(Message):
    run: str = Field(max_length=64)
    """This names the ledger and its latest change, so that a peer notices when the server has another run."""
    peer: str = Field(min_length=16, max_length=64)
    """Each loader has a random secret, so that only the loader that was granted a lease can use it."""


class Acquire(_FromPeer):
    name: str = Field(max_length=100)
    batch_size: int = Field(ge=1, le=MAX_FETCH_ITEMS)
    max_tokens: int = Field(0, ge=0, le=MOST_TOKENS)
    multiple: int = Field(1, ge=1, le=MOST_TOKENS)
    behind: Count | None = None
    """Only a lane is wanted that is in an earlier epoch than `epoch`, or else has given fewer items than this."""
    epoch: Count = 0
    is_needed: bool = True
    """Whether the training loop waits for the lane. Otherwise it is for fetching ahead."""
    claim: int = Field(0, ge=0, le=MAX_UNACKNOWLEDGED)
    """The peer asks to deliver so many of the lane's items before its next report."""


class Grant(Message):
    outcome: Literal["granted"] | Refusal
    lane: int = 0
    fence: int = 0
    offset: int = 0
    cursor: Any = None
    epoch: int = 0
    allowed: int = 0
    """The peer may deliver the items up to this offset."""


class Report(Message):
    """Offsets count a lane's items from its very start."""

    lane: Count
    fence: Count
    delivered: Count
    acknowledged: Count
    claim: Count = 0
    """The peer asks to deliver up to here. It never goes further, so the server knows what it may have used."""
    cursor: Any = None
    epoch: Count = 0
    announced: tuple[Any, Count] = (None, 0)
    """When a step is announced, these are the cursor and the epoch after the delivered items."""
    ending: Literal["release", "finish"] | None = None
    fault: str | None = Field(None, max_length=MAX_FAULT_CHARACTERS)
    """A peer that reads for itself reports here the bad data at which the lane stops."""


class Step(Message):
    """News of an optimizer step. A peer that has "withdrawn" takes back its own announcement, and no other."""

    event: StepEvent
    number: Count
    connected_seconds: float = Field(ge=0)
    """The peer can know nothing of what was announced longer ago than this."""


class Heartbeat(_FromPeer):
    reports: list[Report] = Field(max_length=4 * MAX_LEASES)
    step: Step | None = None


class Renewal(Message):
    lost: list[int]
    """These are the indices of the reports whose leases are no longer the peer's."""
    allowed: list[int] = []
    """For each report, this is the offset up to which the peer may deliver."""
    is_crowded: bool = False
    """Whether some peer waits for a lane, so that one with several should give them back."""


class Fetch(_FromPeer):
    lane: Count
    fence: Count
    offset: Count
    batches: int = Field(ge=1, le=MAX_FETCH_ITEMS)
    room: int | None = Field(None, ge=1, le=MAX_FETCH_ITEMS)
    """The first batch should have only so many items, since the peer has the others from another lane."""


class Fetched(Message):
    outcome: Literal["more", "epoch", "dry", "lost"]
    """With "epoch", the last batch ends the lane's epoch, and may be short."""
    fault: str | None = None
    """The lane is dry only because of this bad data."""
    notes: list[Note] = []
    turn_items: int = 0
    """The peer should ask for another lane once it has had this one for so many items."""


Status = RootModel[dict[str, Any]]
