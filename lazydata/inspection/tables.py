"""A report's figures as headings and cells, worded once for the terminal and for the page."""

import math
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from lazydata.inspection.decoding import Instance, Stretch
from lazydata.inspection.report import CleaningStep, Figures, Report, Shares, SourceFigures, StepShares
from lazydata.plan.changing.resuming import LOSSES

_BINS = 8
_MOST_LISTED_STEPS, _MOST_LISTED_SOURCES = 32, 8
_WHY = {
    "null_rows": "The text is null",
    "blank_rows": "The text gives no tokens",
    "unpaired_tokens": "A sentence with no neighbour",
    "final_punctuation_tokens": "It would betray the order",
    "trailing_space_tokens": "Whitespace at the end of a document",
    "missing_answer_rows": "The context does not hold the answer",
    "ambiguous_answer_rows": "The answer is not at its start, but in several other places",
    "tokenless_answer_rows": "The tokenizer removes the whole answer",
    "blank_context_rows": "The context gives no tokens",
    "blank_question_rows": "The question gives no tokens",
    "long_question_tokens": "Cut by max_question",
    "long_input_tokens": "Cut by max_input",
    "long_target_tokens": "Cut by max_target",
    "long_rows": "Longer than max_length",
    "end_of_long_rows": "Kept up to max_length",
    "long_row_tokens": "Cut by max_length",
    "unlabelled_rows": "Nothing to train on within max_length",
    "undesirable_rows": "A column marks it as not to be trained on",
    "row_weights": "A row's weight other than 0 has no effect",
    "empty_answer_rows": "The answer is empty",
    "empty_answer_texts": "An empty answer among others, which is not trained on",
    "unrendered_reasoning_texts": "The template leaves it out, as most do in earlier turns",
    "extra_eos_tokens": "An EOS before the end of the text",
    "reserved_tokens": "A sentinel or EOS that the text spells",
    "long_word_tokens": "The end of a word that is longer than max_length",
    "tokenless_words": "The word gives no tokens",
    "filtered_rows": "Left out by where= or .filter",
    "excluded_rows": "It shares a run of words with a test set",
    "boilerplate_lines": "Taken out of their rows by .clean",
    "filtered_instances": "Left out for their length",
    "other_split_rows": "On the other side of the holdout",
    "damaged_rows": "Unreadable, and skipped by on_error",
    "damaged_blocks": "Unreadable, and skipped by on_error",
    "damaged_files": "Unreadable, and skipped by on_error",
}


class Cell(NamedTuple):
    text: str
    bar: float | None = None
    """The length, from 0 to 1, of a bar to draw beside the text."""
    series: Sequence[float] = ()
    """Values to draw from left to right in place of a text, as heights from 0 to the largest of them."""
    is_halved: bool = False
    """Whether a line stands in the middle of the series."""


class Table(NamedTuple):
    title: str
    note: str
    header: tuple[str, ...]
    rows: list[list[Cell]]


def settings_of(report: Report) -> str:
    """Return the sentence that gives the batch size, lanes, ranks and tokenizer path of a report."""
    tokenizer = f"; tokenizer path: {report.tokenizer}" if report.tokenizer else ""
    limits = {"batch size": report.batch_size, "token budget": report.max_tokens}
    size = "; ".join(f"{name}: {limit}" for name, limit in limits.items() if limit).capitalize()
    return f"{size}; lanes: {report.lanes}; ranks: {report.ranks}{tokenizer}."


def tables_of(report: Report) -> Iterator[Table]:
    if report.changes:
        yield _changes_table(report.changes)
    if report.steps:
        yield from _step_tables(report.steps, report.ranks)
    yield from map(_cleaning_table, report.cleaning)
    if (figures := report.figures) is None:
        return
    yield _columns_table(figures)
    yield _mix_table(figures)
    if figures.lengths:
        yield _lengths_table(figures)
    yield _dropped_table(figures)
    yield _epoch_table(figures)


def _changes_table(changes: list[dict[str, Any]]) -> Table:
    rows: list[tuple[str, ...]] = []
    for change in changes:
        batch = f"{change['slot']:,}" + f" of epoch {change['epoch']}" * bool(change["epoch"])
        texts = [
            *change["differences"],
            *(
                f"{count:,} {LOSSES.get(name, name.replace('_', ' ') + ' were lost')}"
                for name, count in change["counts"].items()
            ),
        ]
        rows += zip_longest([str(change["number"])], [batch], [", ".join(change["words"])], texts, fillvalue="")
    header = "Change", "From batch", "Allowed", "What"
    return Table("Changes", "Batches count those of all ranks.", header, [[*map(Cell, row)] for row in rows])


