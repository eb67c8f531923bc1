"""What the cleaning rules know of each language.

`fineweb_2.json` has the thresholds and stop words that the FineWeb-2 project published, under the Apache License 2.0.
"""

import json
from functools import cache
from pathlib import Path
from typing import Any

from lazydata.text.cleaning.characters import ELIDING, INDIC, SPACED, UNSPACED, URDU
from lazydata.text.cleaning.measures import RUNS

ENGLISH = "en"
_ENGLISH_STOP_WORDS = ["the", "be", "to", "of", "and", "that", "have", "with"]
_WAYS = {
    **dict.fromkeys(("as", "bn", "gu", "hi", "kn", "ml", "mr", "ne", "or", "pa", "sa", "ta", "te"), INDIC),
    **dict.fromkeys(("asm", "npi", "ory", "pan", "san"), INDIC),
    **dict.fromkeys(("bo", "ja", "km", "lo", "my", "th", "zh"), UNSPACED),
    **dict.fromkeys(("bod", "cmn", "jpn", "khm", "lao", "mya", "tha", "yue", "zho"), UNSPACED),
    **dict.fromkeys(("ca", "cat", "fr", "it"), ELIDING),
    "ur": URDU,
}


@cache
def _published() -> dict[str, dict[str, Any]]:
    return json.loads(Path(__file__).with_name("fineweb_2.json").read_bytes())


def known_languages() -> list[str]:
    return sorted([ENGLISH, *_published()])


def short_code(language: str) -> str:
    """Return the two letters of a known language that is named as in FineWeb-2, with or without its script."""
    codes = {"eng_Latn": ENGLISH} | {entry["code"]: short for short, entry in _published().items()}
    return next(
        (short for code, short in codes.items() if language.lower() in (short, code.lower(), code[:3])), language
    )


def thresholds_of(language: str) -> dict[str, Any]:
    """Return the settings that a language has of its own. There are none for an unknown one."""
    if language == ENGLISH:
        return {"stop_words": sorted(_ENGLISH_STOP_WORDS)}
    if (entry := _published().get(language)) is None:
        return {}
    runs = {f"max_{name}": limit for name, limit in zip(RUNS, entry["runs"], strict=True)}
    return entry | runs | {"stop_words": sorted(entry["stop_words"])}


def way_of(language: str) -> int:
    """Return how the words of a language are found."""
    return _WAYS.get(language.partition("_")[0], SPACED)
