"""Which of a folder's files belong to which split, by the patterns of a card or else by those of `datasets`."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from lazydata.errors import LazyDataError
from lazydata.sources.base.names import format_of

# No name without one of these has a split, and importing `datasets` to be told so would take a second or two.
MAY_HAVE_SPLIT = re.compile(r"train|test|val|dev|-of-\d{5}", re.IGNORECASE)
_HELD_OUT = re.compile(
    r"(?<![a-z])(test(ing)?|val(id(ation)?)?|dev|eval(uation)?|h[eo]ld.?out)(s?|set|data|[ab])(?![a-z])", re.IGNORECASE
)
_TRAINING_SHARD = re.compile(r"train-\d{5}-of-\d{5}\.(parquet|arrow|jsonl?)(\.gz|\.zst)?")
_TRAINING = re.compile(r"train(ing)?", re.IGNORECASE)


class _Unnamed(str):
    pass


DEFAULT_SPLIT = _Unnamed("train")


def is_named(split: str) -> bool:
    """Whether the user asked for this split, and did not just leave the option out."""
    return not isinstance(split, _Unnamed)


def matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    from fsspec.utils import glob_translate

    return list(filter(re.compile("|".join(glob_translate(posixpath.normpath(own)) for own in patterns)).match, names))


def of_card(names: Sequence[str], patterns: Mapping[str, list[str]], split: str, subject: str) -> list[str]:
    if split not in patterns:
        raise no_such_split(subject, split, patterns)
    for pattern in patterns[split]:
        if not matching(names, [pattern]):
            raise LazyDataError(f"the card of {subject} names {pattern!r}, which matches no data file in the folder")
    return matching(names, patterns[split])


def by_name(names: Sequence[str], split: str, subject: str) -> tuple[list[str], list[str]]:
    """The files of `split`, and those that are named for no split at all."""
    splits = _splits(names, " ")
    claimed = {name for own in splits.values() for name in own}
    others = [name for name in names if name not in claimed]
    if split != "train":
        if not (own := splits.get(split.lower()) or named_for(split, names) or splits.get(_usual_name(split))):
            raise no_such_split(subject, split, splits or ["train"])
        return own, others
    if not is_named(split) and (_are_titles(names) if splits and others else len(splits) == 1):
        return list(names), []
    if own := splits.get("train", others):
        return own, others
    raise no_such_split(subject, split, splits)


def _are_titles(names: Sequence[str]) -> bool:
    """Whether they are texts whose split words only stand between spaces, and no two differ in that word alone."""
    if {*map(format_of, names)} != {"text"} or _splits(names, "x"):
        return False
    return {_HELD_OUT.sub("*", name) for name in filter(_HELD_OUT.search, names)}.isdisjoint(
        _TRAINING.sub("*", name) for name in names
    )


def held_out_among(names: Sequence[str]) -> list[str]:
    """Those whose names sound held out, if there are others too."""
    found = list(filter(_HELD_OUT.search, names))
    return found if len(found) < len(names) else []


def plainly_named(split: str, names: Sequence[str]) -> list[str]:
    """Such as `train.csv`, `train-01.txt` and `train/a.txt`, but not `train_log.txt`."""
    return list(filter(re.compile(rf"(?i)(^|/){re.escape(split)}([-_]?\d[^/]*)?[./]").search, names))


def named_for(word: str, names: Sequence[str]) -> list[str]:
    pattern = re.compile(rf"(?<![a-z]){re.escape(word)}(?![a-z])", re.IGNORECASE)
    return list(filter(pattern.search, names))


def no_such_split(subject: str, split: str, splits: Iterable[object]) -> LazyDataError:
    return LazyDataError(f"{subject} has no split {split!r}; pass split= with one of {sorted(map(str, splits))}")


def _usual_name(split: str) -> str:
    from datasets.data_files import SPLIT_KEYWORDS

    return next((str(usual) for usual, words in SPLIT_KEYWORDS.items() if split.lower() in words), split)


def _splits(names: Sequence[str], space: str) -> dict[str, list[str]]:
    """`datasets` knows few separators and only lower case, so `Test.csv` and `split=test/` are respelled for it."""
    if names and all(map(_TRAINING_SHARD.fullmatch, names)):  # The commonest layout spares the import too.
        return {"train": list(names)}
    spelled = defaultdict(list)
    for name in filter(MAY_HAVE_SPLIT.search, names):
        folder, base = posixpath.split(re.sub(r"[^\w/. -]", "-", name.lower()))
        spelled[posixpath.join(folder, base.replace(" ", space)) + "." * ("." not in base)].append(name)
    if not spelled:
        return {}
    from datasets.data_files import DEFAULT_PATTERNS_ALL, _get_data_files_patterns

    try:
        patterns = _get_data_files_patterns(lambda pattern: matching(spelled, [pattern]))
    except ValueError as error:
        raise LazyDataError(f"{error}; rename the shards, or name them with a glob") from None
    if patterns == DEFAULT_PATTERNS_ALL:
        return {}
    return {
        str(split): [name for plain in matching(spelled, own) for name in spelled[plain]]
        for split, own in patterns.items()
    }
