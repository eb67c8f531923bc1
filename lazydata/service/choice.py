"""Which lane a peer gets, so that all lanes go through an epoch together and no peer keeps others waiting."""

from collections import Counter
from collections.abc import Sequence

from lazydata.service.records import LaneRecord
from lazydata.service.wire import MAX_LEASES, Acquire, Refusal

_LEASES_AHEAD = 3  # One whose last batch is in training, one that is being delivered, and one that is being fetched.


def choose_lane(
    usable: Sequence[LaneRecord], request: Acquire, holder: str, account: str, *, is_crowded: bool
) -> int | Refusal:
    """Return the free lane that is furthest behind, or why the peer gets none. Others wait if `is_crowded`."""
    held = Counter(record.holder for record in usable if record.holder)
    free = [record for record in usable if not record.holder]
    # A lane with an open announcement may repeat items. It goes only to a peer with none, if nobody is in that step.
    if holder in held or any(record.holder and record.announced for record in usable):
        free = [record for record in free if not record.announced]
    if not free:
        return "soon" if holder not in held and max(held.values(), default=0) > 1 else "taken"
    record = min(free, key=lambda record: (bool(record.announced), record.epoch, record.acknowledged))
    if request.behind is not None and (record.epoch, record.acknowledged) >= (request.epoch, request.behind):
        return "taken"
    if len(of_account := [other.holder for other in usable if other.holder and other.account == account]) >= MAX_LEASES:
        if holder not in held:
            return "soon" if len(set(of_account)) < len(of_account) else "limit"
        return "limit" if request.is_needed and request.behind is None else "later"
    if holder not in held:
        return record.lane
    if is_crowded:
        return "later"
    if request.is_needed and request.behind is None:
        return record.lane
    if request.is_needed and record.epoch < request.epoch:  # Staying would repeat rows.
        is_fair = held[holder] < min(max(3 * len(usable) // (4 * len(held)), 2), MAX_LEASES - 1)
    else:
        is_fair = held[holder] < _LEASES_AHEAD and 2 * len(free) > len(usable)
    return record.lane if is_fair else "later"
