"""Making a batch of the service again from its receipt."""

from contextlib import closing
from typing import Any

from lazydata.feed.collate import Collator
from lazydata.feed.device import checked_device
from lazydata.order.chunk import joined
from lazydata.order.stage import Stage
from lazydata.plan.receipt import Receipt


def replayed_batch(plan: Stage, given: object, device: Any) -> dict[str, Any]:
    receipt = Receipt.checked(plan, given)
    with closing(receipt.job.open(receipt.position, active_lanes=1)) as runtime:
        items = joined([chunk for _, chunk in receipt.chunks(runtime)])
    collator = Collator(receipt.job.forms, checked_device(device), source_ids=receipt.job.source_ids)
    batch = collator.collate(items.data, items.keys, items.sources)
    collator.transfer.receive(batch.values, batch.copied)
    return batch.values
