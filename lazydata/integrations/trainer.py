"""A `transformers.Trainer` that splits a stream by rank once, and resumes it exactly and without replay."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils.data import default_convert
from transformers.trainer_pt_utils import nested_truncate
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from lazydata.errors import LazyDataError
from lazydata.feed.loader import Loader
from lazydata.feed.ranks import Ranks
from lazydata.order.slots import ALONE
from lazydata.order.state import STATE_FILE, read_state
from lazydata.stream import Stream
from lazydata.tasks.isolation import BATCH_KEYS, POSITIONS, batch_values

__all__ = ["Trainer", "TrainerMixin"]

# Checked here because `TrainingArguments` needs it too, and is made before any Trainer.
if find_spec("accelerate") is None:
    raise LazyDataError('Trainer needs accelerate; run: pip install "lazydata[trainer]"')


class TrainerMixin:
    """Goes before any Trainer class: `class MyTrainer(TrainerMixin, transformers.Seq2SeqTrainer)`.

    `train_dataset` may be a stream, which gets the batch size and seed of the training arguments; a `.batches` loader,
    whose batches go straight to the model; or a `.samples` loader, whose batches go through `data_collator`.
    So may the data of `evaluate` and `predict`: there a stream is read once, and a loader must be finite.
    Any other dataset is handled as usual.
    """

    train_loader: Loader | None = None
    """This rank's loader once training has begun, for `stats()`."""

    _checkpoint: str | None = None

    def get_train_dataloader(self: Any) -> Any:
        if not isinstance(self.train_dataset, Stream | Loader):
            return super().get_train_dataloader()  # type: ignore[misc]
        if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
            raise LazyDataError(
                'this transformers can only resume by replaying; run pip install -U "lazydata[trainer]"'
            )
        loader = self.train_loader = self._rank_loader()
        if self._checkpoint is not None and not self.args.ignore_data_skip:
            loader.load_state_dict(_read_state(Path(self._checkpoint)))
        return (_Epochs if hasattr(loader, "__len__") else _Endless)(loader, self._finisher(self.train_dataset))

    def get_eval_dataloader(self: Any, eval_dataset: Any = None) -> Any:
        given = self.eval_dataset if eval_dataset is None else eval_dataset
        given = self.eval_dataset[given] if isinstance(given, str) else given
        if isinstance(given, Stream | Loader):
            return self._evaluation_batches(given)
        return super().get_eval_dataloader(eval_dataset)  # type: ignore[misc]

    def get_test_dataloader(self: Any, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Stream | Loader):
            return self._evaluation_batches(test_dataset)
        return super().get_test_dataloader(test_dataset)  # type: ignore[misc]

    def get_resumed_dataloader(self: Any, dataloader: Any, num_batches: int) -> Any:
        if self.train_loader is not None:
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)  # type: ignore[misc]

    def _inner_training_loop(self: Any, batch_size: int | None = None, **options: Any) -> Any:
        self._checkpoint = options.get("resume_from_checkpoint") or None
        try:
            return super()._inner_training_loop(batch_size, **options)  # type: ignore[misc]
        finally:
            if self.train_loader is not None:
                self.train_loader.close()

    def _save_checkpoint(self: Any, model: Any, trial: Any) -> None:
        # Written first, so that a checkpoint which Trainer has finished always holds it.
        if self.train_loader is not None:
            state = self.train_loader.gather_state()
            if self.args.should_save:
                folder = Path(self._get_output_dir(trial=trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
                folder.mkdir(parents=True, exist_ok=True)
                (folder / STATE_FILE).write_text(json.dumps(state), encoding="utf-8")
        super()._save_checkpoint(model, trial)  # type: ignore[misc]

    def _data_ranks(self: Any) -> Ranks:
        # Under sequence parallelism each rank draws a batch of its own, and the group goes through all of them in turn.
        sharing = self.get_tp_size() * self.get_cp_size()
        return Ranks(self.args.process_index // sharing, self.args.world_size // sharing)

    def _data_seed(self: Any) -> int:
        return self.args.seed if self.args.data_seed is None else self.args.data_seed

    def _rank_loader(self: Any) -> Loader:
        given, size, ranks = self.train_dataset, self._train_batch_size, self._data_ranks()
        if isinstance(given, Stream):
            return given.batches(size, seed=self._data_seed(), rank=ranks.rank, world_size=ranks.world_size)
        if given._job.tail == "uneven" and ranks.consumer.total > 1:
            raise LazyDataError("tail='uneven' would leave ranks waiting for each other; train with tail='repeat'")
        if given._ranks.consumer == ranks.consumer and not given._flat:
            return given
        job = given._job
        if given._flat:
            job = replace(job, batch_size=size, steps=job.steps and -(-job.steps * job.batch_size // size))
        if given._ranks.consumer == ALONE:  # The steps were those of the whole job.
            job = replace(job, steps=job.steps and -(-job.steps // ranks.consumer.total), tail=job.tail or "repeat")
        return Loader(job, ranks)

    def _evaluation_batches(self: Any, given: Stream | Loader) -> "_Evaluation":
        if self.args.batch_eval_metrics:
            raise LazyDataError("batch_eval_metrics does not work with a stream or loader; turn it off")
        if (ranks := self._data_ranks().consumer.total) != self.args.world_size or self.get_sp_size() > 1:
            raise LazyDataError("ranks that share a model cannot evaluate on a stream; pass a datasets.Dataset")
        size = self.args.eval_batch_size * ranks
        if isinstance(given, Stream):
            whole = given.batches(size, seed=self._data_seed(), epochs=1, rank=0, world_size=1)
        elif (job := given._job).endless:
            raise LazyDataError("an endless loader cannot be evaluated; pass the stream, or give it epochs or steps")
        else:
            steps = job.steps and -(-job.steps * job.batch_size * given._ranks.consumer.total // size)
            whole = Loader(replace(job, batch_size=size, steps=steps, tail=None), Ranks(0, 1))
        return _Evaluation(whole, self._finisher(given), self)

    def _finisher(self: Any, given: Stream | Loader) -> Callable[[dict[str, Any]], Any]:
        return self._collate_samples if isinstance(given, Loader) and given._flat else self._model_inputs

    def _model_inputs(self: Any, batch: dict[str, Any]) -> dict[str, Any]:
        if not self.args.remove_unused_columns:
            return batch
        self._set_signature_columns_if_needed()
        taken = {*self._signature_columns, *(BATCH_KEYS if "kwargs" in self._signature_columns else ())}
        return {name: value for name, value in batch.items() if name in taken}

    def _collate_samples(self: Any, batch: dict[str, Any]) -> Any:
        batch = {name: values for name, values in self._model_inputs(batch).items() if not isinstance(values, str)}
        return self.data_collator([dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)])


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer` with `TrainerMixin`."""


@dataclass(eq=False)
class _Batches:
    _loader: Loader
    _finish: Callable[[dict[str, Any]], Any]


class _Endless(_Batches):
    """Without a length Trainer cannot tell a checkpoint's epoch, so here the loader counts its own."""

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield from map(self._finish, self._loader)
            self._loader.set_epoch(self._loader._passes.latest.position.epoch + 1)


class _Epochs(_Batches):
    def __iter__(self) -> Iterator[Any]:
        return map(self._finish, self._loader)

    def __len__(self) -> int:
        return len(self._loader)

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)


@dataclass(eq=False)
class _Evaluation(_Batches):
    """Trainer gathers after each step, so every rank needs as many batches, and as many rows in each.

    All ranks therefore build the same whole batch and take a slice of it. Rows are repeated to fill the slices of a
    short batch, and cut off again when the outputs are gathered.
    """

    _trainer: Any

    def __iter__(self) -> Iterator[Any]:
        trainer, gather = self._trainer, self._trainer.gather_function
        rank, ranks = trainer._data_ranks().consumer
        count = 0
        trainer.gather_function = lambda outputs: nested_truncate(gather(outputs), count)
        try:
            for batch in self._loader:
                own = {name: values for name, values in batch.items() if name not in BATCH_KEYS}
                count = max(len(values) for values in own.values() if not isinstance(values, str))
                share = count if ranks == 1 else max(trainer.args.eval_batch_size, -(-count // ranks))
                rows = [row % count for row in range(rank * share, (rank + 1) * share)]
                own = {name: _taken(values, rows) for name, values in own.items()}
                if len(own) < len(batch):
                    own |= default_convert(batch_values(own[POSITIONS].cpu().numpy()))
                yield self._finish(own)
        finally:
            trainer.gather_function = gather
            self._loader.close()


def _taken(values: Any, rows: list[int]) -> Any:
    if isinstance(values, str):  # The name of the batch's task.
        return values
    return values[rows] if isinstance(values, torch.Tensor) else [values[row] for row in rows]


def _read_state(checkpoint: Path) -> Any:
    try:
        return read_state(checkpoint)
    except LazyDataError as error:
        raise LazyDataError(f"{error}; or set ignore_data_skip=True to start the data from its beginning") from error
