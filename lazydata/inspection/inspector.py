"""The two inspections: of a stream from its start, and of the batches that follow a saved state."""

import io
import json
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from html import escape
from itertools import chain, groupby, islice, zip_longest
from pathlib import Path
from typing import Any

from lazydata.base.errors import LazyDataError, whole_number
from lazydata.inspection import clusters, traps
from lazydata.inspection.checkpoints import states_at
from lazydata.inspection.cleaning import cleaning_steps
from lazydata.inspection.decoding import Instance, decode_instance, decode_row
from lazydata.inspection.figures import estimated_instances, figures_of
from lazydata.inspection.page import page
from lazydata.inspection.printing import print_report
from lazydata.inspection.report import Report
from lazydata.inspection.steps import step_shares
from lazydata.inspection.tally import Tally
from lazydata.inspection.tracing import Trace
from lazydata.order.budget import USUAL_BATCH_SIZE, Budget
from lazydata.order.chunk import KEPT, Chunk
from lazydata.order.lane import Lane
from lazydata.order.slots import ALONE, Consumer, Position
from lazydata.order.stage import Stage, subpath
from lazydata.order.stages.read import Read, sources_of
from lazydata.order.stages.take import Take
from lazydata.order.versions import NEWEST_ORDER
from lazydata.plan.build import Build
from lazydata.plan.changing.resuming import Wording, resumed
from lazydata.plan.job import Job
from lazydata.plan.receipt import Receipt
from lazydata.plan.reprs import expression
from lazydata.plan.state import State, budget_of, sound_state
from lazydata.recipe import load
from lazydata.sources.base.names import is_data_name, is_tar
from lazydata.sources.catalog.splits import DEFAULT_SPLIT
from lazydata.sources.survey import Survey, survey
from lazydata.stream import Stream, source
from lazydata.tasks.task import Task
from lazydata.tasks.tokenizing import TokenizingTask

_SURVEY_BYTES = 32 << 20  # To decode of all sources together.
_CLUSTER_BATCHES, _CLUSTER_SECONDS = 16, 10
_ENDED = "the stream ends before that step; pass an earlier state, or a smaller --skip"


@dataclass(frozen=True, repr=False)
class Inspection:
    """The result of `ld.inspect`. It prints as the command does, and shows as its page in a notebook."""

    report: Report

    @property
    def warnings(self) -> list[str]:
        return self.report.warnings

    def __repr__(self) -> str:
        print_report(self.report, text := io.StringIO())
        return text.getvalue()

    def _repr_html_(self) -> str:
        shown = escape(page(self.report, "Inspection"))
        return f'<iframe sandbox srcdoc="{shown}" style="width:100%;height:40em;border:0"></iframe>'


