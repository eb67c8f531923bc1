"""The question-answering records and loader of TensorFlow's Model Garden, without TensorFlow."""

import contextlib
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch.utils.data import IterableDataset

from lazydata.base.buffers import list_array
from lazydata.base.errors import LazyDataError, RowError, whole_number
from lazydata.base.rng import Keys
from lazydata.feed.loader import Loader
from lazydata.feed.ranks import Ranks
from lazydata.plan.state import State
from lazydata.sources.formats.tfrecord.writer import write_tfrecord
from lazydata.stream import Stream, source
from lazydata.tasks.layout import Layout
from lazydata.tasks.qa import QA
from lazydata.tasks.task import Task

__all__ = ["QADataConfig", "QuestionAnsweringDataLoader", "write_records"]

Tensors = dict[str, torch.Tensor]
_FIRST_UNIQUE_ID = 1_000_000_000
_WRITE_BATCH = 512
_PER_TOKEN = ("input_ids", "input_mask", "segment_ids", "paragraph_mask")
_LABELS = ("start_positions", "end_positions", "is_impossible")
_MODEL_NAMES = {"input_ids": "input_word_ids", "segment_ids": "input_type_ids"}
_RECORD_NAMES = {"attention_mask": "input_mask", "token_type_ids": "segment_ids"}


@dataclass(kw_only=True)
class QADataConfig:
    """`input_path` names TFRecord files: a path, glob or URL, or several joined by commas.

    With a folder as `input_preprocessed_data_path`, `input_path` is SQuAD JSON instead, and the loader first writes
    its records there. The fields from `version_2_with_negative` to `do_lower_case` say how records are written.
    """

    input_path: str = ""
    input_preprocessed_data_path: str = ""
    global_batch_size: int = 48
    is_training: bool = True
    seq_length: int = 384
    xlnet_format: bool = False
    version_2_with_negative: bool = False
    doc_stride: int = 128
    query_length: int = 64
    vocab_file: str = ""
    tokenization: str = "WordPiece"
    do_lower_case: bool = True
    file_type: str = "tfrecord"
    shuffle_buffer_size: int = 10_000
    seed: int = 0


class QuestionAnsweringDataLoader:
    def __init__(self, params: QADataConfig) -> None:
        if not params.input_path:
            raise LazyDataError("input_path is empty; set it to the path or glob of the TFRecord files")
        if params.file_type != "tfrecord":
            raise LazyDataError(f'file_type={params.file_type!r} cannot be read; convert the files to "tfrecord"')
        self._params = params

    def load(self, **options: Any) -> "Pairs":
        """Return this rank's `(x, y)` batches: shuffled and endless for training, every record once for evaluation.

        `options` are those of `Stream.batches`, such as `steps`, `rank`, `world_size` and `device`.
        """
        params = self._params
        ranks = Ranks(options.get("rank"), options.get("world_size"), options.get("group")).consumer.total
        batch_size, remainder = divmod(whole_number("global_batch_size", params.global_batch_size), ranks)
        if remainder:
            raise LazyDataError(
                f"global_batch_size={params.global_batch_size} does not divide among {ranks} ranks; "
                f"use a multiple of {ranks}"
            )
        x, y = _feature_names(params)
        records = _Records(tuple(dict.fromkeys(x + y)), whole_number("seq_length", params.seq_length))
        stream = source(self._record_files(), format="tfrecord").build(records)
        if params.is_training:
            stream = stream.shuffle(whole_number("shuffle_buffer_size", params.shuffle_buffer_size))
        else:
            options = {"epochs": 1, "tail": "uneven", **options}
        return Pairs(stream.batches(batch_size, **{"seed": params.seed, **options}), x, y)

    def _record_files(self) -> list[str]:
        params = self._params
        paths = [path.strip() for path in os.fspath(params.input_path).split(",")]
        if not params.input_preprocessed_data_path:
            return paths
        output = Path(params.input_preprocessed_data_path, f"{'train' if params.is_training else 'eval'}.tf_record")
        with contextlib.suppress(OSError):  # The writer says what is wrong with the folder.
            output.parent.mkdir(parents=True, exist_ok=True)
        write_records(paths, output, params)
        return [str(output)]


class Pairs(IterableDataset):
    """`(x, y)` dicts of int32 tensors. `loader` is the lazydata loader beneath, for `stats`, `skip` and the rest."""

    def __init__(self, loader: Loader, x: list[str], y: list[str]) -> None:
        self.loader, self._x, self._y = loader, x, y

    def __iter__(self) -> Iterator[tuple[Tensors, Tensors]]:
        return map(self._split, self.loader)

    def state_dict(self) -> State:
        return self.loader.state_dict()

    def load_state_dict(self, state: State) -> None:
        self.loader.load_state_dict(state)

    def _split(self, batch: Tensors) -> tuple[Tensors, Tensors]:
        x = {_MODEL_NAMES.get(name, name): batch[name].int() for name in self._x}
        return x, {name: batch[name].int() for name in self._y}


def _feature_names(params: QADataConfig) -> tuple[list[str], list[str]]:
    """Return the features that go into x and into y."""
    x = ["input_ids", "input_mask", "segment_ids"]
    if params.xlnet_format:
        x += ["class_index", "paragraph_mask"]
    if not params.is_training:
        return [*x, "unique_ids"], []
    return ([*x, "start_positions"], [*_LABELS]) if params.xlnet_format else (x, [*_LABELS[:2]])


