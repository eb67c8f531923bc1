"""The presets of `.clean`: which thresholds each has in a language, and judging texts by them."""

import difflib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.errors import LazyDataError, switch, whole_number
from lazydata.text.cleaning.boilerplate import ANY_END, ENGLISH_END, TERMINAL_END, LineRules, without_boilerplate
from lazydata.text.cleaning.characters import UNSPACED
from lazydata.text.cleaning.languages import ENGLISH, known_languages, short_code, thresholds_of, way_of
from lazydata.text.cleaning.measures import MOST_STOP_WORDS, RUNS, Measures, measured

# A threshold's keyword is its measure with "min_" or "max_" in front.
_REPETITION = {
    "max_duplicate_paragraphs": 0.3,
    "max_duplicate_paragraph_chars": 0.2,
    "max_duplicate_lines": 0.3,
    "max_duplicate_line_chars": 0.2,
} | {
    f"max_{name}": limit for name, limit in zip(RUNS, (0.2, 0.18, 0.16, 0.15, 0.14, 0.13, 0.12, 0.11, 0.1), strict=True)
}
_QUALITY = {
    "min_words": 50,
    "max_words": 100_000,
    "min_word_length": 3,
    "max_word_length": 10,
    "max_hashes": 0.1,
    "max_ellipses": 0.1,
    "max_bullet_lines": 0.9,
    "max_ellipsis_lines": 0.3,
    "min_letter_words": 0.8,
    "min_stop_words": 2,
}
_C4 = {"max_lorem_ipsum": 0, "max_curly_brackets": 0, "min_sentences": 5}
_FINEWEB = {"min_punctuated_lines": 0.12, "max_short_lines": 0.67, "max_repeated_chars": 0.01, "max_newlines": 0.3}
_FINEWEB_2 = {"max_repeated_chars": 0.1} | dict.fromkeys(
    ("max_short_lines", "max_duplicate_paragraphs", "max_duplicate_paragraph_chars", "max_duplicate_line_chars")
)
_LINE_OPTIONS = {"line_words": 3, "longest_word": 1000, "line_punctuation": True}
_NEEDED_FOR_A_LANGUAGE = "stop_words", "min_word_length", "max_word_length"
PRESETS = "fineweb", "gopher", "c4"


def _defaults(preset: str, language: str) -> dict[str, Any]:
    """Return a preset's settings, with its thresholds in the order in which they are applied."""
    own = thresholds_of(language)
    if preset == "c4":
        return _C4 | _LINE_OPTIONS
    if preset == "gopher":
        settings: dict[str, Any] = _REPETITION | _QUALITY
    elif language == ENGLISH:
        settings = _REPETITION | _QUALITY | _C4 | _FINEWEB | _LINE_OPTIONS | {"line_punctuation": False}
    else:
        settings = _REPETITION | _FINEWEB | _QUALITY | _FINEWEB_2
    settings |= {"stop_words": []} | ({"short_line": 30} if preset == "fineweb" else {})
    return settings | {name: value for name, value in own.items() if name in settings}


class Verdicts(NamedTuple):
    texts: pa.Array
    """The texts, without any lines that the rules remove."""
    faults: NDArray[np.intp]
    """For each text, the number of the first threshold that it fails, or -1."""
    measures: Measures


