"""Which of a folder's files belong to which split, by the patterns of a card or else by those of `datasets`."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache

from lazydata.base.errors import LazyDataError
from lazydata.sources.base.names import format_of

# No name without one of these has a split, and importing `datasets` to be told so would take a second or two.
MAY_HAVE_SPLIT = re.compile(r"train|test|val|dev|h[eo]ld.?out|-of-\d{5}", re.IGNORECASE)
_HELD_OUT_WORD = r"test(ing|[ab])?|devtest|val(id(ation|ate)?)?|dev|eval(uation)?|h[eo]ld[-_ ]?out"
_ATTACHED = r"(set|data(set)?|split|file)s?"
_HELD_OUT = re.compile(rf"(?<![a-z])({_HELD_OUT_WORD})(s|{_ATTACHED})?(?![a-z])", re.IGNORECASE)
_PLAINLY_HELD_OUT = re.compile(rf"(?i)(^|/)({_HELD_OUT_WORD})([-_ ]?{_ATTACHED})?([-_]?\d[^/]*)?(\.[^/]*)?$")
# Names that `datasets` does not know, and its word for each. CoNLL calls its validation set testa.
_SPELLINGS = [
    (re.compile(rf"(?<![a-z])(?:{unknown})(?![a-z])"), known)
    for unknown, known in (
        (rf"(train(?:ing)?|{_HELD_OUT_WORD}){_ATTACHED}", r"\1"),
        ("testa|validate", "validation"),
        ("testb|devtest|h[eo]ld[-_ ]?out", "test"),
    )
]
_CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
# These names sound held out too, but are not sure enough to choose a split by.
_ENDS_IN_TEST = re.compile(rf"([a-z]+)test(?:s|{_ATTACHED})?(?![a-z])")
_INNOCENT_BEFORE_TEST = re.compile(
    r".*(con|pro|grea|igh)|la|at|de|py|doc|unit|(ho|fa|fi|we|fla)t|fas|vas|shor|smar|cu|acu|swee|stric|sof|swif|quie|nea"
    r"|whi|poli|remo|fain|blun"
)
_OTHER_HELD_OUT = re.compile(
    r"(?<![a-z])(tst|vld)(?![a-z])|(?:^|[\W_])(测试|測試|验证|驗證|テスト|検証|테스트|검증)(?![^\W\d_])"
    r"|(测试|測試|验证|驗證|开发|開發|评估|評估|テスト|検証|評価|테스트|검증)(集|数据|數據|資料|用?データ|セット|셋|데이터)"
)
_TRAINING_SHARD = re.compile(r"train-\d{5}-of-\d{5}\.(parquet|arrow|jsonl?)(\.gz|\.zst)?")
_TRAINING = re.compile(r"train(ing)?", re.IGNORECASE)


class _Unnamed(str):
    """The name of a split that the user did not ask for, but got by default."""


DEFAULT_SPLIT = _Unnamed("train")
ALL = "all"
"""As a split, it stands for every file, unless some are named for it."""


def is_named(split: str) -> bool:
    """Return whether the user asked for this split, and did not just leave the option out."""
    return not isinstance(split, _Unnamed)


def matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """Return the names that match any of the globs in `patterns`."""
    from fsspec.utils import glob_translate

    return list(
        filter(re.compile("|".join(glob_translate(posixpath.normpath(pattern)) for pattern in patterns)).match, names)
    )


def of_card(names: Sequence[str], patterns: Mapping[str, list[str]], split: str, subject: str) -> list[str]:
    """Return the names that a card's `patterns` give to `split`. Each pattern must match some file."""
    if split not in patterns:
        raise no_such_split(subject, split, patterns)
    for pattern in patterns[split]:
        if not matching(names, [pattern]):
            raise LazyDataError(f"the card of {subject} names {pattern!r}, which matches no data file in the folder")
    return matching(names, patterns[split])


def among_matches(paths: Sequence[str], split: str, subject: str) -> list[str]:
    """Return the matches of a glob that belong to a split which the user named. None is left out otherwise."""
    if not is_named(split) or split == ALL or (split == "train" and not held_out_among(paths)):
        return list(paths)
    names = below_common_folder(paths)
    with suppress(LazyDataError):
        return [names[name] for name in by_name(list(names), split, subject)[0]]
    return list(paths)


def by_name(names: Sequence[str], split: str, subject: str, *, is_former: bool = False) -> tuple[list[str], list[str]]:
    """Return the files of `split`, and those that are named for no split at all.

    With `is_former` they are the files that the second release chose, which knew only the names that `datasets` does.
    """
    if split == ALL and not (is_former or named_for(ALL, [name for name in names if " " not in name])):
        return list(names), []
    splits = _names_by_split(names, " ", is_former)
    claimed = {name for files in splits.values() for name in files}
    others = [name for name in names if name not in claimed]
    if split != "train":
        if not (files := splits.get(split.lower()) or named_for(split, names) or splits.get(_usual_name(split))):
            raise no_such_split(subject, split, splits or ["train"])
        return files, others
    is_one_other_split = len(splits) == 1 and "train" not in splits
    if not is_named(split) and (_are_titles(names, is_former) if splits and others else is_one_other_split):
        return list(names), []
    if not (files := splits.get("train", others)):
        raise no_such_split(subject, split, splits)
    # `datasets` goes by the folders alone if they are named for splits.
    if not is_former:
        files = [name for name in files if not _PLAINLY_HELD_OUT.search(name)] or files
    return files, others


