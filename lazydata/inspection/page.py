"""An inspection as one HTML page. It has no script and fetches nothing, and its own policy forbids both."""

from collections.abc import Sequence
from html import escape
from pathlib import Path

from lazydata.base.errors import LazyDataError
from lazydata.base.terminal import one_line
from lazydata.inspection.decoding import Instance, Stretch
from lazydata.inspection.printing import legend_of
from lazydata.inspection.report import Report
from lazydata.inspection.tables import Cell, Table, dropped_examples, settings_of, tables_of

_HEAD = """<!doctype html>
<html>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
"""


def write_page(report: Report, title: str, path: Path) -> None:
    try:
        path.write_text(page(report, title), encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise LazyDataError(f"cannot write {path}: {error.strerror}; name a file in a folder of yours") from error


def page(report: Report, title: str) -> str:
    """Return the report as the text of an HTML page."""
    style = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
    parts = [
        f"{_HEAD}<title>lazydata: {_text(title)}</title><style>{style}</style>",
        f"<h1>{_text(title)}</h1><p><code>{_text(report.stream)}</code><p class=note>{_text(settings_of(report))}",
        *(f"<p class=warning>{_text(warning)}</p>" for warning in report.warnings),
        "<div class=figures>",
        *map(_table, tables_of(report)),
        "</div>" + "<h2>What the model sees</h2>" * bool(report.instances),
        f"<p class=note>{' &emsp; '.join(map(_line, legend_of(report)))}</p>",
        *map(_instance, report.instances),
        "<h2>What cleaning drops</h2>" * bool(report.cleaning),
        *map(_instance, dropped_examples(report)),
        "</html>\n",
    ]
    return "\n".join(parts)


def _table(table: Table) -> str:
    header = "".join(f"<th>{_text(name)}" for name in table.header)
    rows = "".join(f"<tr>{''.join(map(_cell, row))}" for row in table.rows)
    body = f"<table><tr>{header}{rows}</table>" if rows else ""
    return f"<section><h2>{_text(table.title)}</h2><p class=note>{_text(table.note)}</p>{body}</section>"


def _cell(cell: Cell) -> str:
    if cell.series:
        return f"<td class=series>{_chart(cell.series, cell.is_halved)}"
    if cell.bar is None:
        return f"<td><bdi>{_text(cell.text)}</bdi>"
    return f'<td class=chart><div><span>{_text(cell.text)}</span><b><i style="width:{cell.bar:.1%}"></i></b></div>'


def _chart(series: Sequence[float], is_halved: bool) -> str:
    """Return a picture with a column for each value, as high as its share of the largest."""
    largest = max(series) or 1
    outline = "".join(f"V{100 - 100 * value / largest:.0f}h1" for value in series)
    line = f'<rect x="{len(series) / 2 - 0.04}" width=".08" height="100" fill="#c62828"/>' * is_halved
    shapes = f'<path d="M0 100{outline}V100z"/>{line}'
    return f'<svg viewBox="0 0 {len(series)} 100" preserveAspectRatio=none>{shapes}</svg>'


def _instance(instance: Instance) -> str:
    places = "".join(f"<li>{_text(place)}" for place in instance.places)
    lines = "".join(f"<dt>{_text(name)}<dd dir=auto>{_line(line)}" for name, line in instance.lines.items())
    heading = f"<h3>{_text(instance.title)} <span class=note>{_text(', '.join(instance.facts))}</span></h3>"
    return f"<article>{heading}<ul class=note>{places}</ul><dl>{lines}</dl></article>"


def _line(line: list[Stretch]) -> str:
    return "".join(f"<span class={stretch.role}>{_text(stretch.text)}</span>" for stretch in line)


def _text(text: str) -> str:
    return escape(one_line(text))
