"""The ways in which users reach a stream. Each goes through one epoch, and returns the seconds that count."""

import logging
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

BATCH_SIZE = 32


def drained(batches: Iterable[Any]) -> float:
    start = time.perf_counter()
    for _ in batches:
        pass
    return time.perf_counter() - start


def plain(stream: Any) -> float:
    return drained(stream.batches(BATCH_SIZE, epochs=1))


def _in_dataloader(workers: int) -> Callable[[Any], float]:
    def run(stream: Any) -> float:
        from torch.utils.data import DataLoader

        context = get_context("fork") if workers else None  # As in a user's script. This process was spawned.
        loader = stream.batches(BATCH_SIZE, epochs=1)
        return drained(DataLoader(loader, batch_size=None, num_workers=workers, multiprocessing_context=context))

    return run


def in_trainer(stream: Any) -> float:
    """The batches as Trainer draws and prepares them, with no model step."""
    import torch
    import transformers

    from lazydata.integrations.trainer import Trainer

    with TemporaryDirectory() as folder:
        options = {"max_steps": 1, "use_cpu": True, "report_to": [], "remove_unused_columns": False}
        count, loader = sum(1 for _ in stream.batches(BATCH_SIZE, epochs=1)), stream.batches(BATCH_SIZE, epochs=1)
        trainer = Trainer(
            torch.nn.Linear(1, 1), transformers.TrainingArguments(folder, **options), train_dataset=loader
        )
        return drained(map(trainer._prepare_inputs, islice(trainer.get_train_dataloader(), count)))


def in_lightning(stream: Any) -> float:
    """A fit with an empty step, less the time that as many steps take on one batch that is ready."""
    import lightning
    import torch

    from lazydata.integrations.lightning import DataModule

    class Idle(lightning.LightningModule):
        automatic_optimization, steps, batch = False, 0, None

        def training_step(self, batch: Any) -> None:
            self.steps, self.batch = self.steps + 1, batch

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD([torch.zeros(1, requires_grad=True)])

    def fit(module: Idle, data: Any) -> float:
        switches = dict.fromkeys(
            ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
        )
        trainer, start = lightning.Trainer(max_epochs=1, accelerator="cpu", **switches), time.perf_counter()
        trainer.fit(module, data)
        return time.perf_counter() - start

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    seconds = fit(module := Idle(), DataModule(stream, batch_size=BATCH_SIZE, epochs=1))
    return max(seconds - fit(Idle(), (module.batch for _ in range(module.steps))), 1e-3)


def _serve(stream: Any, ledger: Path, pipe: Any) -> None:
    import lazydata as ld

    with ld.serve(stream, ledger, port=0, lanes=8, epochs=1) as server:
        pipe.send(server.address)
        with suppress(EOFError):
            pipe.recv()


def by_connect(stream: Any) -> float:
    """The server is another process on this machine."""
    import lazydata as ld

    with TemporaryDirectory() as folder:
        ours, theirs = (context := get_context("spawn")).Pipe()
        (server := context.Process(target=_serve, args=(stream, Path(folder, "ledger"), theirs))).start()
        try:
            with ld.connect(ours.recv(), BATCH_SIZE) as loader:
                return drained(loader)
        finally:
            ours.send(None)
            server.join()


def by_export(stream: Any) -> float:
    from lazydata.export import export_instances, export_rows

    with TemporaryDirectory() as folder:
        start = time.perf_counter()
        (export_instances if stream._plan.is_built else export_rows)(stream, Path(folder, "out.parquet"))
        return time.perf_counter() - start


WAYS = {
    "loop": plain,
    "0 workers": _in_dataloader(0),
    "2 workers": _in_dataloader(2),
    "Trainer": in_trainer,
    "Lightning": in_lightning,
    "export": by_export,
    "connect": by_connect,
}
