"""What the benchmarks share: the command line, one fresh process for each measurement, and the report.

A contender is a module-level function `work(meter, *arguments) -> dict`. It sets up, calls `meter.restart()`, works,
and returns its counts. Scripts import nothing heavy at the top, so that no contender loads another's libraries.
"""

import argparse
import json
import os
import platform
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from lazydata.base.terminal import print_table
from lazydata.benching.meter import Meter

Figures = dict[str, Any]

_ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "TOKENIZERS_PARALLELISM": "false",  # Its thread pool would cost the peers CPU time.
}


def command_line(description: str | None) -> argparse.ArgumentParser:
    """A parser with `--data` and `--json`, to which a script may add."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=_folder, required=True, metavar="FOLDER", help="see docs/performance.md")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    return parser


def _folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a folder")
    return Path(text).absolute()


def measure(
    work: Callable[..., Figures],
    *arguments: Any,
    imports: Sequence[str] = (),
    environment: Mapping[str, str] | None = None,
) -> Figures:
    """Run a contender in a new process, and add `seconds`, `cpu_seconds` and `peak_memory_mb` to its counts.

    The clocks cover every thread from `meter.restart()` on. Memory is counted above the modules in `imports`, so it
    includes the set-up.
    """
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(_measured, work, arguments, imports, {**_ENVIRONMENT, **(environment or {})}).result()


def _measured(
    work: Callable[..., Figures], arguments: Sequence[Any], imports: Sequence[str], environment: Mapping[str, str]
) -> Figures:
    os.environ.update(environment)
    for module in imports:
        import_module(module)
    with Meter() as meter:
        counts = work(meter, *arguments)
        return {
            "seconds": meter.seconds,
            "cpu_seconds": meter.cpu_seconds,
            "peak_memory_mb": meter.peak_megabytes,
            **counts,
        }


def median_run(runs: Sequence[Figures]) -> Figures:
    """The run with the median CPU time, with every run's time beside it."""
    middle = sorted(runs, key=lambda run: run["cpu_seconds"])[len(runs) // 2]
    return {**middle, "cpu_seconds_of_runs": [run["cpu_seconds"] for run in runs]}


def report(results: Mapping[str, Figures], columns: Mapping[str, tuple[str, str]], *, as_json: bool) -> None:
    """Print every figure as JSON, or a table of `columns`, which maps a figure to its heading and format."""
    if as_json:
        machine = {"processor": platform.machine(), "cores": os.cpu_count(), "python": platform.python_version()}
        versions = {name: version(name) for name in ("lazydata", "datasets", "tokenizers", "numba", "pyarrow")}
        print(json.dumps({"machine": machine, "versions": versions, "results": results}, indent=2))
        return
    rows = (
        [name, *(format(figures[key], spec) if key in figures else "" for key, (_, spec) in columns.items())]
        for name, figures in results.items()
    )
    print_table(["", *(heading for heading, _ in columns.values())], rows)
