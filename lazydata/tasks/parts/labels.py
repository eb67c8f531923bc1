"""Finding the class that a row's label stands for."""

import copy
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from lazydata.base.errors import LazyDataError, RowError
from lazydata.base.values.column_facts import ClassNames, as_number

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)", re.ASCII)
_PLACEHOLDER = re.compile(r"(?:label |class )?(\d+)")


class Classes:
    """The classes in `labels=`. A label's place is that of the class which it spells, or else the label itself."""

    def __init__(self, labels: Any) -> None:
        is_list = isinstance(labels, Sequence | np.ndarray) and not isinstance(labels, str)
        self.names = [name_of(label) for label in labels] if is_list else []
        if not self.names or len(set(self.names)) < len(self.names):
            raise LazyDataError(f"labels={labels!r:.80} is not usable; pass a list that has each class once")
        self._exact = {name: place for place, name in enumerate(self.names)}
        self._loose: dict[str, int | None] = {}
        for place, spelling in enumerate(map(_loose_spelling, self.names)):
            self._loose[spelling] = None if spelling in self._loose else place
        self._has_numbers = any(map(_NUMBER.fullmatch, self._loose))
        self._indices = {} if self._has_numbers else {str(place): place for place in range(len(self.names))}
        self._is_lenient = False
        self._places_by_file: dict[tuple[str, ...], list[int | None] | None] = {}

    def of_earlier_orders(self) -> "Classes":
        """Return the classes for orders 1 and 2, which take a number for an index wherever later ones stop."""
        earlier = copy.copy(self)
        earlier._is_lenient = True
        if not any(name.lstrip("-").isdecimal() for name in self.names):
            earlier._indices = {str(place): place for place in range(len(self.names))}
        return earlier

    def place_of(self, label: Any) -> int | None:
        """Return the place of the class that `label` stands for, or None if it stands for no class."""
        name = name_of(label)
        if name in self._exact or (not self._has_numbers and name in self._indices):
            return self._exact.get(name, self._indices.get(name))
        spelling = _loose_spelling(name)
        return self._loose.get(spelling, self._indices.get(spelling))

    def name_for(self, label: Any, stored: ClassNames, row: int) -> Any:
        """Return the class that `label` stands for in a file with the names `stored`, or `label` if they do not say."""
        if stored.names not in self._places_by_file:
            found = self._places_of(stored.names)
            are_idle = None in found and self._are_numbers_meant(stored.names, found)
            self._places_by_file[stored.names] = None if are_idle else found
        places, number = self._places_by_file[stored.names], as_number(label)
        if places is None or number not in range(len(places)) or (self._is_lenient and None in places):
            return label
        place, stored_name = places[int(number)], stored.names[int(number)]
        if place is None and stored.is_mapped:
            return label
        if stored.is_doubtful and place != self.place_of(label):
            if self._is_lenient:
                return label
            raise RowError(
                f"the file calls the label {label} {stored_name!r}, but your code may have numbered it anew by "
                f"labels={self.names!r:.300}; have that code return the name of the class",
                row,
            )
        if place is None:
            raise RowError(
                f"the file calls the label {label} {stored_name!r}, which is not one of {self.names!r:.300}; spell "
                f"labels= with the file's names, {list(stored.names)!r:.300}, in any order, or filter the row out",
                row,
            )
        return self.names[place]

    def _places_of(self, stored: tuple[str, ...]) -> list[int | None]:
        """Return the place of each of a file's classes. One that is abbreviated is found too."""
        places = [self._exact.get(name, self._loose.get(_loose_spelling(name))) for name in stored]
        if self._has_numbers or None not in places:
            return places
        free = {place: _loose_spelling(name) for place, name in enumerate(self.names) if place not in places}
        guessed = list(places)
        for index, name in enumerate(map(_loose_spelling, stored)):
            if places[index] is None:
                alike = [place for place, other in free.items() if _abbreviates(*sorted((name, other), key=len))]
                guessed[index] = alike[0] if len(alike) == 1 else None
        found = [place for place in guessed if place is not None]
        return guessed if len(set(found)) == len(found) else places

    def _are_numbers_meant(self, stored: tuple[str, ...], places: list[int | None]) -> bool:
        """Return whether a file's names have nothing to add, as they or the classes only count from 0."""
        if _only_count(stored) or _only_count(self.names):
            return True
        return self._has_numbers and all(place is None for place in places)


def _only_count(names: Sequence[str]) -> bool:
    """Tell whether the names only count from 0, as "LABEL_0", "LABEL_1" and so on do."""
    matches = (_PLACEHOLDER.fullmatch(_loose_spelling(name)) for name in names)
    return all(match and int(match[1]) == place for place, match in enumerate(matches))


def _abbreviates(short: str, long: str) -> bool:
    return len(short) >= 3 and long.startswith(short) and " " not in long[len(short) :]


def name_of(label: Any) -> str:
    """Return a label as text, which is the same whether a file holds the label as text or as a number."""
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)


def _loose_spelling(name: str) -> str:
    """Return a spelling without capitals, stray spaces and quotes, idle zeros, or more digits than a float32 has."""
    if not _NUMBER.fullmatch(name := name.strip().strip('"')):
        return " ".join(name.casefold().replace("_", " ").split())
    number = Decimal(name)
    return str(int(number)) if number == int(number) else f"{float(number):.7g}"
