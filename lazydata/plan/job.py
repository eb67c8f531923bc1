"""A plan together with the loader's options: everything that is the same on all ranks."""

import json
import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from lazydata.base.errors import LazyDataError, switch, whole_number
from lazydata.base.gather import Gatherer
from lazydata.base.rng import derive
from lazydata.order.budget import Budget
from lazydata.order.chunk import SOURCE
from lazydata.order.lane import Runtime
from lazydata.order.slots import ALONE, Consumer, Position
from lazydata.order.stage import Stage
from lazydata.order.stages.read import sources_of
from lazydata.order.stages.shuffle import Shuffle
from lazydata.order.tally import Tally
from lazydata.order.versions import NEWEST_ORDER, ORDERS, is_known
from lazydata.plan.build import shuffled, tasks_of
from lazydata.plan.fingerprint import Fingerprint, arguments_key, tree_of
from lazydata.plan.forms import Form, forms_of, require_instances, require_traceable_tokens
from lazydata.plan.lineage import lineages, names_of
from lazydata.plan.mixing import in_order
from lazydata.plan.shares import prepare_source_ids
from lazydata.plan.state import State, dump
from lazydata.sources.base.session import Session
from lazydata.sources.base.utf8 import is_utf8
from lazydata.tasks.joining import Pack

SHUFFLED_LANES = 8
PEER_WINDOW = 1024
# The batches that a lane needs for a token budget, and guesses of what is stored. Part of order 3.
_LANE_BATCHES, _TOKEN_BYTES, _ROW_BYTES = 64, 4, 256


