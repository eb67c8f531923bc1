"""TRL's SFT and DPO trainers on streams, which they split, resume and evaluate as lazydata's Trainer does."""

import copy
import inspect
import warnings
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any, ClassVar

from lazydata.base.errors import LazyDataError
from lazydata.feed.loader import Loader
from lazydata.plan.build import tasks_of
from lazydata.stream import Stream
from lazydata.tasks.chat.chat import Chat
from lazydata.tasks.classify import Classify
from lazydata.tasks.isolation import BATCH_KEYS, POSITIONS
from lazydata.tasks.spans import Spans
from lazydata.tasks.tag import Tag
from lazydata.tasks.task import Task

if find_spec("trl") is None:
    raise LazyDataError('these trainers need TRL; run: pip install "lazydata[trl]"')

import datasets
import trl

from lazydata.integrations.trainer import TrainerMixin, gives_samples, plan_of

__all__ = ["DPOTrainer", "SFTTrainer"]

_MODEL_KEYS = ("input_ids", "attention_mask", "labels", "completion_mask", POSITIONS, *BATCH_KEYS)
# Settings by which TRL prepares its own datasets, and what does that job for a stream.
_REFUSED = {
    "packing": "build with ld.Chat(..., pack=True)",
    "eval_packing": "build with ld.Chat(..., pack=True)",
    "padding_free": "build with ld.Chat(..., pack=True)",
    "assistant_only_loss": "ld.Chat trains on the assistant's turns by default",
    "completion_only_loss": "ld.Chat trains on the completion by default",
    "chat_template_path": "give the task template=",
    "formatting_func": "format the rows with .map",
    "precompute_ref_log_probs": "they cannot be stored with a stream",
}
# The same, for settings that ask for something when they are false too.
_OTHERWISE = {
    "max_length": "give the task max_length=",
    "truncation_mode": "the task keeps the start of a long row, or with long_rows='drop' leaves the row out",
    "completion_only_loss": "give the task loss='all'",
}


class _OnStreams(TrainerMixin):
    """TRL's constructors accept only `datasets` objects, so a dataset of one row stands in while they run."""

    _takes_pairs: ClassVar[bool]

    def __init__(
        self: Any, *arguments: Any, allow: Iterable[str] = (), max_tokens: int | None = None, **options: Any
    ) -> None:
        given = inspect.signature(super(TrainerMixin, self).__init__).bind(*arguments, **options).arguments
        self._has_own_collator = given.get("data_collator") is not None
        train, held_out = given.get("train_dataset"), given.get("eval_dataset")
        used = [train, *(held_out.values() if isinstance(held_out, dict) else [held_out])]
        for dataset in used:
            if isinstance(dataset, Stream | Loader):
                self._check(dataset, _changed_settings(given.get("args")) | given)
        self._stand_in = None
        if isinstance(train, Stream | Loader):
            # From a conversation TRL learns to let generation stop at the template's end of a turn.
            is_chat = any(isinstance(task, Chat) for task in tasks_of(plan_of(train)))
            row = {"messages": [{"role": "user", "content": "a"}]} if is_chat else {"labels": [0]}
            given["train_dataset"] = self._stand_in = datasets.Dataset.from_list([row])
        # The task has its own masks, but for this setting TRL would ask for a template with tags.
        settings = given.get("args")
        wants_tags = getattr(settings, "assistant_only_loss", False)
        if settings and wants_tags and all(isinstance(dataset, Stream | Loader | None) for dataset in used):
            given["args"] = copy.copy(settings)
            given["args"].assistant_only_loss = False
        multiple = getattr(settings, "pad_to_multiple_of", None) if isinstance(train, Stream) else None
        super().__init__(**given, allow=allow, max_tokens=max_tokens, pad_to_multiple_of=multiple)
        if self._stand_in is not None:
            self.train_dataset = train

    def _check(self, given: Stream | Loader, settings: dict[str, Any]) -> None:
        tasks = tasks_of(plan_of(given))
        if not tasks or any(
            task.layout.paired != self._takes_pairs or isinstance(task, Classify | Tag | Spans) for task in tasks
        ):
            task = "Preference" if self._takes_pairs else "Chat"
            raise LazyDataError(f"{type(self).__name__} needs another task; use rows.build(ld.{task}(tokenizer))")
        if gives_samples(given) and not self._has_own_collator:
            raise LazyDataError("TRL's collator does not take these samples; pass the stream itself")
        for name, value in settings.items():
            if value is None or all(_does_already(task, name, value) for task in tasks):
                continue
            if remedy := (value and _REFUSED.get(name)) or _OTHERWISE.get(name):
                raise LazyDataError(f"{name} has no effect on a stream, so leave it out ({remedy})")
            if name == "pad_to_multiple_of" and isinstance(given, Loader):  # It changes only the speed.
                warnings.warn(f"{name} has no effect on a loader; pass it to .batches", stacklevel=3)

    def _prepare_dataset(self: Any, dataset: Any, *arguments: Any) -> Any:
        if isinstance(dataset, Stream | Loader):
            self._check(dataset, {})
        elif dataset is not self._stand_in:
            return super()._prepare_dataset(dataset, *arguments)  # type: ignore[misc]
        return dataset

    def _has_plain_collator(self: Any) -> bool:
        return not self._has_own_collator

    def _model_inputs(self: Any, batch: dict[str, Any]) -> dict[str, Any]:
        is_narrowed = self.args.remove_unused_columns
        return {name: value for name, value in batch.items() if name in _MODEL_KEYS or not is_narrowed}


def _changed_settings(settings: Any) -> dict[str, Any]:
    """Return the trainer's settings for preparing data that differ from their defaults."""
    values = {} if settings is None else vars(settings)
    names = values.keys() & {*_REFUSED, *_OTHERWISE, "pad_to_multiple_of"}
    return {name: values[name] for name in names if values[name] != getattr(type(settings), name, None)}


def _does_already(task: Task, setting: str, value: Any) -> bool:
    options = task.describe()
    if setting in ("assistant_only_loss", "completion_only_loss"):
        return bool(value) == (options.get("loss", "all") != "all")
    if setting in ("packing", "eval_packing"):
        return bool(value == options.get("pack"))
    return setting == "max_length" and value == options.get("max_length")


class SFTTrainer(_OnStreams, trl.SFTTrainer):
    """`trl.SFTTrainer` for streams that are built with `ld.Chat` or `ld.Causal`. The task's `max_length` counts."""

    _takes_pairs = False


class DPOTrainer(_OnStreams, trl.DPOTrainer):
    """`trl.DPOTrainer` for streams that are built with `ld.Preference`. The task's `max_length` counts."""

    _takes_pairs = True