def inspect(
    stream: Stream,
    batch_size: int | None = None,
    *,
    max_tokens: int | None = None,
    pad_to_multiple_of: int | None = None,
    state: State | str | os.PathLike[str] | None = None,
    receipt: dict[str, Any] | list[dict[str, Any]] | str | os.PathLike[str] | None = None,
    skip: int = 0,
    show: int | None = None,
    seed: int | None = None,
    lanes: int | None = None,
    order: int | None = None,
    world_size: int | None = None,
    workers: int = 0,
    steps: int | None = None,
    by_step: int | None = None,
    batches: int = 256,
    seconds: float = 5,
) -> Inspection:
    """Return what `lazydata inspect` reports, for any stream. The options are its flags; `state` may be a dict."""
    if not isinstance(stream, Stream):
        raise LazyDataError(f"ld.inspect needs a stream, not a {type(stream).__name__}; leave out .batches")
    given = {
        "world_size": world_size,
        "steps": steps,
        "by_step": by_step,
        "batches": batches,
        "skip": skip,
        "show": show,
        "workers": workers,
    }
    for name, value in given.items():
        if value is not None:
            whole_number(name, value, int(name in ("world_size", "steps", "by_step", "batches")))
    if by_step and (show, steps) != (None, None):
        raise LazyDataError("by_step= reports only the shares of each step; leave out show and steps")
    if receipt is not None:
        run = batch_size, max_tokens, pad_to_multiple_of, state, seed, lanes, order, world_size, steps, by_step
        if skip or workers or any(option is not None for option in run):
            raise LazyDataError("a receipt settles the run and the batch by itself; of the options, pass only show")
        return Inspection(_report_of_receipts(stream._plan, receipt, show))
    if state is None and not skip:
        budget = stream._budget(batch_size, max_tokens, pad_to_multiple_of, usual=USUAL_BATCH_SIZE)
        job = Job.checked(stream._plan, budget, seed=seed or 0, lanes=lanes, order=order or NEWEST_ORDER)
        if by_step:
            start = job.start(Consumer(0, world_size or 1)).of_consumer(ALONE)
            return Inspection(_report_by_step(job, start, world_size or 1, range(by_step)))
        show = 4 if show is None else show
        return Inspection(
            _report_from_start(job, world_size or 1, workers, steps, show=show, batches=batches, seconds=seconds)
        )
    if state is None or (seed, lanes, order, steps, workers) != (None, None, None, None, 0):
        raise LazyDataError("skip= needs state=, and a state settles seed, lanes, order, steps and workers by itself")
    saved = _state_of(stream._plan, Path(state)) if isinstance(state, str | os.PathLike) else sound_state(state)
    budget = budget_of(saved)
    if (batch_size, max_tokens) != (None, None) or pad_to_multiple_of:
        stored = budget.options()
        budget = Budget.checked(
            batch_size or stored.get("batch_size") if max_tokens is None else batch_size,
            max_tokens or stored.get("max_tokens"),
            pad_to_multiple_of or stored.get("pad_to_multiple_of"),
        )
    return Inspection(
        _report_after_state(stream._plan, saved, budget, world_size=world_size, skip=skip, show=show, by_step=by_step)
    )


def stream_at(place: str, *, config: str | None, split: str | None, held_out: bool) -> Stream:
    """Return the stream of a recipe, which is any file without the name of a data format, or else of the data there."""
    is_data = is_data_name(place) or is_tar(place) or place.lower().endswith((".zip", ".gz"))
    if not is_data and (
        place.lower().endswith((".yaml", ".yml")) or (os.path.exists(place) and not os.path.isdir(place))
    ):
        if config or split:
            raise LazyDataError("--config and --split apply to data; in a recipe, each source has its own")
        return load(place, held_out=held_out)
    if held_out:
        raise LazyDataError("--held-out applies to a recipe; for data, pass --split")
    return source(place, config, split=split or DEFAULT_SPLIT)


def _report_from_start(
    job: Job, world_size: int, workers: int, steps: int | None, *, show: int, batches: int, seconds: float
) -> Report:
    """Report on the first `batches` of all ranks, and on a whole epoch if that takes at most twice as long."""
    job.prepare()
    tasks, lanes = _tasks_by_source(job.plan), len(job.start(Consumer(0, world_size)).places)
    start, cleaning = Position.start(lanes, job.order), cleaning_steps(job.plan, seconds)
    if emptying := [step for step in cleaning if not step.kept_rows]:
        warning = f".{emptying[0].verb} keeps none of the sample. Check its language and its thresholds."
        return replace(_report(job, start, world_size, []), cleaning=cleaning, warnings=[warning])
    sample, candidates = Tally(tasks), dict[int, list[tuple[int, Chunk, int]]]()
    first_lane: list[Chunk] = []
    with closing(Trace(job, start)) as trace:
        for slot, items in sample.follow(trace, batches, seconds):
            if slot % lanes == 0 and len(first_lane) < _CLUSTER_BATCHES:
                first_lane.append(items)
            for index, number in enumerate(items.sources.tolist()):
                if len(candidates.setdefault(number, [])) < show:
                    candidates[number].append((slot, items, index))
        in_turns = filter(None, chain.from_iterable(zip_longest(*candidates.values())))
        chosen = sorted(islice(in_turns, show), key=lambda choice: (choice[0], choice[2]))
        instances: list[Instance] = []
        for slot, items, index in chosen:
            instances += _instances(trace, tasks, items, [index], f"Batch {slot}")
        found = [
            *trace.runtime.warnings.values(),
            *clusters.cluster_warnings(trace.runtime, first_lane, _CLUSTER_SECONDS),
        ]
        surveys = dict(zip(job.labels.values(), _surveys(job.plan, trace.runtime.lane(0), sample.counts), strict=True))

    epoch = None
    if (estimated_instances(surveys, sample) or math.inf) <= 2 * max(sample.instances.total(), 1000):
        epoch = Tally(tasks)
        with closing(Trace(replace(job, epochs=1), start)) as trace:
            for _ in epoch.follow(trace, math.inf, math.inf):
                pass
    built_together = sum(isinstance(stage, Build) for _, stage in job.plan.walk()) == 1
    size = sample.instances.total() / (sample.batches or 1) if job.budget.tokens else job.budget.items
    figures = figures_of(
        surveys, sample, epoch, built_together=built_together, items_per_batch=size, ranks=world_size, steps=steps
    )
    warnings = chain(
        traps.tokenizer_warnings(surveys, tasks),
        traps.figure_warnings(figures, job.budget),
        traps.weight_warnings(figures, job.plan),
        traps.chat_warnings((epoch or sample).counts),
        found,
        traps.lane_warnings(surveys, job, lanes, world_size * max(workers, 1)),
    )
    report = _report(job, start, world_size, instances)
    return replace(report, figures=figures, cleaning=cleaning, warnings=list(dict.fromkeys(warnings)))


