"""The file formats. To add one, write a module with a `BlockFile` and give it a line in `FORMATS`.

Its extensions go in `base/names.py`.
"""

import codecs
import difflib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from lazydata.base.errors import LazyDataError
from lazydata.sources.base.files import shown
from lazydata.sources.base.names import TOKEN_FORMATS, format_of
from lazydata.sources.base.policy import POLICY_OPTIONS
from lazydata.sources.formats.arrow_ipc import ArrowFile
from lazydata.sources.formats.block_file import BlockFile
from lazydata.sources.formats.conll import CONLLU_COLUMNS, ConllFile, is_column
from lazydata.sources.formats.csv.file import DelimitedFile
from lazydata.sources.formats.json.items import open_json
from lazydata.sources.formats.json.squad import SquadFile
from lazydata.sources.formats.parquet import ParquetFile
from lazydata.sources.formats.plain_text import UNITS, TextFile
from lazydata.sources.formats.running_text import RunningTextFile
from lazydata.sources.formats.tfrecord.file import TFRecordFile
from lazydata.sources.formats.token_store import TokenStoreFile
from lazydata.sources.formats.tokens.opening import DTYPES, open_token_file
from lazydata.sources.transport import tar
from lazydata.sources.transport.handle import Handle


@dataclass(frozen=True)
class Format:
    open: Callable[..., BlockFile]
    options: tuple[str, ...] = ()


def _add_encoding_option(open_file: Callable[..., BlockFile]) -> Callable[..., BlockFile]:
    """Give a format of text the `encoding` option."""

    def build(handle: Handle, columns: Sequence[str] | None, *, encoding: str = "utf-8", **options: Any) -> BlockFile:
        if codecs.lookup(encoding).name not in ("utf-8", "utf-8-sig"):
            handle.encoding = encoding
        with handle.inflate() as stream:
            head = stream.read(2 if handle.session.block_sizes.is_lenient else tar.HEAD_BYTES)
        if tar.begins_like_tar(head):
            raise LazyDataError(
                f"{shown(handle.file.location)} is a tar archive, and its name does not say so; unpack it, or give it "
                "a name that ends in .tar, .tar.gz or the like"
            )
        # Much of UTF-16 passes for UTF-8, so skipping the rest as damage would deliver nonsense.
        if re.match(rb"\xff\xfe|\xfe\xff|[^\0]\0", head):
            raise LazyDataError(f"{shown(handle.file.location)} begins like UTF-16; pass encoding='utf-16'")
        return open_file(handle, columns, **options)

    return build


_SOURCE_OPTIONS = ("config", "split", "columns", "format", "revision", "token", "data_files", "data_dir", "where")
_TABLE_OPTIONS = ("encoding", "delimiter", "quoted", "header", "skip_lines")
_TOKEN_OPTIONS = ("dtype", "eos_id", "bos_id", "ignore_loss_mask")
FORMATS = {
    "parquet": Format(ParquetFile),
    "jsonl": Format(_add_encoding_option(open_json), ("encoding", "field", "json_columns")),
    "squad": Format(_add_encoding_option(SquadFile), ("encoding",)),
    "csv": Format(_add_encoding_option(partial(DelimitedFile, ",")), _TABLE_OPTIONS),
    "tsv": Format(_add_encoding_option(partial(DelimitedFile, "\t")), _TABLE_OPTIONS),
    "text": Format(_add_encoding_option(TextFile), ("encoding", "unit", "separator")),
    "conll": Format(_add_encoding_option(ConllFile), ("encoding", "word_column", "tag_column")),
    "arrow": Format(ArrowFile),
    "tfrecord": Format(TFRecordFile),
    "tokens": Format(TokenStoreFile),
    **{name: Format(partial(open_token_file, name), _TOKEN_OPTIONS) for name in TOKEN_FORMATS},
}
open_running_text = _add_encoding_option(RunningTextFile)


def format_named(name: object) -> str:
    """Return the key in `FORMATS` for a user's `format=`, which may also be an extension."""
    key = (name if name in FORMATS else format_of(f"file.{name}")) if isinstance(name, str) else None
    if key is None:
        raise LazyDataError(f"format={name!r} is not known; pass one of {list(FORMATS)}")
    return key


def check_options(options: Mapping[str, Any], format: str | None) -> None:
    accepted = sorted({option for name in ([format] if format else FORMATS) for option in FORMATS[name].options})
    if {"unit", "separator"} <= options.keys():
        raise LazyDataError("unit= and separator= both say what makes a row; pass only one of them")
    for option in options:
        if option not in accepted:
            known = [*_SOURCE_OPTIONS, *POLICY_OPTIONS, *accepted]
            guess = "".join(f" (did you mean {near}=?)" for near in difflib.get_close_matches(option, known, 1))
            raise LazyDataError(f"{option}= is not an option of this source{guess}; its options are {known}")
        is_usable, wanted = _OPTION_VALUES[option]
        if not is_usable(options[option]):
            raise LazyDataError(f"{option}={options[option]!r} is not usable; pass {wanted}")


def _is_encoding(name: Any) -> bool:
    try:
        "a".encode(name)
    except (LookupError, TypeError, ValueError):
        return False
    return True


def _is_name(name: Any) -> bool:
    return isinstance(name, str) and name != ""


def _are_names(names: Any) -> bool:
    return isinstance(names, list) and bool(names) and all(map(_is_name, names))


_CONLL_COLUMN = is_column, f"the number of a column, from 0, or for CoNLL-U one of {list(CONLLU_COLUMNS)}"
_TOKEN_ID = (lambda value: type(value) is int and value >= 0), "the id of a token"
_SWITCH = (lambda value: isinstance(value, bool)), "True or False"
_OPTION_VALUES: dict[str, tuple[Callable[[Any], object], str]] = {
    "encoding": (_is_encoding, "the name of a text encoding, such as 'cp1252' or 'utf-16'"),
    "field": (_is_name, "the top-level key that holds the list of rows"),
    "json_columns": (_are_names, "a list of the columns whose values may be of any type"),
    "separator": (lambda text: _is_name(text) and not re.search("[\ud800-\udfff]", text), "the text between rows"),
    "unit": (UNITS.__contains__, f"one of {list(UNITS)}"),
    "delimiter": (
        lambda value: _is_name(value) and re.fullmatch(r"[\x01-\t\x1c-!#-~]", value),
        "one ASCII character other than a quote or a line break",
    ),
    "quoted": _SWITCH,
    "header": (_are_names, "a list with a name for each column of a file that has no header"),
    "skip_lines": (lambda value: type(value) is int and value >= 0, "the number of lines above the header"),
    "word_column": _CONLL_COLUMN,
    "tag_column": _CONLL_COLUMN,
    "dtype": (lambda name: isinstance(name, str) and name in DTYPES, f"one of the names {list(DTYPES)}"),
    "eos_id": _TOKEN_ID,
    "bos_id": _TOKEN_ID,
    "ignore_loss_mask": _SWITCH,
}
