"""The Bengali sentence-order job that several benchmarks share."""

import shutil
from pathlib import Path

WEIGHTS = {"wikipedia": 0.23, "prose": 0.77}
LENGTH = 512
BATCH_SIZE = 32
SHUFFLE = 10_000

PANDAS = "pandas"  # Arrow imports it at its first conversion, and no contender's imports are on the clock.
LAZYDATA_IMPORTS = ("lazydata.recipe", "lazydata.feed.loader", "huggingface_hub.file_download", PANDAS)
DATASETS_IMPORTS = ("datasets", "tokenizers", "torch")


def copy_corpora(corpora: Path, target: Path, copies: int) -> Path:
    for name in WEIGHTS:
        (target / name).mkdir(parents=True)
        for file in (corpora / name).glob("*.parquet"):
            for copy in range(copies):
                shutil.copyfile(file, target / name / f"train-{copy}-{file.name}")
    return target