def _cleaning_table(step: CleaningStep) -> Table:
    title, total = f"{step.verb.capitalize()} ({step.title})", step.sampled_rows
    note = f"Keeps {step.kept_rows / total:.1%} of a sample of {total:,} rows."
    if step.verb == "clean":
        note += (
            " A row counts for the first rule that drops it. 'Only' are those that no other rule would drop. Each chart"
            " has a line at the threshold, and its heights are square roots."
        )
    rows = [
        [
            *(Cell(rule.name), Cell(f"{rule.threshold:g}")),
            *(Cell(f"{count / total:.2%}") for count in (rule.dropped, rule.alone)),
            Cell(f"±{rule.bin_width * len(rule.histogram) / 2:g}"),
            Cell("", series=np.sqrt(rule.histogram).tolist(), is_halved=True),
        ]
        for rule in step.rules
        if rule.histogram
    ]
    return Table(title, note, ("Rule", "At", "Drops", "Only", "Span", "Rows by value"), rows)


def dropped_examples(report: Report) -> Iterator[Instance]:
    """Yield the examples of the rules that matter: those that drop 1% of the rows, or some that no other would."""
    for step in report.cleaning:
        for rule in step.rules:
            for found in rule.examples if rule.alone or 100 * rule.dropped >= step.sampled_rows else ():
                title = f"Dropped by {rule.name}" if rule.histogram else "Excluded, shown from the shared run on"
                facts = [] if found.value is None else [f"{found.value:.5g} against {rule.threshold:g}"]
                yield Instance(title, [found.place], facts, {"text": [Stretch("first", found.text)]})


def _step_tables(steps: StepShares, ranks: int) -> Iterator[Table]:
    for unit, shares in ("items", steps.items), ("tokens", steps.tokens):
        if shares is None:
            continue
        yield _spread_table(unit, shares, steps, ranks)
        if len(shares.totals) <= _MOST_LISTED_STEPS and len(shares.sources) <= _MOST_LISTED_SOURCES:
            yield _each_step_table(unit, shares, steps.first_step)


def _spread_table(unit: str, shares: Shares, steps: StepShares, ranks: int) -> Table:
    """Return a row for each source, with a chart of its share in each step."""

    def ratio(spread: float, independent: float) -> str:
        return f"{spread / independent:.1f}x" if independent and len(shares.totals) > 1 else ""

    rows = [
        [
            Cell(source.name),
            *(Cell(f"{share:.1%}") for share in (source.mean, min(source.by_step), max(source.by_step))),
            Cell(ratio(source.spread, source.independent_spread)),
            Cell("", series=source.by_step),
        ]
        for source in shares.sources
    ]
    note = f"A step is {ranks:,} batch{'es' * (ranks > 1)}, and the first begins with batch {steps.first_batch:,}."
    if times := ratio(shares.spread, shares.independent_spread):
        note += (
            f" Between steps, a share spreads by {100 * shares.spread:.2f} points. Independent draws of "
            f"{'whole batches' if steps.takes_turns else 'items'} would give {100 * shares.independent_spread:.2f}, "
            f"so that is {times}."
        )
    span = f"Steps {steps.first_step:,} to {steps.first_step + len(shares.totals) - 1:,}"
    return Table(f"Shares of {unit}", note, ("Source", "Mean", "Least", "Most", "Spread", span), rows)


def _each_step_table(unit: str, shares: Shares, first_step: int) -> Table:
    rows = [
        [
            Cell(f"{first_step + step:,}"),
            Cell(f"{total:,}"),
            *(Cell(f"{source.by_step[step]:.1%}") for source in shares.sources),
        ]
        for step, total in enumerate(shares.totals)
    ]
    header = ("Step", unit.capitalize(), *(source.name for source in shares.sources))
    return Table(f"{unit.capitalize()} in each step", "", header, rows)


def _columns_table(figures: Figures) -> Table:
    rows = [
        [*map(Cell, (name, kind, source.name))] for source in figures.sources for name, kind in source.columns.items()
    ]
    shown = 2 + (len(figures.sources) > 1)
    return Table("Columns", "Those that are read.", ("Name", "Type", "Source")[:shown], [row[:shown] for row in rows])


