"""One view of every kind of tokenizer that users pass, safe from what they do with theirs afterwards."""

import hashlib
import json
import os
import pickle
import re
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

from lazydata.buffers import Offsets
from lazydata.errors import LazyDataError


class Tokens(NamedTuple):
    """Text `i` has the tokens `bounds[i]:bounds[i + 1]`. What was not asked for is empty."""

    ids: NDArray[np.int32]
    bounds: Offsets
    marks: Offsets
    starts: NDArray[np.int32]
    ends: NDArray[np.int32]


def is_tokenizer(value: object) -> bool:
    return isinstance(value, tokenizers.Tokenizer) or hasattr(type(value), "convert_tokens_to_ids")


class Tokenizer:
    """A transformers tokenizer, a `tokenizers.Tokenizer`, a folder, a `tokenizer.json` or a Hub name.

    `backend` is a private `tokenizers.Tokenizer` that never pads or truncates, or None for a tokenizer written in
    Python. `wrapper` is the transformers tokenizer, if there is one. A pickled copy gives exactly the same ids.
    """

    backend: tokenizers.Tokenizer | None

    def __init__(self, what: Any) -> None:
        if isinstance(what, Tokenizer):
            self.__dict__.update(what.__dict__)
            return
        loaded = _load(os.fspath(what)) if isinstance(what, str | os.PathLike) else what
        self._name = os.fspath(what) if loaded is not what else getattr(what, "name_or_path", "")
        if isinstance(loaded, tokenizers.Tokenizer):
            self.wrapper, self.backend = None, _twin(loaded, loaded.encode_special_tokens)
        elif isinstance(getattr(loaded, "backend_tokenizer", None), tokenizers.Tokenizer):
            self.wrapper, self.backend = loaded, _twin(loaded.backend_tokenizer, loaded.split_special_tokens)
        elif hasattr(loaded, "convert_tokens_to_ids"):
            self.wrapper, self.backend = loaded, None
        else:
            raise LazyDataError(
                f"a {type(what).__name__} is not a tokenizer; pass a transformers tokenizer, "
                "a tokenizers.Tokenizer, a folder or a Hub name"
            )

    def __repr__(self) -> str:
        kind = type(getattr(self._owner, "model", self._owner)).__name__
        return repr(self._name) if self._name else f"<{kind} tokenizer>"

    @property
    def _owner(self) -> Any:
        return self.wrapper if self.backend is None else self.backend

    def ids_by_piece(self) -> dict[str, int]:
        return self._owner.get_vocab()

    def added_tokens(self) -> dict[int, tokenizers.AddedToken]:
        return self.wrapper.added_tokens_decoder if self.backend is None else self.backend.get_added_tokens_decoder()

    def decode(self, ids: list[int]) -> str:
        """The text of `ids`, special tokens included."""
        return self._owner.decode(ids, skip_special_tokens=False)

    @cached_property
    def wrapper(self) -> Any:
        # Reached only in a pickled copy, which imports transformers if and when it needs the wrapper.
        wrapper = pickle.loads(self._pickled_wrapper)
        if wrapper is not None and self.backend is not None:
            wrapper.backend_tokenizer.model = self.backend.model
        return wrapper

    def serialized(self) -> str | None:
        """The backend as JSON, or None if some part of the tokenizer is Python code."""
        try:
            return None if self.backend is None else self.backend.to_str()
        except Exception:  # tokenizers has no narrower type for "custom components cannot be serialized".
            return None

    @cached_property
    def fingerprint(self) -> str:
        """A short digest of the vocabulary and of what the tokenizer does with some sample texts.

        Saved states hold it, so it does not depend on how a version of `tokenizers` describes a pipeline.
        """
        vocabulary, added = self.ids_by_piece(), self.added_tokens()
        pieces = sorted(sorted(vocabulary), key=vocabulary.__getitem__)
        samples = [*_SAMPLES, *(f"a {added[number].content} b{added[number].content}c" for number in sorted(added)[:8])]
        framed = [*map(self._sample_ids, samples), self._sample_ids("a", "a")]
        if self.backend is not None and getattr(self.backend.model, "dropout", None):
            framed = []  # Its ids are random.
        return hashlib.sha256(json.dumps([pieces, framed]).encode()).hexdigest()[:16]

    def _sample_ids(self, text: str, pair: str | None = None) -> list[int] | None:
        try:
            return self.wrapper.encode(text, pair) if self.backend is None else self.backend.encode(text, pair).ids
        except Exception:  # The bare Exception of a model that has no unknown token.
            return None

    def __getstate__(self) -> dict[str, Any]:
        serialized = self.serialized()
        if serialized is None and self.wrapper is None:
            raise LazyDataError("a tokenizer with custom Python parts cannot go to another process; use num_workers=0")
        return {
            "serialized": serialized,
            "splits_special": self.backend is not None and self.backend.encode_special_tokens,
            "wrapper": pickle.dumps(self.wrapper) if "wrapper" in self.__dict__ else self._pickled_wrapper,
            "fingerprint": self.fingerprint,
            "name": self._name,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._pickled_wrapper: bytes = state["wrapper"]
        if state["serialized"] is None:
            self.__dict__.update(Tokenizer(pickle.loads(self._pickled_wrapper)).__dict__)
        else:
            self.backend = _restore(state["serialized"])
            self.backend.encode_special_tokens = state["splits_special"]
        self.fingerprint, self._name = state["fingerprint"], state["name"]


# These belong to the format of a state.
_SAMPLES = (
    "The River's 2 ferries  didn't leave at 10:45, they'll WAIT!\n\nUnbelievably (ok?) 1234567 a_b|c",
    " Café nai\u0308ve ﬁn Ａ① Straße\tİz “quoted” ``so'' … 😀",
    "নদীর ধারে ছ\u09c7\u09beট গ্রাম। দু:খ হ\u09df\u200c না৷ ১২৩ नदी के किनारे॥",
    "河边有一个小村庄。 かわのそば 강가에 Река течёт. النهر يجري؟",
)


def byte_symbols() -> list[str]:
    """The character that stands for each byte in a byte-level vocabulary: itself if visible, else one from 256 up."""
    spare = iter(range(256, 512))
    return [chr(byte if 32 < byte < 127 or (byte > 160 and byte != 173) else next(spare)) for byte in range(256)]


def _load(name: str) -> Any:
    path = Path(name).expanduser()
    try:
        if path.is_file():
            return tokenizers.Tokenizer.from_file(str(path))
        if (path / "tokenizer.json").is_file() and not any(path.glob("*config.json")):
            return tokenizers.Tokenizer.from_file(str(path / "tokenizer.json"))
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(str(path) if path.is_dir() else name, trust_remote_code=False)
    except Exception as error:  # tokenizers raises a bare Exception for a broken file.
        remedy = "check the spelling, and pass a tokenizer.json, a save_pretrained folder or a Hub model open to you"
        if re.search("sentencepiece|tiktoken|protobuf", str(error), re.IGNORECASE):
            remedy = 'if it is a SentencePiece model with no tokenizer.json, pip install "lazydata[sentencepiece]"'
        raise LazyDataError(f"cannot load the tokenizer {name!r}; {remedy} ({error})") from error


def _twin(original: tokenizers.Tokenizer, splits_special: bool) -> tokenizers.Tokenizer:
    """A tokenizer with its own settings around the same live parts. A copy through JSON would shift Unigram scores."""
    twin = tokenizers.Tokenizer(original.model)
    for part in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
        setattr(twin, part, getattr(original, part))
    added = original.get_added_tokens_decoder()
    twin.add_tokens([added[token_id] for token_id in sorted(added)])
    if any(twin.token_to_id(token.content) != token_id for token_id, token in added.items()):
        raise LazyDataError("the tokenizer's added tokens have ids that it cannot reproduce; save it and load it again")
    twin.encode_special_tokens = splits_special
    return twin


def _restore(serialized: str) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer.from_str(serialized)
    if isinstance(backend.model, tokenizers.models.Unigram):
        # The JSON parser of tokenizers misreads the last digit of some scores, which flips ties. Python's is exact.
        model = json.loads(serialized)["model"]
        pieces = [(piece, score) for piece, score in model["vocab"]]
        backend.model = tokenizers.models.Unigram(pieces, model["unk_id"], model["byte_fallback"])
    return backend
