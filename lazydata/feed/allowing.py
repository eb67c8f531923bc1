"""A way to pass `allow` where a framework calls `load_state_dict` with the state alone."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from lazydata.plan.changing.resuming import allowed_words
from lazydata.plan.state import State


class _Restorable(Protocol):
    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State, allow: Iterable[str] = ()) -> None: ...


@dataclass(frozen=True)
class Allowing:
    """Saves and restores a loader, and allows the changes that `words` name. torch takes it for a `Stateful`."""

    loader: _Restorable
    words: tuple[str, ...]

    def __post_init__(self) -> None:
        allowed_words(self.words)

    def state_dict(self) -> State:
        return self.loader.state_dict()

    def load_state_dict(self, state: State) -> None:
        self.loader.load_state_dict(state, allow=self.words)
