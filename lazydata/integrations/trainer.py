"""A `transformers.Trainer` that splits a stream by rank once, and resumes it exactly and without replay."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from lazydata.errors import LazyDataError
from lazydata.feed.loader import Loader
from lazydata.feed.ranks import Ranks
from lazydata.order.state import STATE_FILE
from lazydata.stream import Stream

__all__ = ["Trainer", "TrainerMixin"]


class TrainerMixin:
    """Goes before any Trainer class: `class MyTrainer(TrainerMixin, transformers.Seq2SeqTrainer)`.

    `train_dataset` may be a stream, which gets the batch size and seed of the training arguments; a `.batches` loader,
    whose batches go straight to the model; or a `.samples` loader, whose batches go through `data_collator`.
    Any other dataset is handled as usual.
    """

    train_loader: Loader | None = None
    """This rank's loader once training has begun, for `stats()`."""

    _checkpoint: str | None = None

    def get_train_dataloader(self: Any) -> Any:
        if not isinstance(self.train_dataset, Stream | Loader):
            return super().get_train_dataloader()  # type: ignore[misc]
        if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
            raise LazyDataError("this transformers can only resume by replaying; run pip install -U transformers")
        loader = self.train_loader = self._rank_loader()
        if self._checkpoint is not None and not self.args.ignore_data_skip:
            loader.load_state_dict(_read_state(Path(self._checkpoint)))
        is_samples = isinstance(self.train_dataset, Loader) and self.train_dataset._flat
        finish = self._collate_samples if is_samples else self._model_inputs
        return (_Epochs if hasattr(loader, "__len__") else _Endless)(loader, finish)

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

    def _rank_loader(self: Any) -> Loader:
        sharing = self.get_tp_size() * self.get_cp_size() * self.get_sp_size()
        ranks = Ranks(self.args.process_index // sharing, self.args.world_size // sharing)
        given, size = self.train_dataset, self._train_batch_size
        if isinstance(given, Stream):
            seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
            return given.batches(size, seed=seed, rank=ranks.rank, world_size=ranks.world_size)
        if given._job.tail == "uneven" and ranks.seat.readers > 1:
            raise LazyDataError("tail='uneven' would leave ranks waiting for each other; train with tail='repeat'")
        return given._for_ranks(ranks, size if given._flat else None)

    def _model_inputs(self: Any, batch: dict[str, Any]) -> dict[str, Any]:
        if not self.args.remove_unused_columns:
            return batch
        self._set_signature_columns_if_needed()
        return {name: value for name, value in batch.items() if name in self._signature_columns}

    def _collate_samples(self: Any, batch: dict[str, Any]) -> Any:
        batch = {name: values for name, values in self._model_inputs(batch).items() if not isinstance(values, str)}
        return self.data_collator([dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)])


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer` with `TrainerMixin`."""


class _Batches:
    def __init__(self, loader: Loader, finish: Callable[[dict[str, Any]], Any]) -> None:
        self._loader, self._finish = loader, finish


class _Endless(_Batches):
    """Without a length Trainer cannot tell a checkpoint's epoch, so here the loader counts its own."""

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield from map(self._finish, self._loader)
            self._loader.set_epoch(self._loader._delivery.epoch + 1)


class _Epochs(_Batches):
    def __iter__(self) -> Iterator[Any]:
        return map(self._finish, self._loader)

    def __len__(self) -> int:
        return len(self._loader)

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)


def _read_state(checkpoint: Path) -> Any:
    try:
        return json.loads((checkpoint / STATE_FILE).read_bytes())
    except (OSError, ValueError) as error:
        raise LazyDataError(
            f"{checkpoint} has no readable {STATE_FILE} ({error}); resume from a checkpoint of this Trainer, "
            "or set ignore_data_skip=True to start the data from its beginning"
        ) from error
