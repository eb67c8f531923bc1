"""The two inspections: of a stream from its start, and of the batches that follow a saved state."""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain, islice, zip_longest
from typing import cast

from lazydata.build import Build
from lazydata.errors import LazyDataError
from lazydata.inspection import clusters, traps
from lazydata.inspection.decoding import Instance, decode_instance, decode_row
from lazydata.inspection.figures import estimated_instances, figures_of
from lazydata.inspection.report import Report
from lazydata.inspection.tally import Tally
from lazydata.inspection.tracing import Trace
from lazydata.job import Job
from lazydata.order.chunk import KEPT, Chunk
from lazydata.order.read import sources_of
from lazydata.order.slots import ALONE, Consumer, Position
from lazydata.order.stage import Stage
from lazydata.order.state import State, check_shape, restore
from lazydata.reprs import expression
from lazydata.sources.file_source import FileSource
from lazydata.sources.survey import survey
from lazydata.tasks.tokenizing import TokenizingTask

_SURVEY_BYTES = 32 << 20  # To decode of all sources together.
_CLUSTER_BATCHES, _CLUSTER_SECONDS = 16, 10


def inspect_start(
    job: Job, world_size: int, workers: int, steps: int | None, *, show: int, batches: int, seconds: float
) -> Report:
    """Looks at the first `batches` of all ranks, and at a whole epoch if that takes at most twice as long."""
    job.prepare()
    tasks, lanes = _tasks_by_source(job.plan), len(job.start(Consumer(0, world_size)).places)
    sample, candidates = Tally(tasks), dict[int, list[tuple[int, Chunk, int]]]()
    first_lane: list[Chunk] = []
    with closing(Trace(job, Position.start(lanes, job.order))) as trace:
        for slot, items in sample.follow(trace, batches, seconds):
            first_lane += [items] * (slot % lanes == 0 and len(first_lane) < _CLUSTER_BATCHES)
            for index, source in enumerate(items.sources.tolist()):
                if len(candidates.setdefault(source, [])) < show:
                    candidates[source].append((slot, items, index))
        in_turns = filter(None, chain.from_iterable(zip_longest(*candidates.values())))
        chosen = sorted(islice(in_turns, show), key=lambda choice: (choice[0], choice[2]))
        instances: list[Instance] = []
        for slot, items, index in chosen:
            instances += _instances(trace, tasks, items, [index], f"Batch {slot}")
        found = [*trace.runtime.warnings.values(), *clusters.in_batches(trace.runtime, first_lane, _CLUSTER_SECONDS)]

    sources, budget = sources_of(job.plan), _SURVEY_BYTES // max(len(tasks), 2)
    surveys = {
        label: survey(cast(FileSource, source), task.columns if task else None, budget)
        for label, source, task in zip(job.labels.values(), sources.values(), tasks, strict=True)
    }
    epoch = None
    if (estimated_instances(surveys, sample) or math.inf) <= 2 * max(sample.instances.total(), 1000):
        epoch = Tally(tasks)
        with closing(Trace(replace(job, epochs=1), Position.start(lanes, job.order))) as trace:
            for _ in epoch.follow(trace, math.inf, math.inf):
                pass
    built_together = sum(isinstance(stage, Build) for _, stage in job.plan.walk()) == 1
    run = steps and steps * world_size * job.batch_size
    figures = figures_of(surveys, sample, epoch, built_together=built_together, run=run)
    warnings = chain(
        traps.in_tokenizers(surveys, tasks),
        *(
            traps.in_stores(cast(FileSource, source), task)
            for source, task in zip(sources.values(), tasks, strict=True)
        ),
        traps.in_figures(figures, job.batch_size),
        found,
        traps.in_lanes(surveys, job, lanes, world_size * max(workers, 1)),
    )
    return replace(_report(job, lanes, world_size, instances), figures=figures, warnings=list(dict.fromkeys(warnings)))


def inspect_state(
    plan: Stage, state: State, *, batch_size: int | None, world_size: int | None, skip: int, show: int | None
) -> Report:
    """The batches of the step that comes `skip` steps after `state`: one rank's, or all for a merged state."""
    check_shape(state)
    settings = {name: state["recipe"].get(name) for name in ("seed", "epochs", "peer")}
    job = Job.checked(plan, batch_size or state["batch_size"], **settings)
    position = restore(state, job.plan, fingerprint=job.fingerprint, batch_size=job.batch_size)
    if position.consumer == ALONE and skip and world_size is None:
        raise LazyDataError("this state does not tell how many ranks went on from it; pass --world-size with --skip")
    is_guess, world_size = position.consumer == ALONE and world_size is None, world_size or position.consumer.total
    if position.consumer != ALONE and world_size != position.consumer.total:
        raise LazyDataError(f"this is the state of one rank of {position.consumer.total}; leave out --world-size")
    job.prepare()
    tasks, at_once = _tasks_by_source(job.plan), world_size if position.consumer == ALONE else 1
    instances, found = list[Instance](), False
    with closing(Trace(job, position)) as trace:
        for slot, items in islice(trace, skip * at_once, (skip + 1) * at_once):
            title, found = f"Batch {slot}" + (f" on rank {slot % world_size}" if world_size > 1 else ""), True
            instances += _instances(trace, tasks, items, range(len(items))[:show], title)
    if not found:
        raise LazyDataError("the stream ends before that step; pass an earlier state, or a smaller --skip")
    warnings = ["If several ranks went on from this state, pass --world-size to see the batch of each."] * is_guess
    return replace(_report(job, len(position.places), world_size, instances), warnings=warnings)


def _report(job: Job, lanes: int, ranks: int, instances: Iterable[Instance]) -> Report:
    return Report(expression(job.plan), job.info().get("tokenizer"), job.batch_size, lanes, ranks, list(instances))


def _instances(
    trace: Trace, tasks: list[TokenizingTask | None], items: Chunk, indices: Iterable[int], batch: str
) -> Iterator[Instance]:
    values, _, lengths, *_ = trace.batch(items)
    kept = [name.removeprefix(KEPT) for name in items.data.schema.names if name.startswith(KEPT)]
    for index in indices:
        places = trace.places(items, index)
        if (task := tasks[items.sources[index]]) is None:
            yield Instance(f"{batch}, row {index}", places, [], decode_row(values, index))
        else:
            facts, lines = decode_instance(task, values, index, int(lengths[index]), kept)
            yield Instance(f"{batch}, instance {index}", places, facts, lines)


def _tasks_by_source(plan: Stage) -> list[TokenizingTask | None]:
    """A recipe has built-in tasks only, and either all of its sources have one or none has."""
    builds = [stage for _, stage in plan.walk() if isinstance(stage, Build)]
    tasks = [cast(TokenizingTask, build.task) for build in builds for _ in sources_of(build)]
    return [*tasks] or [None] * len(sources_of(plan))
