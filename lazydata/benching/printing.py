"""The figures of `bench` in the terminal."""

from collections.abc import Iterator
from typing import IO, Any

from rich.console import Console
from rich.text import Text

from lazydata.base.terminal import one_line, print_table

Figures = dict[str, Any]
_FED_BELOW = 0.01
_COMPARED = {
    "tokens_per_second": ("Tokens per second", ",.0f"),
    "tokens_per_cpu_second": ("Tokens per CPU second", ",.0f"),
    "first_batch_seconds": ("Seconds to first batch", ".2f"),
}


def print_figures(figures: Figures, file: IO[str] | None = None) -> None:
    console = Console(file=file, highlight=False, force_jupyter=False)
    print_table(("Measure", "Value"), _measures(figures), console)
    console.print()
    share = "Share once under way" if "forecast" in figures else "Share"
    print_table(("Stage", "CPU seconds", "Blocked seconds", share), _stages(figures), console)
    console.print()
    print_table(("Wait, ms", "Start", "Median", "95%", "99%", "Longest"), _waits(figures), console)
    if "forecast" in figures:
        console.print("Between steps, the start lasts until every lane has given a batch.")
    if "tokens" in figures.get("datasets", ()):
        console.print()
        print_table(("Compared", "lazydata", "datasets", "Ratio of speeds"), _comparison(figures), console)
    console.print()
    for sentence in _findings(figures):
        console.print(Text(one_line(sentence)), soft_wrap=True)


def _measures(figures: Figures) -> list[tuple[str, str]]:
    return [
        ("Tokens per second", f"{figures['tokens_per_second']:,.0f}"),
        ("Tokens per CPU second", f"{figures['tokens_per_cpu_second']:,.0f}"),
        ("Instances per second", f"{figures['instances_per_second']:,.0f}"),
        ("Loading the recipe and kernels", f"{figures['prepare_seconds']:.2f} s"),
        ("Time to first batch", f"{figures['first_batch_seconds']:.2f} s"),
        ("Peak memory above the imports", f"{figures['peak_memory_mb']:,.0f} MB"),
        ("Measured as", f"1 rank of {figures['ranks']}, with threads={figures['threads']}"),
        ("Rows read", f"{figures['rows']:,}"),
        ("Instances", f"{figures['instances']:,}"),
        ("Tokens", f"{figures['tokens']:,}"),
        ("Padding", f"{figures['padding_share']:.1%}"),
        *((f"Dropped: {reason}", f"{count:,}") for reason, count in figures["dropped"].items()),
        ("Tokenizer", str(figures.get("tokenizer") or "none")),
    ]


def _stages(figures: Figures) -> Iterator[tuple[str, ...]]:
    for stage, share in figures["limit"]["shares"].items():
        times = (figures[kind].get(stage) for kind in ("stage_seconds", "stage_blocked_seconds"))
        yield stage, *("" if seconds is None else f"{seconds:.2f}" for seconds in times), f"{share:.0%}"
    yield "whole process", f"{figures['cpu_seconds']:.2f}", "", ""


def _waits(figures: Figures) -> Iterator[tuple[str, ...]]:
    for name, run in ("At the top rate", figures), ("Between steps", figures.get("forecast")):
        if run:
            seconds = run["first_batch_seconds"], *(run["waits"] or {}).values()
            yield name, *(f"{1e3 * wait:,.2f}" for wait in seconds)


def _comparison(figures: Figures) -> Iterator[tuple[str, ...]]:
    for key, (name, style) in _COMPARED.items():
        ours, theirs = figures[key], figures["datasets"][key]
        more, less = (theirs, ours) if key == "first_batch_seconds" else (ours, theirs)
        yield name, format(ours, style), format(theirs, style), f"{more / less:.2f}" if less else ""


def _findings(figures: Figures) -> Iterator[str]:
    peer, limit, forecast = figures.get("datasets", {}), figures["limit"], figures.get("forecast")
    if "unavailable" in peer:
        yield f"No comparison: {peer['unavailable']}."
    elif peer.get("omits"):
        yield f"The datasets pipeline leaves out {peer['omits']}."
    if peer.get("is_rough"):
        yield "The datasets run was cut off soon after its start, which understates its rate. Raise seconds."
    rate = "Once under way, the rate" if forecast else "The top rate"
    limiting = f"{rate} is limited by '{limit['stage']}', with {limit['share']:.0%} of the time."
    if forecast is None:
        yield f"{limiting} {limit['advice']}"
        return
    is_fed = forecast["wait_share"] < _FED_BELOW
    yield (
        f"The loader {'keeps up' if is_fed else 'falls behind'}: with steps of {forecast['step_time']:g} s, "
        f"a rank would wait for data {forecast['wait_share']:.1%} of the time."
    )
    yield (
        f"Cores needed for data with ranks={figures['ranks']}: {forecast['cores_needed']:.2f}, "
        f"beside those of the training loop. This machine has {forecast['cores']}."
    )
    yield limiting if is_fed else f"{limiting} {limit['advice']}"
    if forecast["is_rough"]:
        yield "The run was short beside the loader's start, so these figures are rough. Raise seconds."
