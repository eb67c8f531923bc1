"""The results as Markdown. Every ratio is between runs of one invocation."""

import re
from collections.abc import Iterable, Iterator, Sequence
from operator import ge, gt, le, lt

from comparison.results import Results
from comparison.trials import COMMANDS
from contenders import BASELINE, CONTENDERS
from contenders.works import HEADLINE, LONG, LONG_GZIP
from harness import Figures
from lazydata.base.terminal import printable

SHUFFLING, START_UP = "shuffle", "start-up"
_COLUMNS = {
    "tokens_per_cpu_second": ("Tokens per CPU s", ",.0f"),
    "cpu_range": ("CPU s, and their range", ""),
    "ratio": ("Times `datasets`", ",.1f"),
    "whole_ratio": ("With set-up", ",.1f"),
    "tokens_per_second": ("Tokens per wall s", ",.0f"),
    "prepare_seconds": ("Set-up s", ".2f"),
    "first_batch_seconds": ("First batch s", ".2f"),
    "resume_seconds": ("Resume s", ".2f"),
    "peak_memory_mb": ("Peak MB", ",.0f"),
    "runs": ("Runs", "d"),
    "invocation": ("Invocation", "d"),
}
_BOUNDS = {ge: "at least", gt: "over", le: "at most", lt: "under"}
_RATE, _PREPARED = "tokens_per_cpu_second", "prepared_rate"
# What is compared; the work; the figure; the contenders above and below the line; the bound.
_TARGETS = (
    ("sahajBERT with the encoder's preparation, times `datasets`", HEADLINE, _PREPARED, "lazydata", BASELINE, ge, 25),
    ("mBERT with the encoder's preparation, times `datasets`", "sop-mbert", _PREPARED, "lazydata", BASELINE, ge, 14),
    *(
        (f"Set-up of {work}, times that of `datasets`", work, "prepare_seconds", "lazydata", BASELINE, le, 2)
        for work in (HEADLINE, "sop-mbert", "causal-gpt2")
    ),
    ("mBERT, times the tokie pipeline", "sop-mbert", _RATE, "lazydata", "tokie", gt, 1),
    ("English GPT-2, times `datasets`", "causal-gpt2", _RATE, "lazydata", BASELINE, ge, 12),
    ("Chinese BERT, times `datasets`", "mlm-chinese", _RATE, "lazydata", BASELINE, ge, 8),
    ("English GPT-2, times the gigatoken loop", "causal-gpt2", _RATE, "lazydata", "gigatoken", gt, 1),
    ("English GPT-2, times the tokenizers 1.0 loop", "causal-gpt2", _RATE, "lazydata", "tokenizers-1", gt, 1),
    ("Chinese BERT, times the tokenizers 1.0 loop", "mlm-chinese", _RATE, "lazydata", "tokenizers-1", gt, 1),
    ("Long second pass, times the cost of Parquet decoding", LONG, "cpu_seconds", "lazydata-warm", "parquet", le, 3),
    ("The same on gzip, times `gzip.decompress`", LONG_GZIP, "cpu_seconds", "lazydata-warm", "gzip", le, 2),
    ("The same for sentence order, on 51 MB of Parquet", HEADLINE, "cpu_seconds", "lazydata-warm", "parquet", le, 3),
    ("Ten times the data, times the CPU time", HEADLINE, "cpu_seconds", "lazydata-10x", "lazydata", le, 11),
    ("Ten times the data, times the memory", HEADLINE, "peak_memory_mb", "lazydata-10x", "lazydata", le, 1.1),
    (
        "The same, with windows that one copy fills",
        HEADLINE,
        "peak_memory_mb",
        "lazydata-small-10x",
        "lazydata-small",
        le,
        1.1,
    ),
)


def speed_rows(results: Results) -> dict[str, dict[str, Figures]]:
    """For each work, the figures of each contender. The baseline's are those that lazydata's ratio rests on."""
    rows = {
        work: {n: results.row(work, n, BASELINE) for n in CONTENDERS if n in results.names("contender", work=work)}
        for work in results.names("work")
        if work not in (SHUFFLING, START_UP)
    }
    for work, by_contender in rows.items():
        if pair := results.together(work, BASELINE, "lazydata"):
            by_contender[BASELINE] = {**pair[0], "ratio": 1.0, "whole_ratio": 1.0}
    return rows


