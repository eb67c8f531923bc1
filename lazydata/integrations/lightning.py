"""A Lightning data module that splits a stream by rank, and resumes it exactly on any number of ranks."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib.util import find_spec
from typing import Any, NamedTuple

from lazydata.base.errors import LazyDataError
from lazydata.feed.loader import Loader, LoaderView
from lazydata.integrations.epochs import epoch_steps, training_plan
from lazydata.integrations.packed.training import accept_in_module
from lazydata.integrations.weights import clipping_factor, step_weights
from lazydata.order.budget import USUAL_BATCH_SIZE
from lazydata.order.stages.read import sources_of
from lazydata.order.versions import NEWEST_ORDER
from lazydata.plan.build import unshuffled
from lazydata.plan.changing.resuming import allowed_words
from lazydata.plan.job import Job
from lazydata.plan.state import State, sound_state
from lazydata.stream import Stream

if find_spec("lightning") is None:
    raise LazyDataError('DataModule needs Lightning; run: pip install "lazydata[lightning]"')

import lightning
import torch

from lazydata.integrations.sharded import equalize_if_sharded

__all__ = ["DataModule"]


class DataModule(lightning.LightningDataModule):
    """Pass it to `trainer.fit`. `options` are those of `.batches` for `train`, such as `seed`.

    `train` is shuffled. With the trainer's `max_epochs`, an epoch gives every row once, in a new order, or for a
    mix as many items. Otherwise the stream is endless. Pass `steps=` for epochs of a fixed length.
    The batch size is 32 unless there is a token budget. Under one, the loss that `training_step` returns must be the
    mean over its batch, and is weighted by the batch's labels.
    `val`, `test` and `predict` are read once across all ranks, unshuffled.
    `allow` names the ways in which `train` may differ from that of a checkpoint, as for `load_state_dict`.
    """

    train_loader: Loader | None = None
    """This rank's loader once training has begun, for `stats()`."""

    def __init__(
        self,
        train: Stream | None = None,
        batch_size: int | None = None,
        *,
        val: Stream | Mapping[str, Stream] | None = None,
        test: Stream | Mapping[str, Stream] | None = None,
        predict: Stream | None = None,
        allow: Iterable[str] = (),
        **options: Any,
    ) -> None:
        super().__init__()
        for given in train, val, test, predict:
            if not all(isinstance(stream, Stream | None) for stream in _streams_in(given)):
                raise LazyDataError("DataModule needs streams; leave out .batches, and pass its options here")
        if taken := options.keys() & {"rank", "world_size", "group", "tail", "device"}:
            raise LazyDataError(f"the trainer decides {sorted(taken)}; leave that out")
        self._batching = options.pop("max_tokens", None), options.pop("pad_to_multiple_of", None)
        has_budget = train is not None and train._budget(None, *self._batching, usual=1).tokens
        self.batch_size = USUAL_BATCH_SIZE if batch_size is None and not has_budget else batch_size
        self._train, self._options = train, options
        self._allow = allowed_words(allow)
        self._evaluated = {"val": val, "test": test, "predict": predict}
        self._batches: _Batches | None = None
        self._loaded: State | None = None

    def setup(self, stage: str) -> None:
        names = {"fit": "val", "validate": "val"}
        streams = [self._train if stage == "fit" else None, *_streams_in(self._evaluated[names.get(stage, stage)])]
        if self.trainer is not None:  # Before a strategy shards the model.
            accept_in_module(self.trainer.lightning_module, streams, may_wait=True)

    def train_dataloader(self) -> Any:
        if self._train is None:
            raise LazyDataError("this DataModule has no stream to train on; pass one as its first argument")
        accept_in_module(self._trainer.lightning_module, [self._train])
        if self._batches is None:
            plan, order = training_plan(self._train._plan, self._loaded, self._options.get("order", NEWEST_ORDER))
            has_length = self._options.keys() & {"epochs", "steps"}
            budget = self._train._budget(self.batch_size, *self._batching)
            job = Job(plan, budget, self._options.get("seed", 0), lanes=self._options.get("lanes"), order=order)
            options = {"source_ids": self._train._has_source_ids, **budget.options()}
            options |= self._options | ({} if has_length else self._epoch_options(job))
            self.train_loader = Stream(plan).batches(tail="repeat", **self._rank_options(), **options)
            if self._loaded:
                self.train_loader.load_state_dict(self._loaded, self._allow)
            self._batches = (_SizedBatches if "steps" in options else _Batches)(self.train_loader, self._trainer)
        return self._batches

    def _epoch_options(self, job: Job) -> dict[str, Any]:
        """Return the options that give an epoch its end."""
        trainer = self._trainer
        has_epochs = trainer.max_epochs not in (None, -1)
        if has_epochs and len(sources_of(job.plan)) > 1:  # Every row once would override the weights.
            return {"steps": epoch_steps(job, self._rank_options()["world_size"])}
        epochs = 1 if has_epochs else None
        if self._loaded:
            epochs = self._loaded["recipe"].get("epochs")
        limits = trainer.val_check_interval, trainer.limit_train_batches
        if not epochs and self._evaluated["val"] and all(isinstance(limit, float) for limit in limits):
            warnings.warn(
                "the stream is endless, so no epoch ends and nothing is validated; give the trainer a number of steps "
                "as val_check_interval",
                stacklevel=1,
            )
        return {"epochs": epochs}

    def val_dataloader(self) -> Any:
        return self._evaluation_loaders("val")

    def test_dataloader(self) -> Any:
        return self._evaluation_loaders("test")

    def predict_dataloader(self) -> Any:
        return self._evaluation_loaders("predict")

    def state_dict(self) -> State:
        """Return the state of all ranks after the last batch that was trained on."""
        if self._batches is None or self.train_loader is None:
            return self._loaded or {}
        return LoaderView(self.train_loader).merge_with_other_ranks(self._batches.trained_state())

    def load_state_dict(self, state_dict: State) -> None:
        self._loaded, self._batches = sound_state(state_dict), None

    def teardown(self, stage: str) -> None:
        if self.train_loader is not None and stage == "fit":
            self.train_loader.close()

    @property
    def _trainer(self) -> Any:
        if self.trainer is None:
            raise LazyDataError("a DataModule gets its ranks from the trainer; pass it to trainer.fit as datamodule=")
        return self.trainer

    def _rank_options(self) -> dict[str, Any]:
        found = self._trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        return {"rank": found["rank"], "world_size": found["num_replicas"]}

    def _evaluation_loaders(self, name: str) -> Any:
        def loader(stream: Stream) -> Any:
            accept_in_module(self._trainer.lightning_module, [stream])
            plain, seed = Stream(unshuffled(stream._plan)), self._options.get("seed", 0)
            uneven = plain.batches(
                self.batch_size or USUAL_BATCH_SIZE, seed=seed, epochs=1, tail="uneven", **self._rank_options()
            )
            return equalize_if_sharded(uneven, self._trainer)

        if isinstance(given := self._evaluated[name], Stream):
            return loader(given)
        return {key: loader(stream) for key, stream in given.items()} if given else []


