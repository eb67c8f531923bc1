"""From the sums over a sample, and a look at each source, to the realised mix and the size of an epoch."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from lazydata.base.values.json_text import JSON
from lazydata.inspection.report import Dropped, Figures, SourceFigures
from lazydata.inspection.tally import Tally
from lazydata.order.lane import counts_under
from lazydata.order.stages.where import HIDDEN
from lazydata.sources.survey import Survey


class _EpochSize(NamedTuple):
    """The size of one epoch of a source. None stands for a figure that the sample does not tell."""

    rows: int
    instances: int | None
    tokens: int | None


def figures_of(
    surveys: dict[str, Survey],
    sample: Tally,
    epoch: Tally | None,
    *,
    built_together: bool,
    items_per_batch: float,
    ranks: int,
    steps: int | None,
) -> Figures:
    """Return the figures for a run that has `steps`, in which each of its `ranks` gets a batch.

    `epoch` covers every row once, where that was quick.
    """
    numbers, step = range(len(surveys)), (items_per_batch * ranks) or 1
    sizes = [_epoch_size(number, survey.rows, sample, epoch) for number, survey in enumerate(surveys.values())]
    if built_together:
        # One task gets the rows just as they were mixed, so its counts are free of the shuffle's chance.
        rows = [float(sample.counts[f"built_rows.{number}"]) for number in numbers]
        tokens = [sample.counts[f"built_tokens.{number}"] for number in numbers]
    else:
        rows = [sample.instances[number] * _ratio(size.rows, size.instances or 0) for number, size in enumerate(sizes)]
        tokens = [sample.tokens[number] for number in numbers]
    passes = [_ratio(read, size.rows) for read, size in zip(rows, sizes, strict=True)]
    steps_so_far = sum(share * (size.instances or 0) for share, size in zip(passes, sizes, strict=True)) / step
    scale = 1 / min(filter(None, passes), default=1) if steps is None else _ratio(steps, steps_so_far)
    sources = [
        SourceFigures(
            name=name,
            columns=_columns(survey),
            files=survey.files,
            stored_bytes=survey.stored_bytes,
            row_share=_share(rows, number),
            instance_share=_ratio(sample.instances[number], sample.instances.total()),
            token_share=_share(tokens, number),
            unknown_share=_ratio(sample.counts[f"built_unknown.{number}"], sample.counts[f"built_tokens.{number}"]),
            rows_counted=survey.counted or epoch is not None,
            epoch_rows=sizes[number].rows,
            epoch_instances=sizes[number].instances,
            epoch_tokens=sizes[number].tokens,
            passes=passes[number] * scale,
            steps_for_a_pass=math.ceil(round(steps_so_far / passes[number], 6)) if passes[number] else None,
        )
        for number, (name, survey) in enumerate(surveys.items())
    ]
    counts = +(epoch or sample).counts
    return Figures(
        sampled_batches=sample.batches,
        counted=epoch is not None,
        passes_are_of_run=steps is not None,
        items_per_batch=items_per_batch,
        rows_per_batch=_ratio(sample.rows_met, sample.batches),
        files_per_batch=_ratio(sample.files_met, sample.batches),
        sources=sources,
        lengths=dict(sorted(sample.lengths.items())),
        padding_share=_ratio(sample.positions - sample.tokens.total(), sample.positions),
        dropped=_dropped(counts),
        repaired=counts_under("repaired.", counts),
    )


def estimated_instances(surveys: dict[str, Survey], sample: Tally) -> int | None:
    """Return the instances in one epoch of all sources, or None if the sample has not reached every source."""
    sizes = [_epoch_size(number, survey.rows, sample, None).instances for number, survey in enumerate(surveys.values())]
    return None if None in sizes else sum(filter(None, sizes))


def _epoch_size(number: int, rows: int, sample: Tally, epoch: Tally | None) -> _EpochSize:
    """Return the size of an epoch of source `number`: counted in `epoch`, or else estimated from `sample`."""
    if sample.tasks[number] is None:
        rows = epoch.instances[number] if epoch else rows
        return _EpochSize(rows, rows, None)
    if epoch:
        return _EpochSize(
            epoch.counts[f"built_rows.{number}"], epoch.instances[number], epoch.counts[f"built_tokens.{number}"]
        )
    if not sample.instances[number]:
        return _EpochSize(rows, None, None)
    if not sample.tokens[number]:  # A user's task may make no ids.
        made = _ratio(sample.counts[f"built_instances.{number}"], sample.counts[f"built_rows.{number}"])
        return _EpochSize(rows, round(rows * made), 0)
    tokens = rows * _ratio(sample.counts[f"built_tokens.{number}"], sample.counts[f"built_rows.{number}"])
    return _EpochSize(rows, round(tokens * sample.instances[number] / sample.tokens[number]), round(tokens))


def _columns(survey: Survey) -> dict[str, str]:
    schema = survey.head.schema if survey.head else []
    return {
        field.name.removeprefix(HIDDEN): "JSON" if field.type == JSON else str(field.type).replace("large_", "")
        for field in schema
    }


def _dropped(counts: Counter[str]) -> list[Dropped]:
    read = {
        "rows": sum(counts_under("rows.", counts).values()) + counts["dropped.damaged_rows"],
        "tokens": counts["tokens"],
    }
    return [
        Dropped(reason, count, count / total if (total := read.get(reason.rpartition("_")[2])) else None)
        for reason, count in counts_under("dropped.", counts).items()
    ]


def _share(amounts: Sequence[float], number: int) -> float:
    return _ratio(amounts[number], sum(amounts))


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
