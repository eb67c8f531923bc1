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
TOKEN_FORMATS = ("ds", "bin", "npy")
"""The token files of other stacks, by their extensions. Those may be anything, so `format_of` does not know them."""
INDEX, METADATA, MASK = "index", "metadata", "mask"  # What a file beside a token file may be to it.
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


def token_format_of(file_name: str, format: str | None = None) -> str | None:
    """Return which of `TOKEN_FORMATS` a file would be read as, given the user's `format`."""
    if format is None and file_name.endswith((".ds", ".bin", ".npy")) and not format_of(file_name):
        return file_name.rpartition(".")[2]
    return format if format in TOKEN_FORMATS else None


def companion_names(file_name: str, format: str) -> dict[str, str]:
    """Return the names of the files that may belong to a token file, by what each would be to it."""
    if format == "ds":
        return {INDEX: f"{file_name}.index", METADATA: f"{file_name}.metadata", MASK: f"{file_name}.loss"}
    if format == "bin":
        return {INDEX: f"{file_name.removesuffix('.bin')}.idx"}
    # OLMo's and open-instruct's scripts for finetuning write these masks.
    mask = re.sub(r"token_ids(?=[^/]*$)", "labels_mask", re.sub(r"input_ids(?=[^/]*$)", "label_mask", file_name))
    return {INDEX: f"{file_name.removesuffix('.npy')}.csv.gz"} | ({MASK: mask} if mask != file_name else {})


def indexed_name(file_name: str) -> str | None:
    """Return the name of the token file that a Megatron or datatrove index is for, or None for any other file."""
    if file_name.endswith(".ds.index"):
        return file_name.removesuffix(".index")
    is_megatrons = file_name.endswith(".idx") and not file_name.endswith(".bos.idx")
    return f"{file_name.removesuffix('.idx')}.bin" if is_megatrons else None


def is_data_name(file_name: str) -> bool:
    """Return whether a name is that of a data file, or of an index that stands for one."""
    return bool(format_of(file_name) or token_format_of(file_name) or indexed_name(file_name))