class _Weighing(lightning.Callback):
    """Gives each batch under a token budget its weight in the optimizer step, in place of an equal share."""

    def __init__(self, batches: "_Batches") -> None:
        self._batches = batches

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        self._weight = self._batches.next_weight(
            trainer.accumulate_grad_batches - index % trainer.accumulate_grad_batches
        )
        self._threshold = trainer.gradient_clip_val
        if self._threshold:
            trainer.gradient_clip_val = self._threshold * self._batches.clipping_factor

    def on_train_batch_end(self, trainer: Any, *others: Any) -> None:
        trainer.gradient_clip_val = self._threshold

    def on_before_backward(self, trainer: Any, module: Any, loss: torch.Tensor) -> None:
        if module.automatic_optimization:
            loss.mul_(self._weight * trainer.accumulate_grad_batches)


class _Fetched(NamedTuple):
    batch: dict[str, Any]
    fullness: float
    bookmark: Callable[[], State]


class _Batches:
    """Lightning fetches a batch ahead, and makes an epoch's iterator before it has restored its count of epochs.

    So this keeps bookmarks of the states before its last batches, and counts the epochs by itself.
    """

    def __init__(self, loader: Loader, trainer: Any) -> None:
        self._loader, self._view, self._trainer = loader, LoaderView(loader), trainer
        self._bookmarks = deque([self._view.bookmark()], maxlen=2)
        self._has_begun = False
        trainer.callbacks[:] = [callback for callback in trainer.callbacks if not isinstance(callback, _Weighing)]
        if self._view.job.budget.tokens:
            trainer.callbacks.insert(0, _Weighing(self))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if self._has_begun and not self._view.job.endless:
            self._loader.set_epoch(self._bookmarks[-1]()["epoch"] + 1)
        elif self._has_begun:  # Such as after `limit_train_batches`. What was fetched ahead comes again.
            self._loader.load_state_dict(self._bookmarks[0 if self._is_ahead else -1]())
        return self._batches()

    def _batches(self) -> Iterator[dict[str, Any]]:
        self._has_begun, self._is_ahead = True, False
        self._bookmarks.append(self._view.bookmark())
        self._coming = (_Fetched(batch, self._view.fullness, self._view.bookmark()) for batch in self._loader)
        self._ahead: deque[_Fetched] = deque()  # Taken from the loader, for their weights, but not yet given.
        self._unweighed: deque[_Fetched] = deque()
        self._weights: deque[torch.Tensor] = deque()
        while self._ahead or self._fetch():
            batch, _, bookmark = self._ahead.popleft()
            self._bookmarks.append(bookmark)
            self._is_ahead = self._fetches_ahead
            yield batch
        self._is_ahead = False

    def _fetch(self) -> bool:
        if (fetched := next(self._coming, None)) is not None:
            self._ahead.append(fetched)
            if self._view.job.budget.tokens:
                self._unweighed.append(fetched._replace(batch=dict(fetched.batch)))  # A hook may take keys out.
        return fetched is not None

    def next_weight(self, left: int) -> torch.Tensor:
        """Return the weight of the next batch to be trained on. With it, `left` are left of its optimizer step."""
        if not self._weights:
            while len(self._unweighed) < left and self._fetch():
                pass
            step = [self._unweighed.popleft() for _ in range(min(left, len(self._unweighed)))]
            batches, fullness, _ = zip(*step, strict=True)
            self._weights += step_weights(self._view, batches, fullness, self._mean_of_ranks)
            self.clipping_factor = clipping_factor(self._view, self._weights)
        return self._weights.popleft()

    def _mean_of_ranks(self, count: torch.Tensor) -> torch.Tensor:
        return self._trainer.strategy.reduce(count.to(self._trainer.strategy.root_device), reduce_op="mean")

    @property
    def _fetches_ahead(self) -> bool:
        fetcher = self._trainer.fit_loop._data_fetcher
        return hasattr(fetcher, "batches") and fetcher.length is None

    def trained_state(self) -> State:
        if self._has_begun and not self._view.job.endless and self._epoch_is_over:
            return self._view.state_at_start_of(self._bookmarks[-1]()["epoch"] + 1)
        return self._bookmarks[0 if self._has_begun and self._is_ahead else -1]()

    @property
    def _epoch_is_over(self) -> bool:
        progress = self._trainer.fit_loop.epoch_loop.batch_progress
        return bool(progress.is_last_batch or progress.current.ready >= self._trainer.num_training_batches)

    def state_dict(self) -> State:
        """Return nothing, only to avoid Lightning's warning. The data module, restored earlier, has the state."""
        return {}

    def load_state_dict(self, state: State) -> None:
        pass


class _SizedBatches(_Batches):
    def __len__(self) -> int:
        return len(self._loader)


def _streams_in(given: Any) -> list[Any]:
    return list(given.values()) if isinstance(given, Mapping) else [given]