def _mix_table(figures: Figures) -> Table:
    header = ("Source", "Rows", "Tokens", "Instances", "Unknown", "Passes", "Steps for a pass")
    rows = [
        [
            Cell(source.name),
            *(Cell(f"{share:.1%}", share) for share in (source.row_share, source.token_share, source.instance_share)),
            Cell(f"{source.unknown_share:.2%}"),
            Cell(f"{source.passes:,.2f}"),
            Cell("not sampled" if source.steps_for_a_pass is None else f"~{source.steps_for_a_pass:,}"),
        ]
        for source in figures.sources
    ]
    shown = range(len(header)) if figures.lengths else (0, 1, 5, 6)
    note = (
        f"In the first {figures.sampled_batches:,} batches, each of which draws on {figures.rows_per_batch:.1f} rows "
        f"in {figures.files_per_batch:.1f} files. Passes are counted {figures.span_of_passes}."
    )
    note += " --by-step shows the shares of each step." * (len(rows) > 1)
    cells = [[row[column] for column in shown] for row in rows]
    return Table("Realised mix", note, tuple(header[column] for column in shown), cells)


def _lengths_table(figures: Figures) -> Table:
    lengths = np.repeat(list(figures.lengths), list(figures.lengths.values()))
    width = -(-int(lengths[-1]) // _BINS)
    shares = np.bincount((lengths - 1) // width) / len(lengths)
    rows = [
        [Cell(f"{number * width + 1} to {min((number + 1) * width, lengths[-1])}"), Cell(f"{share:.1%}", share)]
        for number, share in enumerate(shares.tolist())
    ]
    note = (
        f"Shortest {lengths[0]}, median {lengths[len(lengths) // 2]}, mean {lengths.mean():.0f}, "
        f"longest {lengths[-1]}. Padding fills {figures.padding_share:.1%} of the positions."
    )
    return Table("Lengths and padding", note, ("Tokens", "Instances"), rows)


def _dropped_table(figures: Figures) -> Table:
    rows = [
        [
            Cell(f"{dropped.reason}: {_WHY[dropped.reason]}" if dropped.reason in _WHY else dropped.reason),
            Cell(f"{dropped.count:,}"),
            Cell("" if dropped.share is None else f"{dropped.share:.2%}"),
        ]
        for dropped in figures.dropped
    ]
    scope = "one whole epoch" if figures.counted else "what was read for those batches"
    note = f"In {scope}." if rows else f"Nothing in {scope}."
    note += "".join(f" Repaired: {count:,} {what}." for what, count in figures.repaired.items())
    return Table("Dropped", note, ("Reason", "Count", "Share"), rows)


def _epoch_table(figures: Figures) -> Table:
    def total(amounts: list[int | None], *, counted: bool) -> Cell:
        if None in amounts:
            return Cell("not sampled")
        number = sum(filter(None, amounts))
        return Cell(f"{number:,}" if counted else f"~{round(float(f'{number:.3g}')):,}")

    def row(name: str, sources: list[SourceFigures]) -> list[Cell]:
        return [
            Cell(name),
            total([source.files for source in sources], counted=True),
            Cell(f"{sum(source.stored_bytes for source in sources) / 1e6:,.1f}"),
            total([source.epoch_rows for source in sources], counted=all(source.rows_counted for source in sources)),
            total([source.epoch_instances for source in sources], counted=figures.counted),
            total([source.epoch_tokens for source in sources], counted=figures.counted),
        ]

    rows = [row(source.name, [source]) for source in figures.sources]
    if len(rows) > 1:
        rows.append(row("All", figures.sources))
    note = "Every row once, counted." if figures.counted else "Every row once; ~ marks an estimate from a sample."
    instances = [source.epoch_instances for source in figures.sources]
    if len(figures.sources) > 1:
        note += " Under the weights, sources are read at different paces: see the steps for a pass above."
    elif None not in instances:
        batches = math.ceil(sum(filter(None, instances)) / (figures.items_per_batch or 1))
        note += f" That is {total([batches], counted=False).text} batch{'es' * (batches > 1)} over all ranks."
    shown = 6 if figures.lengths else 4
    header = ("Source", "Files", "Stored MB", "Rows", "Instances", "Tokens")
    return Table("Size of an epoch", note, header[:shown], [cells[:shown] for cells in rows])