@dataclass(frozen=True)
class Rules:
    """A preset's `settings` in a language."""

    preset: str
    language: str
    settings: Mapping[str, Any]

    @classmethod
    def checked(cls, preset: object, language: object, given: Mapping[str, Any]) -> "Rules":
        if not isinstance(preset, str) or preset not in PRESETS:
            raise LazyDataError(f"the preset {preset!r:.80} is not known; use one of {list(PRESETS)}")
        if not isinstance(language, str) or not language:
            raise LazyDataError(f"language={language!r:.80} is not usable; pass a code such as 'en' or 'ben_Beng'")
        language = short_code(language)
        defaults = _defaults(preset, language)
        for name in given.keys() - defaults.keys():
            nearest = difflib.get_close_matches(name, defaults, n=1)
            remedy = f"did you mean {nearest[0]}?" if nearest else f"it has {list(defaults)}"
            raise LazyDataError(f"{preset!r} has no threshold {name} for {language!r}; {remedy}")
        needed = _NEEDED_FOR_A_LANGUAGE if preset != "c4" else ("line_words",)
        if not thresholds_of(language) and not given.keys() >= set(needed):
            raise LazyDataError(
                f"lazydata has no thresholds for the language {language!r}, and English ones could drop all of its "
                f"text. Give your own: pass at least {', '.join(name + '=' for name in needed)}, and tune the others "
                "with ld.inspect. FineWeb-2 publishes values for about 1,900 languages. "
                f"Those known here are {', '.join(known_languages())}"
            )
        settings = defaults | {name: _checked(name, value) for name, value in given.items()}
        if way_of(language) == UNSPACED and any(len(word) > 1 for word in settings.get("stop_words", ())):
            raise LazyDataError(f"in {language!r} each character counts as a word, so pass single ones as stop_words")
        return cls(preset, language, settings)

    @cached_property
    def thresholds(self) -> dict[str, float]:
        """The thresholds that are on, in the order in which they are applied."""
        names = (name for name in _defaults(self.preset, self.language) if name.startswith(("min_", "max_")))
        return {name: self.settings[name] for name in names if self.settings[name] is not None}

    @cached_property
    def line_rules(self) -> LineRules | None:
        """Which lines stay, if the preset removes any."""
        if "line_words" not in self.settings:
            return None
        ending = ENGLISH_END if self.language == ENGLISH else TERMINAL_END
        words, longest, needs_end = (self.settings[name] for name in _LINE_OPTIONS)
        return LineRules(words or 0, longest or 2**62, ending if needs_end else ANY_END)

    def changed_settings(self) -> dict[str, Any]:
        defaults = _defaults(self.preset, self.language)
        return {name: value for name, value in self.settings.items() if value != defaults[name]}

    def judge(self, texts: pa.Array, *, in_full: bool = False) -> Verdicts:
        """Judge texts without nulls. Unless `in_full`, one that fails early lacks the later measures and edits."""
        wanted = frozenset(name[4:] for name in self.thresholds)
        measures = {} if self.preset == "c4" else self._measure(texts, wanted, in_full=in_full)
        if self.line_rules:
            is_left = np.ones(len(texts), np.bool_)
            if measures and not in_full:
                is_left = self._faults(measures, (*_REPETITION, *_QUALITY)) < 0
            left = texts if is_left.all() else texts.take(pa.array(np.arange(len(texts)), mask=~is_left))
            texts, of_lines = without_boilerplate(left, way_of(self.language), self.line_rules)
            if measures:  # FineWeb's own rules look at what C4 has left.
                of_rest = self._measure(texts, frozenset())
                measures |= {name[4:]: of_rest[name[4:]] for name in _FINEWEB}
            measures |= of_lines
        return Verdicts(texts, self._faults(measures, tuple(self.thresholds)), measures)

    def _measure(self, texts: pa.Array, wanted: frozenset[str], *, in_full: bool = False) -> Measures:
        enough = MOST_STOP_WORDS if in_full else math.ceil(self.thresholds.get("min_stop_words", 0))
        stop_words, short_line = self.settings.get("stop_words", ()), self.settings.get("short_line", 0)
        return measured(texts, way_of(self.language), stop_words, enough, short_line, wanted)

    def count_in_language(self, texts: pa.Array) -> tuple[int, int]:
        """Return how many texts are prose, and how many of those have two of the language's stop words."""
        stop_words = self.settings.get("stop_words", thresholds_of(self.language).get("stop_words", ()))
        measures = measured(texts, way_of(self.language), stop_words, 2, 0)
        is_prose = (measures["letter_words"] > 0.4) & (measures["duplicate_5grams"] < 0.3) & (len(stop_words) > 1)
        return int(is_prose.sum()), int((is_prose & (measures["stop_words"] > 1)).sum())

    def fails(self, name: str, measures: Measures) -> NDArray[np.bool_]:
        """Return whether each text is beyond the threshold `name`."""
        values, limit = measures[name[4:]], self.thresholds[name]
        return values < limit if name.startswith("min_") else values > limit

    def _faults(self, measures: Measures, names: tuple[str, ...]) -> NDArray[np.intp]:
        faults = np.full(len(next(iter(measures.values()))), -1)
        for number, name in reversed(list(enumerate(self.thresholds))):
            if name in names:
                faults[self.fails(name, measures)] = number
        return faults


def _checked(name: str, value: Any) -> Any:
    """Return the value of a setting as plain JSON, or refuse it."""
    if name == "stop_words":
        is_list = isinstance(value, list | tuple | set | frozenset) and len(value) <= MOST_STOP_WORDS
        if not is_list or not all(isinstance(word, str) for word in value):
            raise LazyDataError(f"stop_words={value!r:.80} is not usable; pass a list of up to {MOST_STOP_WORDS} words")
        return sorted(value)
    if name == "line_punctuation":
        return switch(name, value)
    if not name.startswith(("min_", "max_")):
        return whole_number(name, value or 0, 0)
    if value is not None and (
        isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf
    ):
        raise LazyDataError(
            f"{name}={value!r:.80} is not usable; pass a number, or None (in a recipe, null) for no rule"
        )
    return value and float(value)
