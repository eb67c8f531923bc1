"""A way to pass `allow` where a framework calls `load_state_dict` with the state alone."""

from collections.abc import Iterable
from typing import Protocol

from lazydata.plan.changing.resuming import allowed_words
from lazydata.plan.state import State


class _Restorable(Protocol):
    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State, allow: Iterable[str] = ()) -> None: ...


class Allowing:
    """Saves and restores a loader, and allows the changes that `words` name. torch takes it for a `Stateful`."""

    def __init__(self, loader: _Restorable, words: Iterable[str | Iterable[str]]) -> None:
        self._loader = loader
        self._words = [word for given in words for word in allowed_words(given)]

    def state_dict(self) -> State:
        return self._loader.state_dict()

    def load_state_dict(self, state: State) -> None:
        self._loader.load_state_dict(state, allow=self._words)