class _Records(Task):
    """Checks the shapes of records that are instances already."""

    layout = Layout(attention_mask=False)

    def __init__(self, columns: tuple[str, ...], seq_length: int) -> None:
        self.columns, self.seq_length = columns, seq_length

    def describe(self) -> dict[str, Any]:
        return {"task": "model_garden_qa", "features": ",".join(self.columns), "seq_length": self.seq_length}

    def build(self, rows: pa.RecordBatch, keys: Keys, counts: Counter[str]) -> tuple[pa.RecordBatch, NDArray[np.int64]]:
        columns = {name: self._feature(name, rows[name]) for name in self.columns}
        counts["tokens"] += int(np.count_nonzero(columns["input_mask"].values))
        return pa.record_batch(columns), np.arange(len(rows))

    def _feature(self, name: str, lists: pa.Array) -> pa.Array:
        """Return one feature as int32, after checking that every record has the right number of values."""
        if not pa.types.is_integer(getattr(lists.type, "value_type", pa.null())):
            raise RowError(f"feature {name!r} holds {lists.type}, not integers; name files of SQuAD records")
        width = self.seq_length if name in _PER_TOKEN else 1
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        if len(misfits := np.flatnonzero(lengths != width)):
            raise RowError(
                f"feature {name!r} has {lengths[misfits[0]]} values, not {width}; set seq_length, is_training and "
                "xlnet_format to what the records were written with",
                int(misfits[0]),
            )
        values = lists.flatten().to_numpy()
        narrow = values.astype(np.int32)
        if len(misfits := np.flatnonzero(narrow != values)):
            raise RowError(f"feature {name!r} does not fit in int32; correct the record", int(misfits[0]) // width)
        return list_array(narrow, np.arange(len(lists) + 1) * width) if name in _PER_TOKEN else pa.array(narrow)


def write_records(
    squad: Any, output: str | os.PathLike[str], config: QADataConfig, *, tokenizer: Any = None
) -> dict[str, Any]:
    """Write a record for each window of `squad`, in order, and return the loader's `stats()`.

    `squad` is a stream of SQuAD rows or anything that `lazydata.source` accepts. `tokenizer` takes the place of
    the config's `vocab_file`, `tokenization` and `do_lower_case`.
    """
    task_class = QA if config.version_2_with_negative or not config.is_training else _AnswerableQA
    task = task_class(
        _tokenizer(config) if tokenizer is None else tokenizer,
        max_length=config.seq_length,
        step=config.doc_stride,
        max_question=config.query_length,
        order="xlnet" if config.xlnet_format else "bert",
        features=True,
        token_type_ids=True,
        evaluation=not config.is_training,
        answers="answers" if config.is_training else None,
    )
    rows = squad if isinstance(squad, Stream) else source(squad)
    with rows.build(task).batches(_WRITE_BATCH, epochs=1, rank=0, world_size=1) as loader:
        write_tfrecord(output, _as_records(loader, [*_PER_TOKEN, "class_index", *(_LABELS * config.is_training)]))
        return loader.stats()


class _AnswerableQA(QA):
    """A `QA` task that refuses a question with no answer."""

    def build(self, rows: pa.RecordBatch, keys: Keys, counts: Counter[str]) -> tuple[pa.RecordBatch, NDArray[np.int64]]:
        built = super().build(rows, keys, counts)
        if pa.types.is_struct(rows["answers"].type):
            answered = pc.list_value_length(rows["answers"].field("text")).fill_null(0).to_numpy()
            if not answered.all():
                raise RowError("the question has no answer; set version_2_with_negative=True", int(answered.argmin()))
        return built


def _as_records(batches: Iterable[Tensors], names: list[str]) -> Iterator[pa.RecordBatch]:
    """Yield the features `names` of each batch as Model Garden's records, with running unique ids."""
    unique_id = _FIRST_UNIQUE_ID
    for batch in batches:
        count = len(batch["input_ids"])
        renamed = {_RECORD_NAMES.get(name, name): values for name, values in batch.items()}
        arrays = {"unique_ids": unique_id + np.arange(count), **{name: renamed[name].numpy() for name in names}}
        unique_id += count
        yield pa.record_batch(
            {
                name: list_array(array.ravel(), np.arange(count + 1) * (array.size // count))
                for name, array in arrays.items()
            }
        )


def _tokenizer(config: QADataConfig) -> Any:
    from transformers import AlbertTokenizer, BertTokenizer

    kinds: dict[str, Any] = {"WordPiece": BertTokenizer, "SentencePiece": AlbertTokenizer}
    if config.tokenization not in kinds:
        raise LazyDataError(f"tokenization={config.tokenization!r} is not known; use one of {list(kinds)}")
    if not os.path.isfile(config.vocab_file):
        raise LazyDataError(
            f"vocab_file={config.vocab_file!r} is not a file; name a vocab.txt or a SentencePiece model, "
            "or pass tokenizer= to write_records"
        )
    if config.tokenization == "SentencePiece":
        try:
            import google.protobuf  # noqa: F401
            import sentencepiece  # noqa: F401
        except ImportError:
            raise LazyDataError(
                'a SentencePiece model needs sentencepiece and protobuf; run: pip install "lazydata[sentencepiece]"'
            ) from None
    kind = kinds[config.tokenization]
    # transformers finds a vocabulary by its name in a folder, and would prefer a tokenizer.json beside it.
    with tempfile.TemporaryDirectory() as folder:
        shutil.copyfile(config.vocab_file, Path(folder, kind.vocab_files_names["vocab_file"]))
        return kind.from_pretrained(folder, do_lower_case=config.do_lower_case)
