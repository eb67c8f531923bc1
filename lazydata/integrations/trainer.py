"""A `transformers.Trainer` that splits a stream by rank once, and resumes it exactly and without replay."""

import json
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from lazydata.base.errors import LazyDataError
from lazydata.feed.loader import Loader, LoaderView
from lazydata.feed.ranks import Ranks
from lazydata.integrations.epochs import epoch_steps, has_equal_epochs, training_plan
from lazydata.integrations.evaluation import EvaluationBatches, ensure_masked_tokens
from lazydata.integrations.packed.training import accept_for_trainer, packing_keys, ready_for_model
from lazydata.integrations.weights import clipping_factor, step_weights
from lazydata.order.budget import Budget
from lazydata.order.slots import ALONE
from lazydata.order.stage import Stage
from lazydata.plan.build import tasks_of, unshuffled
from lazydata.plan.changing.resuming import allowed_words
from lazydata.plan.job import Job
from lazydata.plan.state import STATE_FILE, State, budget_of, lane_count, read_state, sound_state
from lazydata.stream import Stream
from lazydata.tasks.isolation import BATCH_KEYS

__all__ = ["Trainer", "TrainerMixin"]

_HAD_BUDGET = "had_budget"  # In a checkpoint's state: the run's epochs have not all had equally many steps.

# Checked here because `TrainingArguments` needs it too, and is made before any Trainer.
if find_spec("accelerate") is None:
    raise LazyDataError('Trainer needs accelerate; run: pip install "lazydata[trainer]"')