def markdown(results: Results) -> str:
    parts = [_table("Targets", ["", "Target", "Measured", "Met"], _targets(results))]
    for work, rows in speed_rows(results).items():
        header = ["", *(heading for heading, _ in _COLUMNS.values()), "Notes"]
        parts.append(
            _table(_text(work) + size_of(rows), header, (_speed(name, figures) for name, figures in rows.items()))
        )
    if names := results.names("contender", work=SHUFFLING):
        header = ["", "Labels in a batch", "Perfect shuffle", "Quality", "Notes"]
        parts.append(_table("Shuffle quality", header, (_quality(n, results.latest(SHUFFLING, n)) for n in names)))
    parts.append(_table("Invocations", ["", "Date", "Machine", "Load at start", "Versions"], _invocations(results)))
    return "\n".join(parts)


def size_of(rows: dict[str, Figures]) -> str:
    """Return the size of a work's text, as words to follow its name."""
    if not (figures := next((figures for figures in rows.values() if "megabytes" in figures), None)):
        return ""
    copies = f" in {figures['copies']} equal copies" if "copies" in figures else ""
    return f", {figures['megabytes']:.3g} MB of text{copies}"


def remarks(figures: Figures) -> list[str]:
    """What a rate must not be read without."""
    notes = [figures[key] for key in ("absent", "slice") if key in figures]
    if "wrong_documents" in figures:
        notes.append(f"wrong ids in {figures['wrong_documents']:,} of {figures['documents']:,} documents")
    return notes


def _speed(name: str, figures: Figures) -> list[str]:
    notes = remarks(figures) + (["resumes at another batch"] if figures.get("resume_exact") is False else [])
    cells = (format(figures[key], spec) if key in figures else "" for key, (_, spec) in _COLUMNS.items())
    return [CONTENDERS[name].title, *cells, _text("; ".join(notes))]


def _quality(name: str, figures: Figures) -> list[str]:
    keys = ("labels_per_batch", "perfect_labels_per_batch", "quality")
    cells = (f"{figures[key]:.2f}" if key in figures else "" for key in keys)
    return [CONTENDERS[name].title.partition(",")[0], *cells, _text("; ".join(remarks(figures)))]


def _targets(results: Results) -> Iterator[list[str]]:
    measured = []
    for title, work, figure, above, below, holds, bound in _TARGETS:
        pair = results.together(work, above, below)
        measured.append((title, holds, bound, pair[0][figure] / pair[1][figure] if pair else None))
    zlib_gain = _gain(results, LONG_GZIP, "gzip")
    for work in LONG, LONG_GZIP:
        gain = _gain(results, work, "lazydata-warm")
        measured.append(
            (f"The gain from a second thread on {work}, times zlib's", ge, 0.9, gain and zlib_gain and gain / zlib_gain)
        )
    for command in COMMANDS:
        alone = results.together(START_UP, command)
        measured.append((f"`{command}`, seconds", lt, 0.5, alone[0]["seconds"] if alone else None))
    for title, holds, bound, value in measured:
        outcome = ["not measured", ""] if value is None else [f"{value:.2f}", "yes" if holds(value, bound) else "no"]
        yield [title, f"{_BOUNDS[holds]} {bound}", *outcome]


def _gain(results: Results, work: str, name: str) -> float | None:
    """Return how many times as fast a contender is on two threads, by the clock."""
    pair = results.together(work, name, f"{name}-2-threads")
    return pair[0]["seconds"] / pair[1]["seconds"] if pair else None


def _invocations(results: Results) -> Iterator[list[str]]:
    for number, invocation in enumerate(results.invocations, 1):
        versions = ", ".join(f"{name} {version}" for name, version in invocation["versions"].items() if version)
        yield [str(number), invocation["date"][:10], invocation["machine"], str(invocation["load"]), versions]


def _text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&]", r"\\\g<0>", printable(" ".join(text.split())))


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join([f"#### {title}", "", *lines, ""])
