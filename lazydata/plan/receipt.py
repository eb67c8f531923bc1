"""Receipts: small plain JSON from which a batch of the service can be made again."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import pydantic
import xxhash

from lazydata.base.errors import LazyDataError
from lazydata.order.budget import MOST_TOKENS, Budget
from lazydata.order.carryover.history import History
from lazydata.order.checks import ItemsChanged, check_of_items
from lazydata.order.chunk import Chunk
from lazydata.order.cutter import BatchCutter
from lazydata.order.deal.past import Past
from lazydata.order.lane import Runtime
from lazydata.order.piles import top_stage
from lazydata.order.slots import ALONE, Position
from lazydata.order.stage import Stage, fits
from lazydata.plan.changing.matching import as_stored
from lazydata.plan.changing.stored_plan import stored_plan
from lazydata.plan.fingerprint import settings_of
from lazydata.plan.job import Job

RECEIPT_VERSION = 1
MOST_LANES = 1 << 16
_MOST_ITEMS, _MOST_PARTS = 1 << 18, 8192
_DAMAGED = "this is not a receipt, or it is damaged; pass what peer.receipt() returned"
_CHANGED = "this stream does not give the receipt's items; the data, a function or the receipt has changed"

_Count = Annotated[int, pydantic.Field(ge=0, lt=2**62)]
_Size = Annotated[int, pydantic.Field(ge=1, le=MOST_TOKENS)]
_Part = tuple[_Count, _Count, Annotated[int, pydantic.Field(ge=1, le=_MOST_ITEMS)], Any, str | None]
"""A lane, an offset in it, the number of items from there, the cursor there, and a check of the items."""


class _Fields(pydantic.BaseModel):
    receipt: Literal[1]
    stream: str
    run: tuple[int, int | None, Annotated[int, pydantic.Field(ge=1, le=MOST_LANES)], int]
    """These are the seed, the epochs, the lanes and the order version."""
    budget: tuple[_Size, Annotated[int, pydantic.Field(ge=0, le=MOST_TOKENS)], _Size]
    parts: list[_Part] = pydantic.Field(min_length=1, max_length=_MOST_PARTS)
    peer: str = ""
    source_ids: bool = False
    plan: dict[str, Any] | None = None
    pasts: dict[str, Any] = {}


def common_fields(given: Stage, job: Job, position: Position) -> dict[str, Any]:
    """Return the fields that all receipts of a run share. `job` is what the stored run has made of the `given` plan."""
    run = [job.seed, job.epochs, len(position.places), position.order]
    fields = {"receipt": RECEIPT_VERSION, "stream": _digest(job), "run": run}
    afresh = Job.checked(given, job.budget, seed=job.seed, epochs=job.epochs, order=position.order)
    if afresh.fingerprint != job.fingerprint or any("date" in settings_of(stage) for _, stage in job.plan.walk()):
        fields["plan"] = job.fingerprint["plan"]  # The stream alone would choose otherwise, today or on a later day.
    if position.history and position.history.pasts:
        fields["pasts"] = {path: past.to_json() for path, past in position.history.pasts.items()}
    return json.loads(json.dumps(fields))


@dataclass(frozen=True)
class Receipt:
    """A receipt that has been checked against a stream."""

    job: Job
    position: Position
    parts: list[_Part]
    peer: str
    """A receipt that comes from a ledger names who acknowledged it."""

    @classmethod
    def checked(cls, plan: Stage, given: object) -> "Receipt":
        if isinstance(given, dict) and type(version := given.get("receipt")) is int and version > RECEIPT_VERSION:
            raise LazyDataError(f"the receipt has version {version}; upgrade lazydata to read it")
        try:
            fields = _Fields.model_validate(given)
            pasts = {path: Past.from_json(past) for path, past in fields.pasts.items()}
        except (LookupError, TypeError, ValueError, AttributeError):
            raise LazyDataError(_DAMAGED) from None
        seed, epochs, lanes, order = fields.run
        options = {"seed": seed, "epochs": epochs, "lanes": lanes, "order": order, "source_ids": fields.source_ids}
        job = Job.checked(plan, Budget(*fields.budget), **options)
        if fields.plan is not None:
            job = replace(job, plan=as_stored(plan, stored_plan(fields.plan), order))
        if _digest(job) != fields.stream:
            raise LazyDataError("the receipt is of another stream; use the recipe and the data that were then served")
        if not all(lane < lanes and fits(top_stage(job.plan, at), at) for lane, _, _, at, _ in fields.parts):
            raise LazyDataError(_DAMAGED)
        if sum(count for _, _, count, _, _ in fields.parts) > _MOST_ITEMS:
            raise LazyDataError(_DAMAGED)
        job.prepare()
        position = replace(job.start(ALONE), history=History([], pasts) if pasts else None)
        return cls(job, position, fields.parts, fields.peer)

    def chunks(self, runtime: Runtime) -> Iterator[tuple[int, Chunk]]:
        """Yield the items, with their lanes. A part that comes from a ledger may hold several batches."""
        plan, budget = self.job.plan, self.job.budget
        for index, _, count, cursor, check in self.parts:
            cutter, chunks = BatchCutter(plan, lane := runtime.lane(index), cursor, budget), []
            try:
                while count > 0 and (chunk := cutter.cut()) is not None:
                    chunks.append(chunk.slice(0, min(count, len(chunk))))
                    count -= len(chunk)
            except ItemsChanged:
                raise LazyDataError(_CHANGED) from None
            if count > 0 or check not in (None, check_of_items(chunks, lane, built=plan.is_built)):
                raise LazyDataError(_CHANGED)
            yield from ((index, chunk) for chunk in chunks)


def _digest(job: Job) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(job.fingerprint, sort_keys=True).encode())[:8]
