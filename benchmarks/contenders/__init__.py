"""The contenders of compare.py, one module each.

A module's `Pipeline(work)` does the set-up. `batches()` yields the `input_ids` of each batch of one epoch, and
`findings()` gives further figures afterwards. One that resumes has `state()` and takes it as `batches(state)`. A module
that can shuffle has `shuffled_labels(folder, window, batch_size)`.
"""

from dataclasses import dataclass, field
from typing import Any

from sop import DATASETS_IMPORTS, LAZYDATA_IMPORTS

BASELINE = "datasets"
COPIES = 10
_TEXT_TASKS = ("sop", "mlm", "causal")
_ARROW = ("numpy", "pyarrow.parquet")
_CONVERTING = (*_ARROW, "pandas")  # Arrow imports pandas at its first conversion, which would be on the clock.


@dataclass(frozen=True)
class Contender:
    title: str
    module: str
    imports: tuple[str, ...]  # Loaded before memory is counted. It is skipped if one of them is not installed.
    options: dict[str, Any] = field(default_factory=dict)
    tasks: tuple[str, ...] = (*_TEXT_TASKS, "qa")
    slow: bool = False
    resumes: bool = False
    shuffles: bool = False
    headline_only: bool = False  # Unless it is asked for by name.
    on_request: bool = False


def _lazydata(title: str, options: dict[str, Any], **traits: Any) -> Contender:
    return Contender(f"lazydata, {title}", "contenders.with_lazydata", LAZYDATA_IMPORTS, options, **traits)


def _peer(title: str, module: str, *imports: str) -> Contender:
    return Contender(title, f"contenders.{module}", (*_CONVERTING, *imports), slow=True, resumes=True, shuffles=True)


CONTENDERS = {
    "lazydata": _lazydata("empty word table", {}, resumes=True, shuffles=True),
    "lazydata-2-threads": _lazydata("two threads", {"threads": 2}, headline_only=True),
    "lazydata-warm": _lazydata("warm word table", {"warm": True}, headline_only=True),
    "lazydata-10x": _lazydata("ten copies of the data", {"copies": COPIES}, headline_only=True, slow=True),
    "lazydata-small": _lazydata("windows of 500", {"window": 500}, headline_only=True, slow=True),
    "lazydata-small-10x": _lazydata(
        "windows of 500, ten copies", {"window": 500, "copies": COPIES}, headline_only=True, slow=True
    ),
    "lazydata-first-ever": _lazydata("empty kernel cache", {}, on_request=True, slow=True),
    BASELINE: _peer("datasets", "with_datasets", *DATASETS_IMPORTS),
    "grain": _peer("Grain", "with_grain", "tokenizers", "grain"),
    "zephon": _peer("Zephon", "with_zephon", "tokenizers", "zephon"),
    "tokie": Contender("tokie", "contenders.with_tokie", (*_CONVERTING, "tokie"), tasks=_TEXT_TASKS),
    "original": Contender(
        "original sahajBERT logic",
        "contenders.original",
        (*LAZYDATA_IMPORTS, "lazydata.compat.sahajbert"),
        tasks=("sop",),
        slow=True,
        headline_only=True,
    ),
    "parquet": Contender("limit: Parquet decoding", "contenders.parquet_only", _ARROW),
    "memmap": Contender("limit: pre-tokenized memory map", "contenders.memory_map", _ARROW, tasks=_TEXT_TASKS),
}

# Grain would serve Prometheus metrics if the first were "true". Zephon's tracking is switched off in its options.
ENVIRONMENT = {"ENABLE_PYGRAIN_PROMETHEUS_TELEMETRY": "false", "PYGRAIN_PROMETHEUS_PORT": "0", "HF_HUB_OFFLINE": "1"}
