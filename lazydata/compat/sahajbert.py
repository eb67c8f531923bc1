"""The names of sahajBERT's `data.py`.

`make_lazy_wikioscar_dataset` runs on lazydata's engine. The two functions that build instances give the original's
output exactly, at the original's speed, and draw from the global `random` as it did.
"""

import random
import secrets
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import count, islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from torch.utils.data import IterableDataset, get_worker_info

from lazydata.base.errors import LazyDataError, whole_number
from lazydata.feed.loader import Loader
from lazydata.feed.producer import Producer
from lazydata.stream import Stream, mix, source
from lazydata.tasks.sop import SOP
from lazydata.text.sentences import Sentences, bnlp_sentences

__all__ = [
    "WrappedIterableDataset",
    "create_instances_from_document",
    "make_lazy_wikioscar_dataset",
    "tokenize_function",
]

_LENGTH = 512
_PREFETCHED_SAMPLES = 64


def create_instances_from_document(tokenizer: Any, document: str, max_seq_length: int) -> list[Any]:
    """Return padded sentence-order pairs from one document. Full pairs are truncated and lone sentences are dropped."""
    instances = []
    for chunk in _chunks(tokenizer, bnlp_sentences(document.replace("।", " । ")), max_seq_length):
        if len(chunk) < 2:
            continue
        cut = random.randint(1, len(chunk) - 1)
        swapped = random.random() < 0.5
        first, second = (chunk[cut:], chunk[:cut]) if swapped else (chunk[:cut], chunk[cut:])
        instance = tokenizer(
            " ".join(first),
            " ".join(second),
            truncation="longest_first",
            padding="max_length",
            max_length=max_seq_length,
            return_token_type_ids=True,
            return_attention_mask=True,
            return_special_tokens_mask=True,
        )
        instance["sentence_order_label"] = int(swapped)
        instances.append(instance)
    return instances


def _chunks(tokenizer: Any, sentences: list[str], max_tokens: int) -> Iterator[list[str]]:
    """Yield runs of sentences, each closed by the sentence that brings it to `max_tokens`."""
    start = tokens = 0
    for end, sentence in enumerate(sentences, 1):
        tokens += len(tokenizer.tokenize(sentence))
        if tokens >= max_tokens or end == len(sentences):
            yield sentences[start:end]
            start, tokens = end, 0


def tokenize_function(tokenizer: Any, examples: Mapping[str, Sequence[str | None]]) -> dict[str, list[Any]]:
    """Return the 512-token instances of every text in `examples["text"]` that is not blank, as a dict of columns."""
    instances = [
        instance
        for text in examples["text"]
        if text and not text.isspace()
        for instance in create_instances_from_document(tokenizer, text, _LENGTH)
    ]
    names = ("input_ids", "token_type_ids", "attention_mask", "special_tokens_mask", "sentence_order_label")
    return {name: [instance[name] for instance in instances] for name in names}


class WrappedIterableDataset(IterableDataset):
    """Repeats an iterable for ever, prefetching on a thread. A pass that gives nothing raises.

    DataLoader workers take turns at the samples, so the iterable must have the same order in each. One that already
    divides itself among workers needs `splits_itself=True`, which is the default for the iterables of `datasets`
    and lazydata. `verbose` is ignored, as in the original.
    """

    def __init__(self, hf_iterable: Iterable[Any], verbose: bool = True, *, splits_itself: bool | None = None) -> None:
        self.hf_iterable = hf_iterable
        self.verbose = verbose
        self.splits_itself = _splits_itself(hf_iterable) if splits_itself is None else splits_itself

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        index, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        samples: Iterator[Any]
        if self.splits_itself:
            samples = _repeat(self.hf_iterable, may_be_empty=index > 0)  # There may be more workers than shards.
        else:
            samples = islice(_repeat(self.hf_iterable), index, None, workers)
        with closing(Producer()) as producer:
            yield from producer.start(samples, _PREFETCHED_SAMPLES, lambda sample: 0)


def _splits_itself(iterable: object) -> bool:
    datasets = sys.modules.get("datasets")  # If it was never imported, this is not one of its objects.
    if datasets and isinstance(iterable, datasets.IterableDataset):
        return True
    return isinstance(iterable, Loader)


def _repeat(iterable: Iterable[Any], *, may_be_empty: bool = False) -> Iterator[Any]:
    for passes in count():
        empty = True
        for sample in iterable:
            empty = False
            yield sample
        if empty and passes:
            raise LazyDataError("the wrapped iterable cannot start again; pass a list or a dataset, not an iterator")
        if empty and may_be_empty:
            return
        if empty:
            raise LazyDataError("the wrapped iterable is empty; check its files and filters")


def make_lazy_wikioscar_dataset(
    tokenizer: Any,
    probs: Sequence[float] = (0.23, 0.77),
    shuffle_buffer_size: int = 10**4,
    shuffle_seed: int | None = None,
    preprocessing_batch_size: int = 256,
    *,
    wiki: Any = None,
    oscar: Any = None,
    orig: bool = False,
    sentences: str | Sentences = "auto",
) -> Loader:
    """Return endless unmasked 512-token samples of Bengali Wikipedia and web text, mixed by document by `probs`.

    `wiki` and `oscar` replace a corpus by a stream or by anything that `lazydata.source` accepts. `orig=True` adds
    a string such as `wiki[<title>]` or `oscar[<id>]` to each sample. Every process gets the whole stream, in the
    order of its `shuffle_seed`; None draws a fresh one.
    """
    if len(probs) != 2:
        raise LazyDataError(f"probs={probs!r} is not usable; pass two weights, for Wikipedia and for the web corpus")
    corpora = {
        "wiki": source("wikimedia/wikipedia", "20231101.bn") if wiki is None else _stream(wiki),
        "oscar": source("HuggingFaceFW/fineweb-2", "ben_Beng") if oscar is None else _stream(oscar),
    }
    if orig:
        corpora = {name: rows.map(partial(_provenance, name), batched="arrow") for name, rows in corpora.items()}
    task = SOP(tokenizer, max_length=_LENGTH, mask=0, sentences=sentences)
    return (
        mix(corpora, weights=dict(zip(corpora, probs, strict=True)))
        .build(task, keep=("orig",) if orig else ())
        .shuffle(whole_number("shuffle_buffer_size", shuffle_buffer_size))
        .samples(
            whole_number("preprocessing_batch_size", preprocessing_batch_size),
            seed=secrets.randbits(31) if shuffle_seed is None else shuffle_seed,
            rank=0,
            world_size=1,
        )
    )


def _stream(corpus: Any) -> Stream:
    return corpus if isinstance(corpus, Stream) else source(corpus)


def _provenance(corpus: str, rows: pa.RecordBatch) -> dict[str, pa.Array]:
    """Return the column `orig`, which names each row's corpus and its title or id."""
    candidates = ("title", "id") if corpus == "wiki" else ("id", "title")
    column = next((name for name in candidates if name in rows.schema.names), None)
    if column is None:
        raise LazyDataError(f"orig=True needs a title or id column in {corpus}; rename one with source(columns=...)")
    names = rows[column].cast(pa.string()).fill_null("")
    return {"orig": pc.binary_join_element_wise(f"{corpus}[", names, "]", "")}
