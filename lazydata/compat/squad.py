"""The names of tinygrad's `extra/datasets/squad.py`, which makes the features of MLPerf's BERT inference."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lazydata.base.errors import LazyDataError, whole_number
from lazydata.sources.base.session import MB, Session
from lazydata.sources.source import make_source, read_in_order
from lazydata.sources.transport.handle import Handle
from lazydata.sources.transport.http import probe
from lazydata.tasks.parts.windows import max_context_windows, window_spans
from lazydata.text.encoder import Encoder

__all__ = ["convert_example_to_features", "init_dataset", "iterate"]

DEV_URL = "https://rajpurkar.github.io/SQuAD-explorer/dataset/dev-v1.1.json"
_LENGTH, _MAX_QUESTION, _STEP = 384, 64, 128
_WORD = re.compile("[^ \t\r\n\u202f]+")


def init_dataset(path: str | os.PathLike[str] | None = None) -> list[dict[str, Any]]:
    """Return the examples of a SQuAD file or URL: `id`, `question`, `context` as words, and `answers` as texts.

    With no path, the v1.1 dev set is fetched once into `$XDG_CACHE_HOME/lazydata`, by default under `~/.cache`.
    """
    rows = _rows(_cached_dev_set() if path is None else path)
    words = {context: _WORD.findall(context) for context in {row["context"] for row in rows}}
    return [{**row, "context": words[row["context"]], "answers": row["answers"]["text"]} for row in rows]


def convert_example_to_features(example: Mapping[str, Any], tokenizer: Any) -> list[dict[str, Any]]:
    """Return one dict for each window over the example's context; none if it is empty.

    `input_ids`, `input_mask` and `segment_ids` are float32 of shape (1, 384) and `tokens` is unpadded. The maps
    `token_to_orig_map` and `token_is_max_context` go from a context token's position to its word's index and a bool.
    """
    if isinstance(example["context"], str):
        raise LazyDataError("the example's context is one string; pass a list of words, as init_dataset gives")
    if None in (getattr(tokenizer, "cls_token_id", None), getattr(tokenizer, "sep_token_id", None)):
        raise LazyDataError("the tokenizer has no class or separator token; pass a transformers BertTokenizer")
    encoder, pieces = _tables(tokenizer, len(tokenizer))
    tokens = encoder.tokenize(pa.array([example["question"], *example["context"]], pa.large_string()))
    question, context = np.split(tokens.ids, tokens.bounds[1:2])
    word_of = np.repeat(np.arange(len(example["context"])), np.diff(tokens.bounds[1:]))
    separator = [tokenizer.sep_token_id]
    head = np.concatenate([[tokenizer.cls_token_id], question[:_MAX_QUESTION], separator])

    spans = window_spans(len(context), _LENGTH - len(head) - 1, _STEP)
    best_window = max_context_windows(spans, len(context))
    features = []
    for window, (start, stop) in enumerate(spans):
        ids = np.concatenate([head, context[start:stop], separator])
        input_ids, input_mask, segment_ids = np.zeros((3, 1, _LENGTH), np.float32)
        input_ids[0, : len(ids)] = ids
        input_mask[0, : len(ids)] = 1
        segment_ids[0, len(head) : len(ids)] = 1
        positions = range(len(head), len(ids) - 1)
        features.append(
            {
                "input_ids": input_ids,
                "input_mask": input_mask,
                "segment_ids": segment_ids,
                "token_to_orig_map": dict(zip(positions, word_of[start:stop].tolist(), strict=True)),
                "token_is_max_context": dict(zip(positions, (best_window[start:stop] == window).tolist(), strict=True)),
                "tokens": pieces[ids].tolist(),
            }
        )
    return features


def iterate(
    tokenizer: Any, start: int = 0, path: str | os.PathLike[str] | None = None
) -> Iterator[tuple[list[dict[str, Any]], dict[str, Any]]]:
    """Yield `(features, example)` for each example of `init_dataset(path)`, from number `start` on."""
    start = whole_number("start", start, 0)
    for example in init_dataset(path)[start:]:
        yield convert_example_to_features(example, tokenizer), example


@lru_cache(maxsize=2)
def _tables(tokenizer: Any, size: int) -> tuple[Encoder, np.ndarray]:
    """Return an encoder and the text of each id. `size` is in the key so that added tokens make new ones."""
    vocabulary = tokenizer.get_vocab()
    pieces = np.empty(max(vocabulary.values()) + 1, object)
    pieces[list(vocabulary.values())] = np.array(list(vocabulary), object)
    return Encoder(tokenizer), pieces


def _rows(path: str | os.PathLike[str], format: str | None = None) -> list[dict[str, Any]]:
    batches = read_in_order(make_source(path, format=format), ["id", "question", "context", "answers"])
    return [row for batch in batches for row in batch.to_pylist()]


def _cached_dev_set() -> Path:
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lazydata", "squad", "dev-v1.1.json")
    if not path.exists():
        try:
            _download(DEV_URL, path)
        except OSError as error:
            raise LazyDataError(
                f"cannot save the dev set as {path}: {error.strerror}; set XDG_CACHE_HOME to a folder with room "
                "that you may write to, or pass path="
            ) from error
    return path


def _download(url: str, path: Path) -> None:
    """Download `url` to `path`, which appears only once all of the file is on disk and has been read as SQuAD."""
    path.parent.mkdir(parents=True, exist_ok=True)
    [file] = probe([url])
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder, closing(Session()) as session:
        partial = Path(folder, path.name)
        with Handle(file, session).open([(0, file.size)]) as remote, partial.open("wb") as local:
            shutil.copyfileobj(remote, local, MB)
            local.flush()
            os.fsync(local.fileno())
        try:
            _rows(partial, "squad")
        except LazyDataError as error:
            raise LazyDataError(f"{url} did not give SQuAD JSON; download the file and pass path=") from error
        partial.replace(path)
