"""The results as a picture: a panel for each work, and a bar for each contender that ran beside the baseline."""

from pathlib import Path

from comparison.results import Results
from comparison.tables import remarks, size_of, speed_rows
from contenders import CONTENDERS
from harness import Figures

_TITLES = {
    "sop-sahajbert": "Bengali sentence order, sahajBERT (Unigram)",
    "sop-mbert": "Bengali sentence order, mBERT (WordPiece)",
    "causal-gpt2": "English causal, GPT-2 (BPE)",
    "mlm-chinese": "Chinese masked LM, BERT (WordPiece)",
    "qa-squad": "SQuAD, DistilBERT (WordPiece)",
    "long-parquet": "A long causal run on Parquet, GPT-2",
    "long-gzip": "A long causal run on gzip, GPT-2",
}
_COLOURS = {"lazydata": "#1565c0", "parquet": "#dddddd", "gzip": "#dddddd", "memmap": "#dddddd"}
_PEER_COLOUR = "#8a8a8a"
_LEFT_OUT = (
    "lazydata-warm",
    "lazydata-warm-2-threads",
    "gzip-2-threads",
    "lazydata-new-tokenizer",
    "lazydata-2-threads",
    "lazydata-10x",
    "lazydata-small",
    "lazydata-small-10x",
    "lazydata-first-ever",
)


def draw(results: Results, path: Path) -> bool:
    """False if there is no ratio to draw."""
    from matplotlib.figure import Figure

    panels = {
        work: bars
        for work, rows in speed_rows(results).items()
        if (bars := {name: row for name, row in rows.items() if "ratio" in row and name not in _LEFT_OUT})
    }
    if not panels:
        return False
    heights = [len(bars) for bars in panels.values()]
    ratios = [row[key] for bars in panels.values() for row in bars.values() for key in ("ratio", "whole_ratio")]
    figure = Figure(figsize=(9, 0.8 + 0.22 * sum(heights) + 0.4 * len(heights)), layout="constrained")
    axes = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axis, (work, bars) in zip(axes, panels.items(), strict=True):
        names = sorted(bars, key=lambda name: bars[name]["ratio"])
        drawn = axis.barh(
            [CONTENDERS[name].title for name in names],
            [bars[name]["ratio"] for name in names],
            color=[_COLOURS.get(name, _PEER_COLOUR) for name in names],
        )
        axis.plot([bars[name]["whole_ratio"] for name in names], range(len(names)), "k|", markersize=8)
        axis.bar_label(drawn, [_label(bars[name]) for name in names], padding=3, fontsize=8)
        axis.set_title(
            _TITLES.get(work, work) + size_of(bars), loc="left", fontsize=10, fontweight="bold", parse_math=False
        )
        axis.set_xscale("log")
        axis.set_xlim(min(ratios) / 2, max(ratios) * 12)
        axis.xaxis.set_major_formatter("{x:g}×")
        axis.tick_params(labelsize=9, which="both", length=0)
        axis.tick_params(which="minor", labelbottom=False)
        axis.grid(axis="x", color="#eeeeee")
        axis.set_axisbelow(True)
        axis.spines[:].set_visible(False)
    caption = "Tokens per CPU second, as a multiple of tuned datasets (log scale)."
    axes[-1].set_xlabel(f"{caption}\nThe ticks and brackets include set-up, with lazydata's caches filled.", fontsize=9)
    figure.savefig(path, dpi=130)
    return True


def _label(row: Figures) -> str:
    rate = f"{row['tokens_per_cpu_second'] / 1e6:,.2f} M/s"
    return ", ".join([f"  {_times(row['ratio'])} ({_times(row['whole_ratio'])})  {rate}", *remarks(row)])


def _times(ratio: float) -> str:
    return f"{ratio:,.{0 if ratio >= 100 else 1 if ratio >= 0.95 else 2}f}×"
