"""What peers and the server say to each other. Every call is a Flight action with a JSON body.

The first result of a call is its JSON reply. After that of `fetch` come the batches, each an Arrow IPC stream.
"""

from importlib.metadata import version
from typing import Annotated, Any, Literal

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
    """The `max_tokens` and `pad_to_multiple_of` of the recipe, for a peer that gives none."""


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
    """Only a lane that has given fewer items than this is wanted."""


class Grant(Message):
    outcome: Literal["granted", "taken", "limit", "finished"]
    lane: int = 0
    fence: int = 0
    offset: int = 0
    cursor: Any = None


class Report(Message):
    """Offsets count a lane's items from its very start."""

    lane: Count
    fence: Count
    delivered: Count
    acknowledged: Count
    cursor: Any = None
    ending: Literal["release", "finish"] | None = None
    fault: str | None = Field(None, max_length=MAX_FAULT_CHARACTERS)
    """A peer that reads for itself reports here the bad data at which the lane stops."""


class Heartbeat(_FromPeer):
    reports: list[Report] = Field(max_length=4 * MAX_LEASES)


class Renewal(Message):
    lost: list[int]
    """These are the indices of the reports whose leases are no longer the peer's."""


class Fetch(_FromPeer):
    lane: Count
    fence: Count
    offset: Count
    batches: int = Field(ge=1, le=MAX_FETCH_ITEMS)


class Fetched(Message):
    outcome: Literal["more", "dry", "lost"]
    fault: str | None = None
    """The lane is dry only because of this bad data."""


Status = RootModel[dict[str, Any]]