def _are_titles(names: Sequence[str], is_former: bool = False) -> bool:
    """Return whether `names` are titles of texts, in which a word such as "test" names no split.

    That is so if such words only stand between spaces, and no two names differ in that word alone.
    """
    if {*map(format_of, names)} != {"text"} or _names_by_split(names, "x", is_former):
        return False
    return {_HELD_OUT.sub("*", name) for name in filter(_HELD_OUT.search, names)}.isdisjoint(
        _TRAINING.sub("*", name) for name in names
    )


def held_out_among(paths: Sequence[str]) -> list[str]:
    """Return the paths that sound held out below their common folder, if others do not and they are no titles."""
    names = below_common_folder(paths)
    lowered = {name.lower() for name in names}
    held_out = [name for name in names if _sounds_held_out(name, lowered)]
    if not 0 < len(held_out) < len(names) or (all(" " in name for name in held_out) and _are_titles(list(names))):
        return []
    return [names[name] for name in held_out]


def _sounds_held_out(name: str, lowered_names: set[str]) -> bool:
    """Return whether a name has a word for held-out data, also one that is glued to another as in `newstest2014`."""
    if _OTHER_HELD_OUT.search(lowered := name.lower()):
        return True
    if not MAY_HAVE_SPLIT.search(name):
        return False
    words = _CAMEL_HUMP.sub("-", name).lower()
    twin = re.sub(_HELD_OUT_WORD, "train", lowered)
    return (
        any(map(_HELD_OUT.search, (name, words)))
        or not all(_INNOCENT_BEFORE_TEST.fullmatch(match[1]) for match in _ENDS_IN_TEST.finditer(words))
        or (twin != lowered and twin in lowered_names)
    )


def doubt_about(paths: Sequence[str], split: str, subject: str, *, of_glob: bool = False) -> str | None:
    """Return the refusal of files that were chosen for training, if some may be held out."""
    if split != "train" or not (held_out := held_out_among(paths)):
        return None
    may_split = of_glob and not is_named(split) and not held_out_among(among_matches(paths, "train", subject))
    remedy = "pass split='train'" if may_split else "name the others with a list or a glob"
    return (
        f"{subject} has files whose names sound held out, such as {sorted(held_out)[:3]}, beside others. To leave "
        f"those out, {remedy}; to read every file, pass split={ALL!r}"
    )


def below_common_folder(paths: Sequence[str]) -> dict[str, str]:
    """Return each path by the part of it that lies below the folder which all of them share."""
    start = posixpath.commonprefix(list(paths)).rfind("/") + 1
    return {path[start:]: path for path in paths}


def is_named_for(split: str, path: str) -> bool:
    """Return whether a file's name has a word for `split`, or its folder's short name has, as `test_data/` does."""
    folder, name = ["", *path.split("/")][-2:]
    is_short = len(re.findall("[a-z]+", folder.lower().replace(split.lower(), "split"))) <= 2
    return has_split(split, [name]) or (is_short and has_split(split, [folder]))


def has_split(split: str, names: Sequence[str]) -> bool:
    """Return whether any of the names has the word `split`, or another word for that split."""
    if named_for(split, names):
        return True
    splits = _splits_of_shapes(frozenset(re.sub(r"\d", "0", name) for name in names))
    return bool(splits) and _usual_name(split) in splits


@lru_cache(64)
def _splits_of_shapes(shapes: frozenset[str]) -> frozenset[str]:
    """Return the splits among names whose digits are all 0, so that thousands of shards take one look."""
    return frozenset(_names_by_split(sorted(shapes), " ", False))


def plainly_named(split: str, names: Sequence[str]) -> list[str]:
    """Return the names such as `train.csv`, `train-01.txt` and `train/a.txt`, but not `train_log.txt`."""
    return list(filter(re.compile(rf"(?i)(^|/){re.escape(split)}([-_]?\d[^/]*)?[./]").search, names))


def named_for(word: str, names: Sequence[str]) -> list[str]:
    """Return the names that hold `word` with no letter on either side."""
    pattern = re.compile(rf"(?<![a-z]){re.escape(word)}(?![a-z])", re.IGNORECASE)
    return list(filter(pattern.search, names))


def no_such_split(subject: str, split: str, splits: Iterable[object]) -> LazyDataError:
    return LazyDataError(f"{subject} has no split {split!r}; pass split= with one of {sorted(map(str, splits))}")


def _usual_name(split: str) -> str:
    from datasets.data_files import SPLIT_KEYWORDS

    return next((str(usual) for usual, words in SPLIT_KEYWORDS.items() if split.lower() in words), split)


def _names_by_split(names: Sequence[str], space: str, is_former: bool) -> dict[str, list[str]]:
    """Return the names of each split, as `datasets` would group them.

    `datasets` knows few separators and only lower case, so `Test.csv` and `split=test/` are respelled for it.
    """
    if names and all(map(_TRAINING_SHARD.fullmatch, names)):  # The commonest layout spares the import too.
        return {"train": list(names)}
    spelled = defaultdict(list)
    for name in filter(MAY_HAVE_SPLIT.search, names):
        folder, base = posixpath.split(re.sub(r"[^\w/. -]", "-", name.lower()))
        plain = posixpath.join(folder, base.replace(" ", space)) + ("" if "." in base else ".")
        for unknown, known in () if is_former else _SPELLINGS:
            plain = unknown.sub(known, plain)
        spelled[plain].append(name)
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
        str(split): [name for plain in matching(spelled, split_patterns) for name in spelled[plain]]
        for split, split_patterns in patterns.items()
    }