def _surveys(stage: Stage, lane: Lane, counts: Counter[str]) -> list[Survey]:
    """Return a survey of each source, with the rows that are left after `stage` by the `counts` of a sample."""
    if isinstance(stage, Read):
        return [survey(stage.source, lane.demand.columns, _SURVEY_BYTES // max(len(lane.runtime.sources), 2))]
    found = [
        source_survey
        for name, below in stage.inputs().items()
        for source_survey in _surveys(below, stage.input_lane(lane, name), counts)
    ]
    numbers = [lane.runtime.numbers[subpath(lane.path, path)] for path in sources_of(stage)]
    shares = []
    for number in numbers:
        seen = counts[f"into.{id(stage)}.{number}"]
        shares.append(counts[f"out_of.{id(stage)}.{number}"] / seen if seen else 1)
    if isinstance(stage, Take):
        shares = [min(1, stage.count / max(sum(source_survey.rows for source_survey in found), 1))] * len(found)
    return [
        source_survey if share == 1 else source_survey._replace(rows=round(source_survey.rows * share), counted=False)
        for source_survey, share in zip(found, shares, strict=True)
    ]


def _state_of(plan: Stage, path: Path) -> State:
    """Return the state at `path`. Where a checkpoint holds those of several loaders, it is the one that fits `plan`."""
    states = list(map(sound_state, states_at(path)))
    if len(states) == 1:
        return states[0]
    fitting, faults = [], []
    for state in states:
        try:
            _resumed(plan, state, budget_of(state))
            fitting.append(state)
        except LazyDataError as error:
            faults.append(str(error))
    if not fitting:
        raise LazyDataError(f"none of the {len(states)} states in {path} fits. The nearest: {min(faults, key=len)}")
    if len(fitting) > 1:
        raise LazyDataError(
            f"{path} holds {len(fitting)} states of this stream; restore the loader that you mean with dcp.load, and "
            "inspect its state_dict()"
        )
    return fitting[0]


def _resumed(plan: Stage, state: State, budget: Budget) -> tuple[Job, Position]:
    settings = {name: state["recipe"].get(name) for name in ("seed", "epochs", "peer")}
    wording = Wording(allowing=lambda words: "inspect a state that was saved after the change")
    return resumed(Job.checked(plan, budget, **settings), state, wording=wording)


def _report_after_state(
    plan: Stage,
    state: State,
    budget: Budget,
    *,
    world_size: int | None,
    skip: int,
    show: int | None,
    by_step: int | None,
) -> Report:
    """Report the batches of the step that comes `skip` steps after `state`, or the shares of `by_step` steps."""
    job, position = _resumed(plan, state, budget)
    if position.consumer == ALONE and (skip or by_step) and world_size is None:
        flag = "--by-step" if by_step else "--skip"
        raise LazyDataError(f"this state does not tell how many ranks went on from it; pass --world-size with {flag}")
    if position.consumer != ALONE and by_step:
        raise LazyDataError(
            f"--by-step needs the places of all ranks, and this is the state of one of {position.consumer.total}; "
            "pass ld.merge_states([...]) of all of them, or a state from loader.gather_state()"
        )
    if by_step and world_size:
        return _report_by_step(job, position, world_size, range(skip, skip + by_step))
    is_guess = position.consumer == ALONE and world_size is None
    world_size = world_size or position.consumer.total
    if position.consumer != ALONE and world_size != position.consumer.total:
        raise LazyDataError(f"this is the state of one rank of {position.consumer.total}; leave out --world-size")
    job.prepare()
    tasks = _tasks_by_source(job.plan)
    at_once = world_size if position.consumer == ALONE else 1
    instances, found = list[Instance](), False
    with closing(Trace(job, position)) as trace:
        for slot, items in islice(trace, skip * at_once, (skip + 1) * at_once):
            found = True
            title = f"Batch {slot} on rank {slot % world_size}" if world_size > 1 else f"Batch {slot}"
            instances += _instances(trace, tasks, items, range(len(items))[:show], title)
    if not found:
        raise LazyDataError(_ENDED)
    warnings = ["If several ranks went on from this state, pass --world-size to see the batch of each."] * is_guess
    return replace(_report(job, position, world_size, instances), warnings=warnings)


def _report_of_receipts(plan: Stage, given: Any, show: int | None) -> Report:
    """Report the items of a receipt, of a list of them, or of the JSON file that holds either."""
    if isinstance(given, str | os.PathLike):
        try:
            given = json.loads(Path(given).read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise LazyDataError(f"cannot read the receipt {given}: {error}") from None
    receipts = [Receipt.checked(plan, fields) for fields in (given if isinstance(given, list) and given else [given])]
    instances: list[Instance] = []
    for _, group in groupby(receipts, lambda receipt: (receipt.job.fingerprint, receipt.job.budget, receipt.position)):
        first, *others = group  # They share a runtime, so that a source which is held in memory is read once.
        with closing(Trace(first.job, first.position, active_lanes=1)) as trace:
            for receipt in first, *others:
                for lane, items in receipt.chunks(trace.runtime):
                    title = f"Peer {receipt.peer!r}, lane {lane}" if receipt.peer else f"Lane {lane}"
                    tasks = _tasks_by_source(first.job.plan)
                    instances += _instances(trace, tasks, items, range(len(items))[:show], title)
    return _report(receipts[0].job, replace(receipts[0].position, history=None), 1, instances)


def _report_by_step(job: Job, position: Position, world_size: int, steps: range) -> Report:
    """Report each source's share of `steps`, which are counted from a position of the whole job."""
    job.prepare()
    if (shares := step_shares(job, position, world_size, steps)) is None:
        raise LazyDataError(_ENDED)
    return replace(_report(job, position, world_size, []), steps=shares)


def _report(job: Job, position: Position, ranks: int, instances: list[Instance]) -> Report:
    stream, tokenizer = expression(job.plan), job.info().get("tokenizer")
    changes = position.history.summed().changes if position.history else []
    size, tokens, lanes = job.budget.options().get("batch_size"), job.budget.tokens or None, len(position.places)
    return Report(stream, tokenizer, size, tokens, lanes, ranks, instances, changes=changes)


def _instances(
    trace: Trace, tasks: list[Task | None], items: Chunk, indices: Iterable[int], batch: str
) -> Iterator[Instance]:
    """Yield the items at `indices` of the batch with the title `batch`, decoded for people."""
    values, _, lengths, *_ = trace.batch(items)
    kept = [name.removeprefix(KEPT) for name in items.data.schema.names if name.startswith(KEPT)]
    for index in indices:
        places = trace.places(items, index)
        if not isinstance(task := tasks[items.sources[index]], TokenizingTask):
            yield Instance(f"{batch}, {'instance' if task else 'row'} {index}", places, [], decode_row(values, index))
        else:
            facts, lines = decode_instance(task, values, index, int(lengths[index]), kept)
            yield Instance(f"{batch}, instance {index}", places, facts, lines)


def _tasks_by_source(plan: Stage) -> list[Task | None]:
    """Return the task of each source, by its number. Either all the sources of a plan have a task, or none has."""
    tasks = [stage.task for _, stage in plan.walk() if isinstance(stage, Build) for _ in sources_of(stage)]
    return [*tasks] or [None] * len(sources_of(plan))
