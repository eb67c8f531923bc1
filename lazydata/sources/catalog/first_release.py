"""The files that the first release took from a folder or glob. Only its states and ledgers still get these."""

import os
import re
from collections.abc import Iterable

from lazydata.sources.base.names import LATER_FORMATS, PROSE_ENDINGS, format_of
from lazydata.sources.catalog.splits import named_for
from lazydata.sources.formats.token_store import without_indexes

_NOT_DATA = re.compile(r"(?i)(readme|licen[sc]e)(\.\w+)?|.*\.(md|crc)|(dataset_infos?|dataset_dict|state)\.json|\..*")
_WORDS = ("train", "training"), ("validation", "valid", "val", "dev"), ("test", "testing")


def chosen_files(listed: Iterable[str], place: str, format: str | None, split: str, *, in_folder: bool) -> list[str]:
    """Return the names among `listed` that the first release took for the data of `split`."""
    names = [name for name in listed if not _NOT_DATA.fullmatch(os.path.basename(name))]
    if not in_folder:
        return without_indexes([name for name in names if _format(name) or os.path.basename(name)[0] != "_"], place)
    names = [name for name in names if not re.search(r"(^|/)([._]|~\$)", name)]
    names = without_indexes(names, place) if format in (None, "tokens") else names
    data = [name for name in names if _format(name) and format in (None, _format(name))] or names
    for lesser in () if format else ({"text"}, {"csv", "tsv"}):
        data = [name for name in data if _format(name) not in lesser] or data
    split_words = next((synonyms for synonyms in _WORDS if split in synonyms), [split])
    of_split = {name for word in split_words for name in named_for(word, data)}
    if split != "train":
        return list(of_split)
    held_out = {name for word in _WORDS[1] + _WORDS[2] for name in named_for(word, data)} - of_split
    return [name for name in data if not of_split or name not in held_out]


def _format(name: str) -> str | None:
    is_later = name.lower().endswith((".zip", *PROSE_ENDINGS)) or format_of(name) in LATER_FORMATS
    return None if is_later else format_of(name)
