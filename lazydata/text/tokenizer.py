"""One view of every kind of tokenizer that users pass, safe from what they do with theirs afterwards."""

import hashlib
import json
import os
import pickle
import re
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets
from lazydata.base.errors import LazyDataError
from lazydata.text import disk_cache, pretrained
from lazydata.text.backend import Backend, is_backend

_SMALL = 100_000  # A tokenizer with less JSON is quick to prepare, so its tables are not kept.


class Tokens(NamedTuple):
    """Text `i` has the tokens `bounds[i]:bounds[i + 1]`. What was not asked for is empty."""

    ids: NDArray[np.int32]
    bounds: Offsets
    marks: Offsets
    starts: NDArray[np.int32]
    ends: NDArray[np.int32]


def is_tokenizer(value: object) -> bool:
    return is_backend(value) or hasattr(type(value), "convert_tokens_to_ids")


class Tokenizer:
    """A transformers tokenizer, a `tokenizers.Tokenizer`, a folder, a `tokenizer.json` or a Hub name.

    `backend` is None for a tokenizer written in Python. `wrapper` is the transformers tokenizer, if there is one, and
    `settings` are then some of its attributes. A pickled copy gives exactly the same ids.
    """

    backend: Backend | None
    settings: pretrained.Settings | None
    _make_wrapper: Callable[[], Any]

    def __init__(self, what: Any) -> None:
        if isinstance(what, Tokenizer):
            self.__dict__.update(what.__dict__)
        elif isinstance(what, str | os.PathLike):
            self._name = os.fspath(what)
            self._load(Path(what).expanduser())
        elif is_tokenizer(what):
            self._name = getattr(what, "name_or_path", "")
            self.wrapper = None if is_backend(what) else what
            self.settings = None if is_backend(what) else pretrained.settings_of(what)
            try:
                self.backend = Backend(what) if is_backend(what) else pretrained.backend_of(what)
            except ValueError as error:
                raise LazyDataError(f"{error}; save it and load it again") from error
        else:
            raise LazyDataError(
                f"a {type(what).__name__} is not a tokenizer; pass a transformers tokenizer, "
                "a tokenizers.Tokenizer, a folder or a Hub name"
            )

    def _load(self, path: Path) -> None:
        try:
            if (path / "tokenizer.json").is_file() and not any(path.glob("*config.json")):
                path /= "tokenizer.json"
            if path.is_file():
                self.backend, self.wrapper, self.settings = Backend.from_file(str(path)), None, None
                return
            self.backend, self.settings, self._make_wrapper, wrapper, serialized = pretrained.load(self._name)
        except Exception as error:  # tokenizers raises a bare Exception for a broken file.
            remedy = (
                "check the spelling, and pass a tokenizer.json, a save_pretrained folder or a Hub model open to you"
            )
            if re.search("sentencepiece|tiktoken|protobuf", str(error), re.IGNORECASE):
                remedy = 'if it is a SentencePiece model with no tokenizer.json, pip install "lazydata[sentencepiece]"'
            raise LazyDataError(f"cannot load the tokenizer {self._name!r}; {remedy} ({error})") from error
        self._digest = self._digest_of(serialized)
        if wrapper is not None:
            self.wrapper = wrapper

    def __repr__(self) -> str:
        kind = self.backend.kind if self.backend else type(self.wrapper).__name__
        return repr(self._name) if self._name else f"<{kind} tokenizer>"

    @cached_property
    def wrapper(self) -> Any:
        # A copy from a pickle or from the disk cache imports transformers if and when it needs the wrapper.
        try:
            wrapper = self._make_wrapper()
        except OSError as error:
            raise LazyDataError(f"cannot load the tokenizer {self._name!r} any more; put it back ({error})") from error
        if wrapper is not None and self.backend is not None:
            self.backend.lend_model(wrapper.backend_tokenizer)
        return wrapper

    def ids_by_piece(self) -> dict[str, int]:
        return self.backend.ids_by_piece() if self.backend else self.wrapper.get_vocab()

    def id_of(self, piece: str) -> int | None:
        return self.backend.id_of(piece) if self.backend else self._python_ids.get(piece)

    @cached_property
    def _python_ids(self) -> dict[str, int]:
        return self.wrapper.get_vocab()

    def added_tokens(self) -> dict[int, Any]:
        return self.backend.added_tokens() if self.backend else self.wrapper.added_tokens_decoder

    def decode(self, ids: list[int]) -> str:
        """Return the text of `ids`, special tokens included."""
        return self.backend.decode(ids) if self.backend else self.wrapper.decode(ids, skip_special_tokens=False)

    def serialized(self) -> str | None:
        """Return the backend as JSON, or None if some part of the tokenizer is Python code."""
        return self.backend.to_json() if self.backend else None

    @property
    def is_cached(self) -> bool:
        """Whether what `cached` makes is kept, so that more work on it can pay."""
        return self._digest is not None and disk_cache.is_writable()

    def cached(self, make: Callable[["Tokenizer"], disk_cache.Entry], *key: object) -> disk_cache.Entry:
        """Return `make(self)`, from the disk if it is there. The result may depend only on the backend and `key`."""
        path = disk_cache.path_for(make.__qualname__, self._digest, *key) if self._digest else None
        if (entry := disk_cache.read(path)) is None:
            entry = make(self)
            if self.is_cached and self._digest == self._digest_of(self.serialized()):  # The model can be changed.
                disk_cache.write(path, entry)
        return entry

    @cached_property
    def _digest(self) -> str | None:
        return self._digest_of(self.serialized())

    def _digest_of(self, serialized: str | None) -> str | None:
        """Return what names this tokenizer in the disk cache, or None if its tables are not to be kept."""
        if self.backend is None or serialized is None or len(serialized) < _SMALL:
            return None
        return f"{hashlib.sha256(serialized.encode()).hexdigest()} {self.backend.splits_special}"

    @property
    def size(self) -> int:
        """One more than the highest id."""
        return self._facts["size"]

    @property
    def fingerprint(self) -> str:
        """A short digest of the vocabulary and of what the tokenizer does with some sample texts.

        Saved states hold it, so it does not depend on how a version of `tokenizers` describes a pipeline.
        """
        return self._facts["fingerprint"]

    @cached_property
    def _facts(self) -> disk_cache.Entry:
        return self.cached(Tokenizer._find_facts)

    def _find_facts(self) -> disk_cache.Entry:
        size = max(self.ids_by_piece().values(), default=-1) + 1
        return {"fingerprint": self.fingerprint_below(size), "size": size}

    def fingerprint_below(self, size: int) -> str:
        """Return the `fingerprint` that the tokenizer had before any tokens were added to its first `size`."""
        added = [token.content for number, token in sorted(self.added_tokens().items()) if number < size]
        samples = [*_SAMPLES, *(f"a {content} b{content}c" for content in added[:8])]
        return self._digest_below(size, (*((text, None) for text in samples), ("a", "a")), framed=True)

    def base_digest(self, size: int) -> str:
        """Return a digest of the first `size` tokens and of how words become those tokens.

        The digest is the same whichever way the tokenizer was loaded.
        """
        return self._digest_below(size, tuple((" ".join(text.split()), None) for text in _SAMPLES), framed=False)

    @cached_property
    def _digests_below(self) -> dict[tuple[int, bool], str]:
        return {}

    def _digest_below(self, size: int, samples: tuple[tuple[str, str | None], ...], *, framed: bool) -> str:
        """Return a digest of the first `size` pieces and of the ids that `samples` get."""
        if (size, framed) not in self._digests_below:
            vocabulary = self.ids_by_piece()
            pieces = sorted(piece for piece in vocabulary if vocabulary[piece] < size)
            pieces.sort(key=vocabulary.__getitem__)  # By id, and pieces that share an id by their spelling.
            is_random = self.backend is not None and self.backend.option("dropout")
            ids = [] if is_random else [self._sample_ids(text, pair, framed) for text, pair in samples]
            self._digests_below[size, framed] = hashlib.sha256(json.dumps([pieces, ids]).encode()).hexdigest()[:16]
        return self._digests_below[size, framed]

    def _sample_ids(self, text: str, pair: str | None, framed: bool) -> list[int] | None:
        try:
            if self.backend is None:
                return self.wrapper.encode(text, pair, add_special_tokens=framed)
            return self.backend.encode(text, pair, framed=framed).ids
        except Exception:  # The bare Exception of a model that has no unknown token.
            return None

    def __getstate__(self) -> dict[str, Any]:
        serialized = self.serialized()
        if serialized is None and self.wrapper is None:
            raise LazyDataError("a tokenizer with custom Python parts cannot go to another process; use num_workers=0")
        state = {name: getattr(self, name) for name in ("settings", "_name", "_facts")}
        has_wrapper = "wrapper" in self.__dict__
        state["_make_wrapper"] = (
            partial(pickle.loads, pickle.dumps(self.wrapper)) if has_wrapper else self._make_wrapper
        )
        if self.backend and serialized:
            state |= {"backend": (serialized, self.backend.splits_special, self.backend.kind)}
            state |= {"_digest": self._digest_of(serialized)}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if "backend" in state:
            self.backend = Backend.from_json(*state["backend"])
        else:
            self.wrapper = self._make_wrapper()
            self.backend = pretrained.backend_of(self.wrapper)


# These belong to the formats of a state and of a token store.
_SAMPLES = (
    "The River's 2 ferries  didn't leave at 10:45, they'll WAIT!\n\nUnbelievably (ok?) 1234567 a_b|c",
    " Café nai\u0308ve ﬁn Ａ① Straße\tİz “quoted” ``so'' … 😀",
    "নদীর ধারে ছ\u09c7\u09beট গ্রাম। দু:খ হ\u09df\u200c না৷ ১২৩ नदी के किनारे॥",
    "河边有一个小村庄。 かわのそば 강가에 Река течёт. النهر يجري؟",
)


def byte_symbols() -> list[str]:
    """Return the character that stands for each byte in a byte-level vocabulary.

    A visible byte stands for itself, and the others get characters from 256 up.
    """
    spare = iter(range(256, 512))
    return [chr(byte if 32 < byte < 127 or (byte > 160 and byte != 173) else next(spare)) for byte in range(256)]
