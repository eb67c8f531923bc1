"""All that lazydata asks of the `tokenizers` library. No other module imports it or calls its objects."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import deepcopy
from typing import Any, Self

import tokenizers
from tokenizers.implementations import BaseTokenizer

VERSION: str = tokenizers.__version__
Part = dict[str, Any]
"""A normalizer, pre-tokenizer or the like, as `tokenizer.json` describes it."""
Encoded = tokenizers.Encoding
"""The tokens of one text. Only `ids`, `offsets`, `type_ids` and `special_tokens_mask` are used."""
_NO_MODEL = {"type": "BPE", "vocab": {}, "merges": []}


def is_backend(value: object) -> bool:
    return isinstance(value, tokenizers.Tokenizer | BaseTokenizer)


class Backend:
    """A private tokenizer that never pads or truncates. Its methods raise the library's bare `Exception`."""

    def __init__(self, original: Any, splits_special: bool | None = None, model: Any = None) -> None:
        """Copy all of `original` but its model, which is shared, since a copy would shift Unigram scores."""
        original = original._tokenizer if isinstance(original, BaseTokenizer) else original
        self._tokenizer = private = tokenizers.Tokenizer(model or original.model)
        for part in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
            live = getattr(original, part)
            setattr(private, part, live)
            with suppress(Exception):  # A part that is Python code cannot be copied.
                setattr(private, part, deepcopy(live))
        self.splits_special: bool = original.encode_special_tokens if splits_special is None else splits_special
        private.encode_special_tokens = self.splits_special
        self._add_tokens(original.get_added_tokens_decoder())

    def _add_tokens(self, tokens: dict[int, Any]) -> None:
        self._tokenizer.add_tokens([tokens[number] for number in sorted(tokens)])
        if any(self.id_of(token.content) != number for number, token in tokens.items()):
            raise ValueError("the tokenizer's added tokens have ids that it cannot reproduce")

    @classmethod
    def from_file(cls, path: str) -> Self:
        return cls(tokenizers.Tokenizer.from_file(path))

    @classmethod
    def from_json(cls, text: str, splits_special: bool, kind: str) -> Self:
        """Return exactly the backend whose `to_json` gave `text`. `kind` is the kind of its model."""
        if kind != "Unigram":
            return cls(tokenizers.Tokenizer.from_str(text), splits_special)
        # The library's parser misreads the last digit of some scores, which flips ties. Python's is exact.
        parts = json.loads(text)
        model, added = parts["model"], parts["added_tokens"]
        exact = tokenizers.models.Unigram(list(map(tuple, model["vocab"])), model["unk_id"], model["byte_fallback"])
        backend = cls(_tokenizer_without_model(parts | {"added_tokens": []}), splits_special, exact)
        backend._add_tokens({token.pop("id"): tokenizers.AddedToken(**token) for token in added})
        return backend

    def to_json(self) -> str | None:
        """Return the tokenizer as JSON, or None if some part of it is Python code."""
        try:
            return self._tokenizer.to_str()
        except Exception:
            return None

    @property
    def kind(self) -> str:
        return type(self._tokenizer.model).__name__

    def option(self, name: str) -> Any:
        """Return the model's option `name`, or None if the model has no such option."""
        return getattr(self._tokenizer.model, name, None)

    def lend_model(self, other: Any) -> None:
        """Make the tokenizer `other` use this backend's model."""
        other.model = self._tokenizer.model

    def encode(self, text: str, pair: str | None = None, *, framed: bool = False) -> Encoded:
        # The batch methods would start a thread pool, which warns or hangs in a forked worker.
        return self._tokenizer.encode(text, pair, add_special_tokens=framed)

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    def normalize(self, text: str) -> str:
        step = self._tokenizer.normalizer
        return text if step is None else step.normalize_str(text)

    def id_of(self, piece: str) -> int | None:
        return self._tokenizer.token_to_id(piece)

    def ids_by_piece(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()

    def added_tokens(self) -> dict[int, Any]:
        """Return the added tokens by id. Each token has its `content`, and whether it is `special`."""
        return self._tokenizer.get_added_tokens_decoder()


def normalizer(part: Part) -> Callable[[str], str]:
    """Return a function that normalizes a text as `part` describes."""
    return _tokenizer_without_model({"normalizer": part}).normalizer.normalize_str


def pretoken_counter(parts: list[Part]) -> Callable[[str], int]:
    """Return a function that counts the pretokens into which the pre-tokenizers `parts` cut a text."""
    split = _tokenizer_without_model(
        {"pre_tokenizer": {"type": "Sequence", "pretokenizers": parts}}
    ).pre_tokenizer.pre_tokenize_str
    return lambda text: len(split(text))


def trained_wordpiece(texts: Iterable[str], size: int, specials: list[str]) -> Any:
    """Train a cased tokenizer of BERT's kind, for transformers to wrap. `specials` must hold [UNK], [CLS] and [SEP]."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=False, strip_accents=False)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = tokenizers.decoders.WordPiece()
    trainer = tokenizers.trainers.WordPieceTrainer(vocab_size=size, special_tokens=specials, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    ends: Any = [(token, tokenizer.token_to_id(token)) for token in ("[SEP]", "[CLS]")]
    tokenizer.post_processor = tokenizers.processors.BertProcessing(*ends)
    return tokenizer


def _tokenizer_without_model(parts: Part) -> Any:
    return tokenizers.Tokenizer.from_str(json.dumps(parts | {"model": _NO_MODEL}))
