"""The names of ERNIE-Health's `dataset.py`, for torch."""

import os
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from operator import index as as_index
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import ArrayLike, NDArray
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from lazydata.base.errors import LazyDataError, whole_number
from lazydata.sources.base.names import IDS_ENDING
from lazydata.sources.formats.token_store import TokenStore, without_indexes
from lazydata.tasks.layout import IDS, Layout
from lazydata.tasks.masking import IGNORED, masking_for
from lazydata.tasks.mlm import cut_at_words, single_template
from lazydata.tasks.parts.framing import frame
from lazydata.tasks.parts.stored_ids import in_terms_of
from lazydata.tasks.parts.token_columns import resolve_suffixes
from lazydata.text.tokenizer import Tokenizer
from lazydata.text.vocabulary import SPECIAL_TOKEN, WORD_START, Vocabulary

__all__ = ["DataCollatorForErnieHealth", "MedicalCorpus", "create_dataloader"]


class MedicalCorpus(Dataset):
    """The rows of the token stores directly inside `data_path`, in the order of their names.

    An item is a list of ids, all in the vocabulary, and an int64 array that is 1 where a token continues a word.
    """

    def __init__(self, data_path: str | os.PathLike[str], tokenizer: Any) -> None:
        try:
            names = without_indexes(sorted(os.listdir(data_path)), os.fspath(data_path))
        except (OSError, LazyDataError) as error:
            raise _NoStore(f"cannot read token stores from {os.fspath(data_path)!r}: {error}") from error
        self._stores = [TokenStore(Path(data_path, name)) for name in names if name.endswith(IDS_ENDING)]
        if not self._stores:
            raise _NoStore(f"{os.fspath(data_path)!r} holds no *{IDS_ENDING}; write a store with `lazydata export`")
        self._tokenizer = Tokenizer(tokenizer)
        self._vocabulary = Vocabulary(self._tokenizer)
        for store in self._stores:
            self._checked_ids(store, np.empty(0, np.int32))
        self._starts = [0, *accumulate(map(len, self._stores))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> tuple[list[int], NDArray[np.int64]]:
        if not -len(self) <= (index := as_index(index)) < len(self):
            raise IndexError(f"item {index} is outside a corpus of {len(self)}")
        index %= len(self)
        file = bisect_right(self._starts, index) - 1
        store, row = self._stores[file], index - self._starts[file]
        stored = self._checked_ids(store, store[row])
        bounds = np.array([0, len(stored)], np.int64)
        ids, suffixes = resolve_suffixes(
            stored, bounds, self._tokenizer, self._vocabulary.size, f"row {row} of {store.path!r}"
        )
        is_suffix = self._vocabulary.word_traits(ids, bounds) & WORD_START == 0
        is_suffix[suffixes] = True
        return ids.tolist(), is_suffix.astype(np.int64)

    def _checked_ids(self, store: TokenStore, ids: np.ndarray) -> np.ndarray:
        """Return `ids` in terms of this corpus's tokenizer, if the store says which tokenizer wrote it."""
        return in_terms_of(self._tokenizer, store._writer, ids, repr(store.path), 0) if store._writer else ids


class _NoStore(LazyDataError, ValueError):
    """No token store can be read. This is also a `ValueError`, which is what callers of the original catch."""


class DataCollatorForErnieHealth:
    """Masks B items of a `MedicalCorpus` by whole words, twice: rows `i` and `i + B` are two views of item `i`.

    Gives the masked ids, the original ids and the labels, each int64 of shape (2B, `max_seq_length`); with
    `return_dict`, as `input_ids`, `raw_input_ids` and `generator_labels`. An item that is too long keeps the whole
    words that fit. Masks follow torch's generator, so `torch.manual_seed` repeats them and workers differ.
    """

    def __init__(self, tokenizer: Any, mlm_prob: float, max_seq_length: int, return_dict: bool = False) -> None:
        vocabulary = Vocabulary(Tokenizer(tokenizer))
        self._template, self._id_type = single_template(vocabulary), vocabulary.id_type
        self._specials = vocabulary.traits & SPECIAL_TOKEN
        length = whole_number("max_seq_length", max_seq_length, self._template.size + 1)
        self._room = length - self._template.size
        masking = masking_for(vocabulary, mask=mlm_prob, whole_word=True)
        if masking is None:
            raise LazyDataError("mlm_prob=0 leaves nothing to predict; pass the share of tokens to mask, such as 0.15")
        self._layout = Layout(
            pad_id=vocabulary.pad_id or 0,
            length=length,
            attention_mask=False,
            masking=replace(masking, at_least_one=True),
            views=2,
        )
        self.return_dict = return_dict

    def __call__(self, data: Sequence[tuple[ArrayLike, ArrayLike]]) -> Any:
        ids, traits, bounds = self._flatten(data)
        # An item's first span ends at the first cut after its start; an empty item ends where it starts.
        cuts = np.append(cut_at_words(traits, bounds, self._room)[:, 1], len(ids))
        stops = np.minimum(cuts[np.searchsorted(cuts[:-1], bounds[:-1], "right")], bounds[1:])
        instances = frame(self._template, ids, traits, np.column_stack([bounds[:-1], stops]), self._id_type)
        keys = torch.randint(2**63 - 1, (len(data),), device="cpu").numpy().view(np.uint64)
        batch = self._layout.collate(pa.record_batch(instances), keys)
        masked, labels = batch[IDS], batch["labels"]
        tensors = tuple(map(torch.from_numpy, (masked, np.where(labels == IGNORED, masked, labels), labels)))
        if self.return_dict:
            return dict(zip((IDS, "raw_input_ids", "generator_labels"), tensors, strict=True))
        return tensors

    def _flatten(self, data: Sequence[Any]) -> tuple[NDArray[np.int32], NDArray[np.uint8], NDArray[np.int64]]:
        """Return the ids of all items in one array, their traits, and the bounds of each item."""
        if not len(data) or any(len(item) != 2 or np.shape(item[0]) != np.shape(item[1]) for item in data):
            raise LazyDataError("the collator needs pairs of ids and is_suffix, equally long; pass MedicalCorpus items")
        bounds = np.cumsum([0, *(len(ids) for ids, _ in data)], dtype=np.int64)
        ids, is_suffix = (np.concatenate(part).astype(np.int64) for part in zip(*data, strict=True))
        if len(wrong := ids[(ids < 0) | (ids >= len(self._specials))]):
            raise LazyDataError(
                f"an item holds the id {wrong[0]}, but the tokenizer's ids are below {len(self._specials)}; "
                "give the corpus and the collator the same tokenizer"
            )
        return ids.astype(np.int32), self._specials[ids] | np.uint8(WORD_START) * (is_suffix == 0), bounds


class _ReshufflingSampler(DistributedSampler):
    """Moves on to the next epoch by itself, as Paddle's sampler does."""

    epoch: int

    def __iter__(self) -> Iterator[int]:
        order = super().__iter__()
        self.epoch += 1
        yield from order


def create_dataloader(
    dataset: Dataset,
    mode: str = "train",
    batch_size: int = 1,
    use_gpu: bool = True,
    data_collator: Callable[[Any], Any] | None = None,
) -> DataLoader:
    """Return a DataLoader, shuffled for `mode="train"` and else in order.

    Training with `use_gpu` is divided among torch.distributed ranks.
    """
    training = mode == "train"
    sharded = training and use_gpu and torch.distributed.is_available() and torch.distributed.is_initialized()
    return DataLoader(
        dataset,
        batch_size=whole_number("batch_size", batch_size),
        shuffle=training and not sharded,
        sampler=_ReshufflingSampler(dataset) if sharded else None,
        collate_fn=data_collator,
    )
