"""The contenders of compare.py, one module each, and in `works` the jobs that they are given.

A module's `Pipeline(work)` does the set-up. `batches()` yields the `input_ids` of each batch of one epoch, and
`findings()` gives further figures afterwards. One that resumes has `state()` and takes it as `batches(state)`. A module
that can shuffle has `shuffled_labels(folder, window, batch_size)`.
"""

import os
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from contenders.works import GZIP, HEADLINE, LONG, LONG_GZIP, PARQUET
from sop import DATASETS_IMPORTS, LAZYDATA_IMPORTS, PANDAS

BASELINE = "datasets"
COPIES = 10
TOKENIZERS_1 = "TOKENIZERS_1_FOLDER"  # The variable that says where that version is installed.
TOKENIZER_CACHE = "LAZYDATA_TOKENIZER_CACHE"
_TEXT_TASKS = ("sop", "mlm", "causal")
_STEADY = HEADLINE, LONG, LONG_GZIP
_ARROW = ("numpy", "pyarrow.parquet")
_CONVERTING = (*_ARROW, PANDAS)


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
    only_on: tuple[str, ...] = ()  # If there are any, it runs on no other works unless it is asked for by name.
    formats: tuple[str, ...] = (PARQUET, GZIP)
    on_request: bool = False
    models: tuple[str, ...] = ("BPE", "WordPiece", "Unigram")
    fresh: tuple[str, ...] = ()  # The variables of the caches that start out empty.
    variables: tuple[str, ...] = ()  # It is skipped unless these are set. The others do not see them.

    def lacks(self) -> str | None:
        missing = [f"{name} is not installed" for name in self.imports if not find_spec(name.partition(".")[0])]
        return next(iter(missing + [f"{name} is not set" for name in self.variables if not os.environ.get(name)]), None)

    @property
    def environment(self) -> dict[str, str]:
        return ENVIRONMENT | ({} if TOKENIZERS_1 in self.variables else {TOKENIZERS_1: ""})


def _lazydata(title: str, options: dict[str, Any], **traits: Any) -> Contender:
    imports = (*LAZYDATA_IMPORTS, *(["transformers.models.auto.tokenization_auto"] if "fresh" in traits else []))
    return Contender(f"lazydata, {title}", "contenders.with_lazydata", imports, options, **traits)


def _peer(title: str, module: str, *imports: str, **traits: Any) -> Contender:
    imports = (*_CONVERTING, *imports)
    return Contender(title, f"contenders.{module}", imports, slow=True, resumes=True, shuffles=True, **traits)


def _engine(title: str, engine: str, *imports: str, **traits: Any) -> Contender:
    imports = (*_CONVERTING, "contenders.engines", *imports)
    return Contender(title, "contenders.with_engine", imports, {"engine": engine}, _TEXT_TASKS, **traits)


CONTENDERS = {
    "lazydata": _lazydata("new text", {}, resumes=True, shuffles=True),
    "lazydata-2-threads": _lazydata("two threads", {"threads": 2}, only_on=_STEADY),
    "lazydata-warm": _lazydata("second pass", {"warm": True}, only_on=_STEADY),
    "lazydata-warm-2-threads": _lazydata("second pass, two threads", {"warm": True, "threads": 2}, only_on=_STEADY),
    "lazydata-10x": _lazydata("ten copies of the data", {"copies": COPIES}, only_on=(HEADLINE,), slow=True),
    "lazydata-small": _lazydata("windows of 500", {"window": 500}, only_on=(HEADLINE,), slow=True),
    "lazydata-small-10x": _lazydata(
        "windows of 500, ten copies", {"window": 500, "copies": COPIES}, only_on=(HEADLINE,), slow=True
    ),
    "lazydata-new-tokenizer": _lazydata("first use of the tokenizer", {}, slow=True, fresh=(TOKENIZER_CACHE,)),
    "lazydata-first-ever": _lazydata(
        "first run of all", {}, on_request=True, slow=True, fresh=(TOKENIZER_CACHE, "NUMBA_CACHE_DIR")
    ),
    BASELINE: _peer("datasets", "with_datasets", *DATASETS_IMPORTS),
    "grain": _peer("Grain", "with_grain", "tokenizers", "grain", formats=(PARQUET,)),
    "zephon": _peer("Zephon", "with_zephon", "tokenizers", "zephon"),
    "tokie": _engine("tokie", "Tokie", "tokie"),
    "gigatoken": _engine("gigatoken", "Gigatoken", "gigatoken", "awkward", models=("BPE",)),
    "tokenizers-1": _engine("tokenizers 1.0", "Tokenizers1", "tokenizers", variables=(TOKENIZERS_1,)),
    "original": Contender(
        "original sahajBERT logic",
        "contenders.original",
        (*LAZYDATA_IMPORTS, "lazydata.compat.sahajbert"),
        tasks=("sop",),
        slow=True,
        only_on=(HEADLINE,),
    ),
    "parquet": Contender("limit: Parquet decoding", "contenders.parquet_only", _ARROW, formats=(PARQUET,)),
    "gzip": Contender("limit: gzip.decompress", "contenders.gzip_only", ("numpy",), formats=(GZIP,)),
    "gzip-2-threads": Contender(
        "gzip.decompress, two threads", "contenders.gzip_only", ("numpy",), {"threads": 2}, formats=(GZIP,)
    ),
    "memmap": Contender("limit: pre-tokenized memory map", "contenders.memory_map", _ARROW, tasks=_TEXT_TASKS),
}

# Grain would serve Prometheus metrics if the first were "true". Zephon's tracking is switched off in its options.
ENVIRONMENT = {"ENABLE_PYGRAIN_PROMETHEUS_TELEMETRY": "false", "PYGRAIN_PROMETHEUS_PORT": "0", "HF_HUB_OFFLINE": "1"}
