"""`lazydata bench`: drain a recipe's loader as fast as it will go."""

from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any

import lazydata as ld
from lazydata.base.terminal import print_table, progress_bar
from lazydata.cli.meter import Meter


def measure(
    recipe: Path, *, batch_size: int, seconds: float, epochs: int, threads: int | None, max_tokens: int | None = None
) -> dict[str, Any]:
    """Return the figures of one run as plain JSON. Rates cover the time from `iter()`, the first batch included."""
    for module in "lazydata.recipe", "lazydata.feed.loader", "transformers.models.auto.tokenization_auto":
        import_module(module)  # Memory and time count from after the imports.
    with ExitStack() as stack, progress_bar() as progress, Meter() as meter:
        bar = progress.add_task("Preparing", total=None)
        stream = ld.load(recipe)
        budget = stream._budget(None, max_tokens, None, usual=batch_size)
        loader = stack.enter_context(stream.batches(**budget.options(), epochs=epochs, threads=threads))
        prepare_seconds = meter.seconds
        progress.update(bar, description="Reading", total=seconds)
        meter.restart()
        first_batch_seconds = None
        for _ in loader:
            if first_batch_seconds is None:
                first_batch_seconds = meter.seconds
            elapsed = meter.seconds - first_batch_seconds
            if elapsed >= seconds:
                break
            progress.update(bar, completed=elapsed)
        wall_seconds, cpu_seconds, stats = meter.seconds, meter.cpu_seconds, loader.stats()
        if first_batch_seconds is None:
            raise ld.LazyDataError(f"{recipe} gave no batch (dropped: {stats['dropped']}); check its sources")
        return {
            **stats,
            "tokens_per_second": stats["tokens"] / wall_seconds,
            "tokens_per_cpu_second": stats["tokens"] / max(cpu_seconds, 1e-3),  # The clock of Windows is coarse.
            "instances_per_second": stats["instances"] / wall_seconds,
            "first_batch_seconds": first_batch_seconds,
            "prepare_seconds": prepare_seconds,
            "seconds": wall_seconds,
            "cpu_seconds": cpu_seconds,
            "peak_memory_mb": meter.peak_megabytes,
        }


def show(figures: dict[str, Any]) -> None:
    rows = [
        ("Tokens per second", f"{figures['tokens_per_second']:,.0f}"),
        ("Tokens per CPU second", f"{figures['tokens_per_cpu_second']:,.0f}"),
        ("Instances per second", f"{figures['instances_per_second']:,.0f}"),
        ("Loading the recipe and kernels", f"{figures['prepare_seconds']:.2f} s"),
        ("Time to first batch", f"{figures['first_batch_seconds']:.2f} s"),
        ("Peak memory above the imports", f"{figures['peak_memory_mb']:,.0f} MB"),
        ("Rows read", f"{figures['rows']:,}"),
        ("Instances", f"{figures['instances']:,}"),
        ("Tokens", f"{figures['tokens']:,}"),
        ("Padding", f"{figures['padding_share']:.1%}"),
        *((f"Dropped: {reason}", f"{count:,}") for reason, count in figures["dropped"].items()),
        ("Tokenizer", str(figures.get("tokenizer") or "none")),
    ]
    print_table(("Measure", "Value"), rows)
    print()
    stages = {**figures["stage_seconds"], "whole process": figures["cpu_seconds"]}
    print_table(("Stage", "CPU seconds"), ((stage, f"{spent:.2f}") for stage, spent in stages.items()))
