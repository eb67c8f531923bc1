"""Output that shows users' text as text. Results go to stdout and progress to stderr."""

import re
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

_CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Return `text` with every character that could steer a terminal spelled out. Line feeds stay."""
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text)


def one_line(text: str) -> str:
    """Return `printable(text)` with line feeds shown too, so that data cannot pass for a line of the report."""
    return printable(text.replace("\n", "↵"))


def progress_bar() -> Progress:
    """Return a bar that disappears when it is done, and never shows in a pipe."""
    console = Console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], console: Console | None = None) -> None:
    """Print a table with a column of names on the left, then columns of figures."""
    table = Table(box=None, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(Text(printable(title)), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    (console or Console()).print(table)
