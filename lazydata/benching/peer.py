"""A plan written again as a streaming `datasets` pipeline, and timed."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import datasets

from lazydata.benching.meter import Meter
from lazydata.benching.peer_steps import DOCUMENTS_PER_CALL, FORMATS, streamed_rows
from lazydata.benching.peer_tasks import NoEquivalent, PeerTask, peer_task
from lazydata.benching.runs import LONG_START_SHARE, timed_run
from lazydata.order.stage import Stage
from lazydata.order.stages.cut import Cut
from lazydata.order.stages.mix import Mix, Turns
from lazydata.order.stages.read import Read
from lazydata.order.stages.rename import Rename
from lazydata.order.stages.shuffle import Shuffle
from lazydata.order.stages.take import Take
from lazydata.order.stages.user_code import UserCode
from lazydata.plan.build import Build, tasks_of
from lazydata.sources.catalog.hub import HubSplit
from lazydata.sources.file_source import FileSource
from lazydata.tasks.task import Task

_HUB_ARGUMENTS = {"config": "name", **{name: name for name in ("split", "revision", "data_files", "data_dir")}}


def time_datasets(
    plan: Stage, meter: Meter, *, batch_size: int, ranks: int, seconds: float, epochs: int
) -> dict[str, Any]:
    """Return the figures of the equivalent pipeline on the first rank, or under "unavailable" why there are none."""
    counts: Counter[str] = Counter()
    try:
        peers = {id(task): peer_task(task) for task in _tasks_of_one_kind(plan)}
        first = next(iter(peers.values()))
        batches = _batches(_translated(plan, None, peers, ranks), first, batch_size, epochs, counts)
        # `datasets` sleeps for 5 s whenever a shuffle or mix of Parquet ends, which is not part of its rate.
        with mock.patch.object(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0, create=True):
            run = timed_run(batches, meter, seconds=seconds)
    except NoEquivalent as reason:
        return {"unavailable": str(reason)}
    except Exception as error:  # lazydata reads much that `datasets` does not, and its own figures still stand.
        return {"unavailable": f"the datasets pipeline failed on this data with {error!r:.300}"}
    if not run.waits:
        return {"unavailable": "the datasets pipeline gave no batch"}
    is_rough = run.seconds - run.waits[0] >= seconds and run.waits[0] > LONG_START_SHARE * run.seconds
    return {**counts, **run.rates(counts["tokens"], counts["instances"]), "omits": first.omits, "is_rough": is_rough}


def _tasks_of_one_kind(plan: Stage) -> list[Task]:
    if not (tasks := tasks_of(plan)):
        raise NoEquivalent("the stream has no task")
    if isinstance(plan, Turns) or len(set(map(type, tasks))) > 1:
        raise NoEquivalent("one datasets pipeline has one collator, and this stream mixes tasks")
    return tasks


def _batches(instances: Any, task: PeerTask, batch_size: int, epochs: int, counts: Counter[str]) -> Iterator[Any]:
    for epoch in range(epochs):
        instances.set_epoch(epoch)
        for columns in instances.iter(batch_size):
            counts.update(tokens=sum(map(len, columns["input_ids"])), instances=len(columns["input_ids"]))
            yield task.collate([dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)])


def _translated(stage: Stage, columns: list[str] | None, peers: dict[int, PeerTask], ranks: int) -> Any:
    """Return the `IterableDataset` for `stage`. Only its `columns` are needed, and None stands for all."""
    translated = partial(_translated, peers=peers, ranks=ranks)
    match stage:
        case Read():
            return _first_share(_rows(stage, columns), ranks)
        case Build():
            task = peers[id(stage.task)]
            rows = translated(stage.input, task.columns).select_columns(task.columns)
            return rows.map(task.instances, batched=True, batch_size=DOCUMENTS_PER_CALL, remove_columns=task.columns)
        case Shuffle():
            return translated(stage.input, columns).shuffle(seed=0, buffer_size=stage.size)
        case Take():
            return translated(stage.input, columns).take(-(-stage.count // ranks))
        case Rename():
            rows = translated(stage.input, None)
            rows = rows.remove_columns([old for old, new in stage.names.items() if new is None])
            return rows.rename_columns({old: new for old, new in stage.names.items() if new is not None})
        case UserCode():
            if stage.with_key or stage.batched == "arrow":
                raise NoEquivalent(f"datasets cannot call a .{stage.name} with with_key or batched='arrow' as it is")
            verb = getattr(translated(stage.input, None), stage.name)
            return verb(stage.function, batched=bool(stage.batched), batch_size=DOCUMENTS_PER_CALL)
        case Mix():
            if stage.by_tokens or len(stage.schedule) > 1:
                raise NoEquivalent("datasets mixes neither by tokens nor by a schedule")
            branches = [translated(branch, columns) for branch in stage.branches.values()]
            shares = [weight / sum(stage.schedule[0]) for weight in stage.schedule[0]]
            until: Any = "first_exhausted" if stage.ends_with_first else "all_exhausted"
            return datasets.interleave_datasets(branches, shares, seed=0, stopping_strategy=until)
        case Cut():  # The peer's map has cut the sequences already.
            return translated(stage.input, columns)
    raise NoEquivalent(f"datasets has no step like {stage.name!r}; compare without it")


def _first_share(rows: Any, ranks: int) -> Any:
    """Return the first rank's rows. `split_dataset_by_node` may divide only after the maps, and so repeat them."""
    if rows.num_shards % ranks == 0:
        return rows.shard(ranks, 0) if ranks > 1 else rows
    return rows.filter(lambda _, places: [place % ranks == 0 for place in places], with_indices=True, batched=True)


def _rows(read: Read, columns: list[str] | None) -> Any:
    source = read.source
    if not isinstance(source, FileSource):
        raise NoEquivalent("the source is a datasets object already")
    formats = sorted(set(map(source._format_of, source.files)))
    if len(formats) > 1 or formats[0] not in FORMATS or source._options:
        described = " and ".join(formats) + (" with options" if source._options else "")
        raise NoEquivalent(f"bench gives datasets only plain {', '.join(FORMATS)}, and '{source.name}' is {described}")
    stored_names = {new: old for old, new in source._columns.pairs or ()}
    wanted = columns or list(stored_names)
    stored = [stored_names.get(name, name) for name in wanted] or None
    if isinstance(source._origin, HubSplit) and read.arguments:
        options = {theirs: read.arguments[ours] for ours, theirs in _HUB_ARGUMENTS.items() if ours in read.arguments}
        options |= {"columns": stored} if formats == ["parquet"] and stored else {}
        rows = datasets.load_dataset(read.arguments["what"], streaming=True, **{"split": "train"} | options)
    else:
        rows = streamed_rows(formats[0], [file.location for file in source.files], stored)
    renamed = {old: new for new, old in stored_names.items() if new != old and new in wanted}
    return rows.rename_columns(renamed) if renamed else rows
