"""`lazydata bench`: `ld.bench` on a recipe, with the loading of the recipe counted too."""

from importlib import import_module
from pathlib import Path
from typing import Any

from lazydata.base.terminal import progress_bar
from lazydata.benching.bench import bench
from lazydata.benching.meter import Meter
from lazydata.recipe import load


def measure(recipe: Path, *, batch_size: int, max_tokens: int | None = None, **options: Any) -> dict[str, Any]:
    """Return the figures as plain JSON. `batch_size` applies only without a token budget."""
    import_module("transformers.models.auto.tokenization_auto")  # Memory and time count from after the imports.
    with progress_bar() as progress:
        progress.add_task("Measuring", total=None)
        with Meter() as loading:
            stream = load(recipe)
            seconds, megabytes = loading.seconds, loading.peak_megabytes
        budget = stream._budget(None, max_tokens, None, usual=batch_size)
        figures = bench(stream, **budget.options(), **options).figures
    figures["prepare_seconds"] += seconds
    figures["peak_memory_mb"] += megabytes
    return figures