@dataclass(frozen=True)
class Job:
    plan: Stage
    budget: Budget
    seed: int = 0
    epochs: int | None = None
    steps: int | None = None
    lanes: int | None = None
    tail: str | None = None
    peer: str | None = None
    threads: int | None = None
    device: Any = None
    drop_last: bool = False
    source_ids: bool = False
    order: int = NEWEST_ORDER
    """The order version of a new run. A stored position has its own."""

    @classmethod
    def checked(cls, plan: Stage, budget: Budget, **options: Any) -> "Job":
        """Return the job for a user's options."""
        job = cls(plan, budget, **options)
        require_instances(budget, job.forms)
        if switch("source_ids", job.source_ids):
            require_traceable_tokens(plan)
        if job.epochs is not None and job.steps is not None:
            raise LazyDataError("epochs and steps both say where the stream ends; pass only one of them")
        if job.tail not in (None, "uneven", "repeat"):
            raise LazyDataError(f"tail={job.tail!r} is not known; use 'uneven' or 'repeat'")
        if switch("drop_last", job.drop_last) and budget.tokens:
            raise LazyDataError("under max_tokens no batch counts as short, so drop_last has no effect; leave it out")
        if not is_known(job.order):
            raise LazyDataError(f"order={job.order!r} is not known; pass one of {list(ORDERS)}, or leave it out")
        if job.peer is not None and not (isinstance(job.peer, str) and job.peer):
            raise LazyDataError(f"peer={job.peer!r} is not usable; pass the peer's name as a string")
        if job.order != NEWEST_ORDER:
            plan = _as_last_released(in_order(plan, job.order))
        if job.peer is not None and not job.is_shuffled:
            plan = shuffled(plan, PEER_WINDOW)
        given = [name for name in ("epochs", "steps", "lanes", "threads") if options.get(name) is not None]
        counts: dict[str, Any] = {name: whole_number(name, options[name]) for name in given}
        return replace(job, plan=plan, seed=whole_number("seed", job.seed, -(2**63)), **counts)

    @cached_property
    def forms(self) -> list[Form]:
        """How the items of each source are collated, by its number."""
        return [form.under(self.budget) for form in forms_of(self.plan)]

    @property
    def endless(self) -> bool:
        return self.epochs is None and self.steps is None

    @property
    def is_shuffled(self) -> bool:
        return any(isinstance(stage, Shuffle) for _, stage in self.plan.walk())

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return {"seed": self.seed, "epochs": self.epochs, "peer": self.peer, "plan": tree_of(self.plan)}

    @cached_property
    def _fingerprint_json(self) -> str:
        return json.dumps(self.fingerprint)

    @cached_property
    def source_arguments(self) -> str:
        """JSON with the arguments of each source of a mix and each test set, so that a change can read them again."""
        found = {name: lineage.read.arguments for name, lineage in lineages(self.plan).items()}
        of_steps = {arguments_key(stage): own for _, stage in self.plan.walk() if (own := stage.stored_arguments())}
        found = (found if len(found) > 1 else {}) | of_steps
        return json.dumps(found) if found else ""

    def state(self, position: Position, tally: Tally, *, all_lanes: bool = False) -> State:
        return dump(
            position,
            fingerprint=self._fingerprint_json,
            budget=self.budget,
            sources=self.source_arguments,
            epochs_begun=position.epochs_begun(self.plan),
            tally=tally,
            all_lanes=all_lanes,
        )

    @cached_property
    def names(self) -> list[str]:
        return names_of(self.plan)

    @cached_property
    def labels(self) -> dict[str, str]:
        """The name under which each source is reported, by its path."""
        sources = sources_of(self.plan).items()
        return {path: name or source.name for name, (path, source) in zip(self.names, sources, strict=True)}

    def info(self) -> dict[str, Any]:
        """The tasks' facts for `stats`. Where they differ, they are joined."""
        facts: dict[str, Any] = {}
        for task in tasks_of(self.plan):
            for name, fact in task.info().items():
                known = facts.get(name, fact)
                facts[name] = known if str(fact) in str(known) else f"{known}; {fact}"
        return facts

    def start(self, rank: Consumer) -> Position:
        """Return where a new run begins."""
        lanes = self.lanes or rank.total
        if self.lanes is None and self.is_shuffled and self._fills_shuffled_lanes():
            lanes *= -(-SHUFFLED_LANES // rank.total)
        return Position.start(lanes, self.order).of_consumer(rank)

    def _fills_shuffled_lanes(self) -> bool:
        """Budgets and packing fill batches from one lane, so a small corpus goes to no more lanes than ranks."""
        groups = (stage.packing.group_tokens for _, stage in self.plan.walk() if isinstance(stage, Pack))
        if not (tokens := max([_LANE_BATCHES * self.budget.tokens, *filter(math.isfinite, groups)])):
            return True
        found = (source.describe() for source in sources_of(self.plan).values())
        size = sum(facts.get("bytes", _ROW_BYTES * facts.get("rows", math.inf)) for facts in found)
        return size >= SHUFFLED_LANES * tokens * _TOKEN_BYTES

    def open(
        self,
        position: Position,
        *,
        active_lanes: int | None = None,
        threads: int = 1,
        repeating: bool = False,
        tracer: Callable[..., None] | None = None,
    ) -> Runtime:
        """Return the runtime for the lanes, order version and epoch of `position`. Close it.

        `active_lanes` will be read at once; by default, all of the consumer's. With `repeating`, the lanes have no end
        and an order of their own, for `tail="repeat"`.
        """
        sources, order, count = sources_of(self.plan), ORDERS[position.order], len(position.places)
        open_blocks = (active_lanes or len(position.own_lanes)) * len(sources)
        interleaved = order.mixes_blocks and self.is_shuffled
        sizes = order.shuffled_block_sizes if self.is_shuffled else order.block_sizes
        key = derive(self.seed, self.peer, position.epoch)
        return Runtime(
            sources=sources,
            session=Session(open_blocks=open_blocks, block_sizes=sizes, interleaved=interleaved, hurried=bool(tracer)),
            order=order,
            lane_count=count,
            consumers=position.consumer.total,
            key=derive(key, "repeat") if repeating else key,
            epochs=None if repeating else self.epochs,
            shapes=lambda items: self.forms[items.origins.item(0, SOURCE)].shapes(items.data),
            threads=threads,
            open_lanes=max(len(position.own_lanes), 1),
            drop_last=self.drop_last,
            tracer=tracer,
            pasts=position.history.pasts if position.history else {},
        )

    def is_empty(self, position: Position) -> bool:
        """Return whether no lane at all has an item. It reads until it finds one."""
        with closing(self.open(position.of_consumer(ALONE), active_lanes=1)) as runtime:
            return not self.has_item(runtime)

    def has_item(self, runtime: Runtime) -> bool:
        return self.plan.open(runtime.sample_lane("").seated(key=runtime.key), None).take(1) is not None

    def prepare(self) -> None:
        """Pin Hub revisions and load the kernels: once, before there are threads or workers to do it again each."""
        for source in sources_of(self.plan).values():
            source.pin()
        # Every stream needs these two kernels.
        texts = pa.record_batch({"text": pa.array(["a"], pa.large_string())})
        is_utf8(Gatherer([texts])(np.arange(1))["text"])
        for task in tasks_of(self.plan):
            task.prepare()
        for _, stage in self.plan.walk():
            stage.prepare()
        if self.source_ids:
            prepare_source_ids()
        if self.budget.tokens:
            self.budget.divide(np.ones(1, np.int64))


def _as_last_released(plan: Stage) -> Stage:
    """Return the plan for a run in an earlier order, whose batches are those that the last release gave."""
    inputs = {name: _as_last_released(stage) for name, stage in plan.inputs().items()}
    return plan.with_inputs(inputs).as_released(NEWEST_ORDER - 1)
