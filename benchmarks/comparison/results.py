"""The results file: a list of invocations, each with its machine and its runs."""

import json
import os
import platform
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from statistics import median
from typing import Any

from harness import Figures

_PACKAGES = ("lazydata", "datasets", "grain", "zephon", "tokie", "gigatoken", "tokenizers", "numba", "pyarrow")


class Results:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.invocations: list[Figures] = json.loads(path.read_bytes())["invocations"] if path.exists() else []

    def begin(self) -> None:
        self.invocations.append(
            {
                "date": datetime.now(UTC).isoformat(timespec="seconds"),
                "machine": f"{os.cpu_count()} cores of {_processor()}, Python {platform.python_version()}",
                "load": round(os.getloadavg()[0], 2),
                "versions": {name: _version(name) for name in _PACKAGES},
                "runs": [],
            }
        )

    def add(self, work: str, contender: str, figures: Figures) -> None:
        """Save at once, so that an interrupted invocation keeps the runs that it finished."""
        self.invocations[-1]["runs"].append({"work": work, "contender": contender, **figures})
        draft = self._path.with_name(self._path.name + ".part")
        draft.write_text(json.dumps({"invocations": self.invocations}, indent=1) + "\n")
        draft.replace(self._path)

    def names(self, key: str, **match: str) -> list[str]:
        runs = (run for invocation in self.invocations for run in invocation["runs"])
        return list(dict.fromkeys(run[key] for run in runs if match.items() <= run.items()))

    def together(self, work: str, *contenders: str) -> list[Figures] | None:
        """The median figures of each contender in the latest invocation that measured them all."""
        for number in range(len(self.invocations), 0, -1):
            groups = [[run for run in self._runs(number, work, name) if "absent" not in run] for name in contenders]
            if all(groups):
                return [{**_medians(runs), "invocation": number} for runs in groups]
        return None

    def row(self, work: str, contender: str, baseline: str) -> Figures:
        """The latest figures that have a `ratio` to the baseline, else the latest, else why they are `absent`."""
        if pair := self.together(work, contender, baseline):
            rates = {"ratio": "tokens_per_cpu_second", "whole_ratio": "whole_rate"}
            return pair[0] | {name: pair[0][rate] / pair[1][rate] for name, rate in rates.items()}
        return self.latest(work, contender)

    def latest(self, work: str, contender: str) -> Figures:
        if alone := self.together(work, contender):
            return alone[0]
        return [run for number in range(len(self.invocations)) for run in self._runs(number + 1, work, contender)][-1]

    def _runs(self, number: int, work: str, contender: str) -> list[Figures]:
        return [r for r in self.invocations[number - 1]["runs"] if (r["work"], r["contender"]) == (work, contender)]


def _medians(runs: list[Figures]) -> Figures:
    figures: dict[str, Any] = {**runs[0], "runs": len(runs)}
    figures |= {key: median(run[key] for run in runs) for key, value in runs[0].items() if isinstance(value, float)}
    if "cpu_seconds" in figures:
        times = [run["cpu_seconds"] for run in runs]
        figures["cpu_range"] = f"{figures['cpu_seconds']:.2f}" + f" ({min(times):.2f} to {max(times):.2f})" * (
            len(runs) > 1
        )
    if "resume_exact" in figures:
        figures["resume_exact"] = all(run["resume_exact"] for run in runs)
    if "tokens" in figures:
        figures["tokens_per_cpu_second"] = figures["tokens"] / figures["cpu_seconds"]
        figures["tokens_per_second"] = figures["tokens"] / figures["seconds"]
        figures["whole_rate"] = figures["tokens"] / (figures["cpu_seconds"] + figures.get("prepare_seconds", 0))
        figures["prepared_rate"] = figures["tokens"] / (figures["cpu_seconds"] + figures.get("encoder_seconds", 0))
    return figures


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())


def _version(name: str) -> str | None:
    try:
        return version(name)
    except PackageNotFoundError:
        return None
