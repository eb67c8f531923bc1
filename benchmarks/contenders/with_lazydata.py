"""lazydata does the whole job: it mixes, builds the task's instances, shuffles, masks and makes tensors."""

import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import lazydata as ld
from contenders.works import QA_OVERLAP, Work
from harness import Figures
from sop import SHUFFLE

_LANES = 8
_SPECIALS_OF_A_PAIR = 3


class Pipeline:
    def __init__(
        self, work: Work, *, threads: int = 1, warm: bool = False, copies: int = 1, window: int = SHUFFLE
    ) -> None:
        self._work, self._copies = work, copies
        sources = {
            str(n): ld.source(_copied(Path(c.location), work.format, copies)) for n, c in enumerate(work.corpora)
        }
        weights = {str(n): corpus.weight for n, corpus in enumerate(work.corpora)}
        rows = ld.mix(sources, weights=weights) if len(sources) > 1 else sources["0"]
        task = _task(work)
        started = time.process_time()
        task._encoder.prepare()
        self._encoder_seconds = time.process_time() - started
        stream = rows.build(task).shuffle(window)
        if warm:
            with stream.batches(work.batch_size, epochs=1) as loader:
                for _ in loader:
                    pass
        self.loader = stream.batches(work.batch_size, epochs=1, threads=threads)

    def batches(self, state: Any = None) -> Iterator[Any]:
        with self.loader:
            if state:
                self.loader.load_state_dict(state)
            for batch in self.loader:
                yield batch["input_ids"]

    def state(self) -> Any:
        return self.loader.state_dict()

    def findings(self) -> Figures:
        stats = self.loader.stats()
        tokens = self._work.tokens * self._copies
        if self._work.task == "sop":  # Sentences without a partner are dropped, and earn no credit.
            tokens = min(tokens, stats["tokens"] - _SPECIALS_OF_A_PAIR * stats["instances"])
        return {"tokens": tokens, "stage_seconds": stats["stage_seconds"], "encoder_seconds": self._encoder_seconds}


def _task(work: Work) -> Any:
    if work.task == "qa":
        return ld.QA(work.tokenizer, max_length=work.length, overlap=QA_OVERLAP, max_question=None)
    return {"sop": ld.SOP, "mlm": ld.MLM, "causal": ld.Causal}[work.task](work.tokenizer, max_length=work.length)


def _copied(folder: Path, format: str, copies: int) -> list[Path]:
    files = sorted(folder.glob(f"*.{format}"))
    if copies == 1:
        return files
    target = Path(mkdtemp())  # TMPDIR is the scratch folder of compare.py.
    return [shutil.copyfile(file, target / f"{copy}-{file.name}") for copy in range(copies) for file in files]


def shuffled_labels(folder: Path, window: int, batch_size: int) -> Iterator[Any]:
    """The lanes share the window, so that no more rows are held than in a peer's buffer."""
    with ld.source(folder).shuffle(window // _LANES).batches(batch_size, lanes=_LANES, epochs=1) as loader:
        for batch in loader:
            yield batch["label"]
