"""Rival tokenizer engines, each on one thread and through its fastest call.

Each is made from a `tokenizer.json`. `given` puts Arrow texts into the form that it takes, `encode` does the work, and
`documents` turns the result into an array of ids for each text.
"""

import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from contenders import TOKENIZERS_1

if folder := os.environ.get(TOKENIZERS_1):  # transformers needs an earlier version, so this one lives apart.
    sys.path.insert(0, folder)


class Tokie:
    def __init__(self, file: Path) -> None:
        import tokie

        self._tokenizer = tokie.Tokenizer.from_json(str(file))
        self._tokenizer.no_truncation()

    def given(self, texts: pa.Array) -> Any:
        return texts.to_pylist()

    def encode(self, texts: Any) -> Any:
        return self._tokenizer.encode_batch_flat(texts, add_special_tokens=False)

    def documents(self, encoded: Any) -> list[Any]:
        return np.split(encoded[0], np.cumsum(encoded[1][:-1], dtype=np.int64))


class Gigatoken:
    def __init__(self, file: Path) -> None:
        import gigatoken

        self._tokenizer = gigatoken.Tokenizer.from_json(file.read_bytes())

    def given(self, texts: pa.Array) -> Any:
        import awkward

        return awkward.drop_none(awkward.from_arrow(texts.cast(pa.large_string())))  # It needs 64-bit offsets.

    def encode(self, texts: Any) -> Any:
        return self._tokenizer.encode_batch(texts, parallel=False)

    def documents(self, encoded: Any) -> list[Any]:
        return np.split(encoded.layout.content.data, encoded.layout.offsets.data[1:-1])


class Tokenizers1:
    def __init__(self, file: Path) -> None:
        import tokenizers

        tokenizers.set_max_threads(1)
        self._tokenizer = tokenizers.Tokenizer.from_file(str(file)).compile()

    def given(self, texts: pa.Array) -> Any:
        return texts.to_pylist()

    def encode(self, texts: Any) -> Any:
        return self._tokenizer.encode_batch(texts, add_special_tokens=False)

    def documents(self, encoded: Any) -> list[Any]:
        return [np.from_dlpack(encoding.ids_dlpack) for encoding in encoded]
