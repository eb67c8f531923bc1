"""An inspection's instances and figures in the terminal."""

import math
from collections.abc import Sequence
from typing import IO

import numpy as np
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from lazydata.base.terminal import one_line, print_table
from lazydata.inspection.decoding import Instance, Stretch
from lazydata.inspection.report import Report
from lazydata.inspection.tables import Cell, Table, dropped_examples, settings_of, tables_of

_BAR = 8
_HEIGHTS = "·▁▂▃▄▅▆▇█"
_FEWEST_MARKS = 24
# A role's style, and the marks that still tell it where there is no colour.
_LOOKS = {
    "first": ("", "{}"),
    "second": ("cyan", "{}"),
    "special": ("bold blue", "{}"),
    "unknown": ("bold white on red", "{}"),
    "masked": ("red", "⟦{}→"),
    "label": ("green", "{}⟧"),
    "answer": ("bold black on yellow", "⟪{}⟫"),
    "trained": ("green", "⟦{}⟧"),
}
_LEGEND = {
    "second": [Stretch("second", "every second segment")],
    "masked": [Stretch("masked", "what the model sees"), Stretch("label", "what it must predict")],
    "answer": [Stretch("answer", "the answer")],
    "trained": [Stretch("trained", "what is trained")],
    "unknown": [Stretch("unknown", "an unknown token")],
}


def legend_of(report: Report) -> list[list[Stretch]]:
    """Return a sample of each role that occurs in the report's instances."""
    roles = {stretch.role for instance in report.instances for line in instance.lines.values() for stretch in line}
    return [sample for role, sample in _LEGEND.items() if role in roles]


def print_report(report: Report, file: IO[str] | None = None) -> None:
    console = Console(file=file, soft_wrap=True, highlight=False, force_jupyter=False)
    console.print(Text(one_line(report.stream), "bold"), Text(one_line(settings_of(report))), sep="\n")
    # Without colour, only the roles that have marks of their own can be told.
    if legend := [sample for sample in legend_of(report) if console.color_system or _LOOKS[sample[0].role][1] != "{}"]:
        console.print(Text("Shown: ") + Text(", ").join(map(_text, legend)))
    for instance in *report.instances, *dropped_examples(report):
        _print_instance(console, instance)
    for table in tables_of(report):
        console.print(Text.assemble("\n", (table.title, "bold underline"), "  ", one_line(table.note)))
        if table.rows:
            marks = _room_for_marks(table, console.width)
            rows = ([_drawn(cell, marks) for cell in row] for row in table.rows)
            print_table([one_line(title) for title in table.header], rows, console)
    if report.figures:
        console.print(Text.assemble("\n", ("Warnings", "bold underline"), "" if report.warnings else "  None."))
    for warning in report.warnings:
        console.print(Text(f"! {one_line(warning)}", "yellow"))


def _print_instance(console: Console, instance: Instance) -> None:
    console.print(Text.assemble("\n", (instance.title, "bold"), "  ", one_line(", ".join(instance.facts))))
    for place in instance.places:
        console.print(Text(f"from {one_line(place)}", "dim"))
    for name, line in instance.lines.items():
        console.print(Text.assemble((f"{one_line(name)}: ", "bold"), _text(line)))


def _text(line: list[Stretch]) -> Text:
    return Text.assemble(*((_LOOKS[part.role][1].format(one_line(part.text)), _LOOKS[part.role][0]) for part in line))


def _room_for_marks(table: Table, width: int) -> int:
    """Return how many characters the texts of a table's other columns leave for a chart in its last."""
    columns = zip(table.header, *([cell.text for cell in row] for row in table.rows), strict=True)
    widths = [max(cell_len(one_line(text)) for text in column) + 2 for column in columns]
    return max(width - sum(widths[:-1]), _FEWEST_MARKS)


def _chart(series: Sequence[float], marks: int) -> str:
    """Return a mark for each value. If there are too many, each stretch shows its value furthest from the mean."""
    values = np.array(series)
    stretches = np.split(values, range(0, len(values), -(-len(values) // marks))[1:])
    shown = [stretch[np.abs(stretch - values.mean()).argmax()] for stretch in stretches]
    return "".join(_HEIGHTS[math.ceil(value / values.max() * (len(_HEIGHTS) - 1)) if value else 0] for value in shown)


def _drawn(cell: Cell, marks: int) -> str:
    if cell.series:
        chart = _chart(cell.series, marks)
        return f"{chart[: len(chart) // 2]}│{chart[len(chart) // 2 :]}" if cell.is_halved else chart
    bar = "" if cell.bar is None else "▇" * round(cell.bar * _BAR) + " "
    return bar + one_line(cell.text)
