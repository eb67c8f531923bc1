"""The measurements. Each of those that take a meter runs in a process of its own."""

import subprocess
import sys
import sysconfig
import time
from importlib import import_module
from itertools import islice
from pathlib import Path

from contenders import CONTENDERS
from contenders.works import Work
from harness import Figures, Meter
from sop import BATCH_SIZE, SHUFFLE

LABELS, FILES, ROWS_PER_FILE, SCORED_BATCHES = 16, 32, 12_000, 1000
COMMANDS = {
    "import lazydata": [sys.executable, "-c", "import lazydata"],
    "lazydata --help": [str(Path(sysconfig.get_path("scripts"), "lazydata")), "--help"],
}


def epoch(meter: Meter, name: str, work: Work) -> Figures:
    """Drain one epoch; then, off that clock, resume a new pipeline from the state at about half way."""
    import numpy as np

    contender = CONTENDERS[name]
    build = import_module(contender.module).Pipeline
    pipeline = build(work, **contender.options)
    figures: Figures = {"prepare_seconds": meter.cpu_seconds, "instances": 0, "megabytes": work.megabytes}
    figures |= {"copies": work.copies} if work.copies > 1 else {}
    resumes = contender.resumes and not (contender.slow and work.copies > 1)  # That would take minutes more.
    halfway = work.tokens // (work.length * work.batch_size * 2)
    state = following = None
    meter.restart()
    for number, batch in enumerate(pipeline.batches()):
        figures["instances"] += len(batch)
        if number == 0:
            figures["first_batch_seconds"] = meter.seconds
        if number == halfway and resumes:
            state = pipeline.state()
        elif number == halfway + 1 and resumes:
            following = np.asarray(batch).copy()
    figures |= {"seconds": meter.seconds, "cpu_seconds": meter.cpu_seconds, "peak_memory_mb": meter.peak_megabytes}
    figures |= {"tokens": work.tokens, **pipeline.findings()}
    if following is not None:
        pipeline = build(work, **contender.options)
        meter.restart()
        batches = pipeline.batches(state)
        first = next(batches, None)
        figures |= {"resume_seconds": meter.seconds, "resume_exact": np.array_equal(first, following)}
        batches.close()
    return figures


def write_sorted_corpus(folder: Path) -> Path:
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder.mkdir()
    for file in range(FILES):
        labels = np.full(ROWS_PER_FILE, file * LABELS // FILES)
        pq.write_table(pa.table({"label": labels}), folder / f"{file:02}.parquet", row_group_size=1000)
    return folder


def shuffle_quality(meter: Meter, name: str, folder: Path) -> Figures:
    """The mean count of different labels in a batch, from 0 for sorted batches to 1 for a perfect shuffle."""
    batches = import_module(CONTENDERS[name].module).shuffled_labels(folder, SHUFFLE, BATCH_SIZE)
    counts = [len({int(label) for label in batch}) for batch in islice(batches, SCORED_BATCHES)]
    batches.close()
    mean = sum(counts) / len(counts)
    perfect = LABELS * (1 - (1 - 1 / LABELS) ** BATCH_SIZE)
    return {"labels_per_batch": mean, "perfect_labels_per_batch": perfect, "quality": (mean - 1) / (perfect - 1)}


def command_time(name: str) -> Figures:
    """Wall time, the interpreter's start included."""
    start = time.perf_counter()
    subprocess.run(COMMANDS[name], check=True, capture_output=True)
    return {"seconds": time.perf_counter() - start}