class TrainerMixin:
    """Goes before any Trainer class: `class MyTrainer(TrainerMixin, transformers.Seq2SeqTrainer)`.

    `train_dataset` may be a stream, which is shuffled and gets the batch size and seed of the training arguments; a
    `.batches` loader, whose batches go straight to the model; or a `.samples` loader, whose batches go through
    `data_collator`.
    So may the data of `evaluate` and `predict`: there a stream is read once, and a loader must be finite.
    `predict` leaves out any shuffle. Any other dataset is handled as usual.

    `allow` names the ways in which the stream may differ from that of a checkpoint, as for `load_state_dict`.
    `max_tokens` and `pad_to_multiple_of` are as for `.batches`, for a stream to train on. Under a token budget the
    batch size of the training arguments is not used, and each batch is weighted by its labels.
    """

    train_loader: Loader | None = None
    """This rank's loader once training has begun, for `stats()`."""

    _checkpoint: str | None = None
    _allow: tuple[str, ...] = ()
    _has_had_budget = False
    _clipping_factor = 1.0

    def __init__(
        self,
        *arguments: Any,
        allow: Iterable[str] = (),
        max_tokens: int | None = None,
        pad_to_multiple_of: int | None = None,
        **options: Any,
    ) -> None:
        self._allow, self._max_tokens, self._multiple = allowed_words(allow), max_tokens, pad_to_multiple_of
        self._weights: deque[torch.Tensor] = deque()  # Those of the batches that are left of the optimizer step.
        super().__init__(*arguments, **options)

    def get_train_dataloader(self: Any) -> Any:
        if (self._max_tokens, self._multiple) != (None, None) and not isinstance(self.train_dataset, Stream):
            raise LazyDataError("max_tokens and pad_to_multiple_of apply to a stream; a loader takes them in .batches")
        if not isinstance(self.train_dataset, Stream | Loader):
            return super().get_train_dataloader()  # type: ignore[misc]
        if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
            raise LazyDataError(
                'this transformers can only resume by replaying; run pip install -U "lazydata[trainer]"'
            )
        resumes = self._checkpoint is not None and not self.args.ignore_data_skip
        stored = sound_state(_read_state(Path(self._checkpoint))) if resumes else None
        finish, loader = self._finisher(self.train_dataset), self._rank_loader(stored)
        self.train_loader = loader
        if stored is not None:
            loader.load_state_dict(stored, self._allow)
        if not hasattr(loader, "__len__") and self.args.max_steps > 0:
            return _Endless(loader, finish)
        view = LoaderView(loader)
        counted = view.job if stored is None else replace(view.job, lanes=lane_count(stored))
        steps = len(loader) if hasattr(loader, "__len__") else self._steps(counted)
        is_stream = isinstance(self.train_dataset, Stream)
        self._has_had_budget = is_stream and bool(view.job.budget.tokens or (stored or {}).get(_HAD_BUDGET))
        if not (view.is_changed_run or self._has_had_budget):
            return _Epochs(loader, finish, steps)
        has_new_length = stored is not None and self._has_had_budget and budget_of(stored) != view.job.budget
        if self.args.max_steps <= 0 and (view.is_changed_run or has_new_length):
            warnings.warn(
                f"the run has changed, and an epoch now has {steps:,} steps. The data goes on where it was, but Trainer"
                " counts num_train_epochs of these from step 0, so it may stop before or after the last epoch's end",
                stacklevel=2,
            )
        if is_stream:  # Its counted steps no longer end where an epoch does.
            state = loader.state_dict()
            self.train_loader = loader = Loader(replace(view.job, steps=None), view.ranks)
            loader.load_state_dict(state)
        return _OwnEpochs(iter(_Endless(loader, finish)), steps)

    def get_eval_dataloader(self: Any, eval_dataset: Any = None) -> Any:
        given = self.eval_dataset if eval_dataset is None else eval_dataset
        given = self.eval_dataset[given] if isinstance(given, str) else given
        if isinstance(given, Stream | Loader):
            return self._evaluation_batches(given)
        return super().get_eval_dataloader(eval_dataset)  # type: ignore[misc]

    def get_test_dataloader(self: Any, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Stream | Loader):
            return self._evaluation_batches(test_dataset, in_order=True)
        return super().get_test_dataloader(test_dataset)  # type: ignore[misc]

    def get_resumed_dataloader(self: Any, dataloader: Any, num_batches: int) -> Any:
        if self.train_loader is not None:
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)  # type: ignore[misc]

    def get_batch_samples(self: Any, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> Any:
        view = self.train_loader is not None and LoaderView(self.train_loader)
        scales_itself = self.compute_loss_func is not None or getattr(self, "loss_is_scaled_for_ga", None)
        if not (view and view.job.budget.tokens) or scales_itself:
            return super().get_batch_samples(epoch_iterator, num_batches, device)  # type: ignore[misc]

        def mean_of_ranks(count: torch.Tensor) -> torch.Tensor:
            return self.accelerator.gather(count.to(device)).mean()

        step = [(batch, view.fullness) for batch in islice(epoch_iterator, num_batches)]
        if step:
            batches, fullness = zip(*step, strict=True)
            shift = getattr(self, "_loss_shifts_labels", False)
            self._weights = deque(step_weights(view, batches, fullness, mean_of_ranks, shift=shift))
            self._clipping_factor = clipping_factor(view, self._weights)
        # Many models take the number of labels and ignore it. Without it, every model gives its batch's mean.
        return [batch for batch, _ in step], None

    def training_step(self: Any, *arguments: Any, **options: Any) -> Any:
        if self._weights:  # Trainer divides the loss by this, also where a subclass computes the loss.
            self.current_gradient_accumulation_steps = 1 / self._weights.popleft()
        return super().training_step(*arguments, **options)  # type: ignore[misc]

    def _clip_grad_norm(self: Any, model: Any) -> Any:
        threshold = self.args.max_grad_norm
        self.args.max_grad_norm = threshold * self._clipping_factor
        try:
            return super()._clip_grad_norm(model)  # type: ignore[misc]
        finally:
            self.args.max_grad_norm = threshold

    def _prepare_inputs(self: Any, inputs: Any) -> Any:
        return super()._prepare_inputs(ready_for_model(self, inputs))  # type: ignore[misc]

    def _validate_args(self: Any) -> None:
        given = self.train_dataset
        # Trainer would ask a stream for its length, which is counted only when training begins.
        self.train_dataset = None if isinstance(given, Stream | Loader) else given
        try:
            super()._validate_args()  # type: ignore[misc]
        finally:
            self.train_dataset = given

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
            state = self.train_loader.gather_state() | ({_HAD_BUDGET: True} if self._has_had_budget else {})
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

    def _rank_loader(self: Any, stored: State | None) -> Loader:
        if isinstance(self.train_dataset, Stream):
            return self._rank_loader_from_stream(self.train_dataset, stored)
        return self._rank_loader_from_loader(self.train_dataset)

    def _rank_loader_from_stream(self: Any, stream: Stream, stored: State | None) -> Loader:
        ranks = self._data_ranks()
        plan, order = training_plan(stream._plan, stored)
        budget = stream._budget(None, self._max_tokens, self._multiple, usual=self._train_batch_size)
        job = replace(Job.checked(plan, budget, seed=self._data_seed(), source_ids=stream._has_source_ids), order=order)
        if self.args.max_steps > 0:
            return Loader(job, ranks)
        # With a lane for each rank, an epoch has one short batch on each and no more.
        job = replace(job, lanes=ranks.consumer.total if stored is None else None)
        has_end = not budget.tokens if stored is None else stored["recipe"].get("epochs") is not None
        if has_end and has_equal_epochs(job.plan):
            return Loader(replace(job, epochs=1, tail="repeat"), ranks)
        if budget.tokens:
            return Loader(job, ranks)
        return Loader(replace(job, steps=self._steps(job)), ranks)

    def _rank_loader_from_loader(self: Any, given: Loader) -> Loader:
        view, size, ranks = LoaderView(given), self._train_batch_size, self._data_ranks()
        job, total = view.job, ranks.consumer.total
        if job.steps is None and self.args.max_steps <= 0:
            raise LazyDataError(
                "num_train_epochs needs the length of an epoch; pass the stream itself, which is then counted, give "
                "the loader steps=, or set max_steps"
            )
        if job.tail == "uneven" and total > 1:
            raise LazyDataError("tail='uneven' would leave ranks waiting for each other; train with tail='repeat'")
        if view.ranks.consumer == ranks.consumer and not view.gives_samples:
            return given
        if view.gives_samples:
            steps = _scaled_steps(job.steps, job.budget.items, size)
            job = replace(job, budget=job.budget._replace(items=size), steps=steps)
        if view.ranks.consumer == ALONE:  # The steps were those of the whole job.
            job = replace(job, steps=_scaled_steps(job.steps, 1, total), tail=job.tail or "repeat")
        loader = Loader(job, ranks)
        if view.has_loaded_position:
            loader.load_state_dict(given.state_dict())
        return loader

    def _steps(self: Any, job: Job) -> int:
        return epoch_steps(job, self._data_ranks().consumer.total)

    def _evaluation_batches(self: Any, given: Stream | Loader, *, in_order: bool = False) -> EvaluationBatches:
        if self.args.batch_eval_metrics:
            raise LazyDataError("batch_eval_metrics does not work with a stream or loader; turn it off")
        if (ranks := self._data_ranks().consumer.total) != self.args.world_size or self.get_sp_size() > 1:
            raise LazyDataError("ranks that share a model cannot evaluate on a stream; pass a datasets.Dataset")
        size = self.args.eval_batch_size * ranks
        if isinstance(given, Stream):
            job = Job.checked(given._plan, Budget(size), seed=self._data_seed(), epochs=1)
        elif (view := LoaderView(given)).job.endless:
            raise LazyDataError("an endless loader cannot be evaluated; pass the stream, or give it epochs or steps")
        elif view.job.budget.tokens and view.job.steps:
            raise LazyDataError("evaluation has batches of one size, so it cannot take steps of max_tokens; use epochs")
        else:
            job = view.job
            steps = _scaled_steps(job.steps, job.budget.items * view.ranks.consumer.total, size)
            job = replace(job, budget=Budget(size, 0, job.budget.multiple), steps=steps, tail=None)
        if in_order and job.steps and job.is_shuffled:
            raise LazyDataError("results for some steps of a shuffle would match no rows; predict on the stream itself")
        job = replace(job, plan=unshuffled(job.plan), lanes=1) if in_order else job
        job = replace(job, plan=ensure_masked_tokens(job.plan)) if ranks > 1 else job
        return EvaluationBatches(Loader(job, Ranks(0, 1)), self._finisher(given), self, is_for_rows=in_order)

    def _finisher(self: Any, given: Stream | Loader) -> Callable[[dict[str, Any]], Any]:
        if any(task.layout.shifted for task in tasks_of(plan_of(given))):
            raise LazyDataError("Trainer and its models shift the labels themselves; build without shift=True")
        accept_for_trainer(self, plan_of(given))
        if gives_samples(given):
            return self._collate_samples
        pads = type(self.data_collator) is transformers.DataCollatorWithPadding
        if self._has_plain_collator() and (plan_of(given).is_built or not pads):
            return self._model_inputs
        if not plan_of(given).is_built:
            return self._collate_samples
        message = (
            "a built stream makes whole batches, so data_collator would not be used on them; leave it out, or pass "
            "stream.samples(rank=0, world_size=1) to have it collate the instances"
        )
        others = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        if all(isinstance(dataset, Stream | Loader | None) for dataset in (self.train_dataset, *others)):
            raise LazyDataError(message)
        warnings.warn(message, stacklevel=2)  # It is probably meant for the other dataset.
        return self._model_inputs

    def _has_plain_collator(self: Any) -> bool:
        """Return whether `data_collator` would only pad and stack, as a loader has done already."""
        collator = self.data_collator
        if type(collator) is transformers.DataCollatorWithPadding:
            return collator.padding in (True, "longest") and not collator.pad_to_multiple_of
        return collator is transformers.default_data_collator or type(collator) is transformers.DefaultDataCollator

    def _model_inputs(self: Any, batch: dict[str, Any]) -> dict[str, Any]:
        if not self.args.remove_unused_columns:
            return batch
        self._set_signature_columns_if_needed()
        taken = {*self._signature_columns, *(BATCH_KEYS if "kwargs" in self._signature_columns else ())}
        taken.update(packing_keys(self))
        return {name: value for name, value in batch.items() if name in taken}

    def _collate_samples(self: Any, batch: dict[str, Any]) -> Any:
        batch = {name: values for name, values in self._model_inputs(batch).items() if not isinstance(values, str)}
        if not batch:
            raise LazyDataError(
                "the model takes none of the columns; set remove_unused_columns=False for data_collator"
            )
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
            self._loader.set_epoch(LoaderView(self._loader).epoch + 1)


@dataclass(eq=False)
class _Epochs(_Batches):
    _steps: int

    def __iter__(self) -> Iterator[Any]:
        return map(self._finish, self._loader)

    def __len__(self) -> int:
        return self._steps

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)


@dataclass(eq=False)
class _OwnEpochs:
    """Trainer tells an epoch by its step, which is wrong if epochs differ in length. So the loader counts its own."""

    _batches: Iterator[Any]
    _steps: int

    def __iter__(self) -> Iterator[Any]:
        return islice(self._batches, self._steps)

    def __len__(self) -> int:
        return self._steps


def plan_of(given: Stream | Loader) -> Stage:
    return given._plan if isinstance(given, Stream) else LoaderView(given).job.plan


def gives_samples(given: Stream | Loader) -> bool:
    return isinstance(given, Loader) and LoaderView(given).gives_samples


def _scaled_steps(steps: int | None, old_size: int, new_size: int) -> int | None:
    """Return how many steps of `new_size` hold as much as `steps` of `old_size`, rounded up."""
    return None if steps is None else -(-steps * old_size // new_size)


def _read_state(checkpoint: Path) -> Any:
    try:
        return read_state(checkpoint)
    except LazyDataError as error:
        raise LazyDataError(f"{error}; or set ignore_data_skip=True to start the data from its beginning") from error
