"""What the name of a file tells: its format and its compression."""

import os
import re
from functools import lru_cache

# Arrow's gzip codec reads zlib streams too.
COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zlib": "gzip", ".zst": "zstd", ".zstd": "zstd"}
COMPRESSIONS |= {".bz2": "bz2", ".xz": "xz", ".zip": "zip"}
TAR_COMPRESSIONS = {".tgz": "gzip", ".tbz": "bz2", ".tbz2": "bz2", ".txz": "xz", ".tzst": "zstd"}
_TAR_ENDINGS = (".tar", *TAR_COMPRESSIONS, *(f".tar{ending}" for ending in COMPRESSIONS))
IDS_ENDING = "_ids.npy"  # The ending of a token store's file of ids.
PROSE_ENDINGS = (".md", ".markdown", ".rst")
_EXTENSIONS = {
    "parquet": (".parquet", ".parq", ".pq"),
    "jsonl": (".jsonl", ".ndjson", ".json"),
    "csv": (".csv",),
    "tsv": (".tsv", ".tab"),
    "text": (".txt", ".text", *PROSE_ENDINGS),
    "conll": (".conll", ".conllu", ".conllx"),
    "arrow": (".arrow", ".arrows", ".feather", ".ipc"),
    "tfrecord": (".tfrecord", ".tfrecords", ".tf_record"),
}
LATER_FORMATS = ("conll",)
"""The formats that the first two releases did not know by their extensions, and so passed over in a folder."""
_FORMATS = {extension: name for name, known in _EXTENSIONS.items() for extension in known}
_SHARD_SUFFIX = re.compile(r"-\d+(-of-\d+)?$")  # As in train.tfrecord-00000-of-00002.


def is_tar(file_name: str) -> bool:
    return file_name.lower().endswith(_TAR_ENDINGS)


def format_of(file_name: str) -> str | None:
    if file_name.endswith(IDS_ENDING):
        return "tokens"
    return _format_of_ending(file_name[file_name.find(".", file_name.rfind("/") + 2) :])


@lru_cache(64)
def _format_of_ending(ending: str) -> str | None:
    stem, extension = os.path.splitext(f"file{ending.lower()}")
    if extension in COMPRESSIONS:
        extension = os.path.splitext(stem)[1]
    extension = _SHARD_SUFFIX.sub("", extension)
    return _FORMATS.get(extension)
