"""All that lazydata asks of the `tokenizers` library. No other module imports it or calls its objects."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import deepcopy
from typing import Any, Self

import tokenizers

VERSION: str = tokenizers.__version__
Part = dict[str, Any]
"""A normalizer, pre-tokenizer or the like, as `tokenizer.json` describes it."""
Encoded = tokenizers.Encoding
"""Only its `ids`, `offsets`, `type_ids` and `special_tokens_mask` are used."""
_NO_MODEL = {"type": "BPE", "vocab": {}, "merges": []}


def is_backend(value: object) -> bool:
    return isinstance(value, tokenizers.Tokenizer)


class Backend:
    """A private tokenizer that never pads or truncates. Its methods raise the library's bare `Exception`."""

    def __init__(self, original: Any, splits_special: bool | None = None, model: Any = None) -> None:
        """It shares the model of `original`, since a copy would shift Unigram scores."""
        self._own = own = tokenizers.Tokenizer(model or original.model)
        for part in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
            setattr(own, part, live := getattr(original, part))
            with suppress(Exception):  # One that is Python code cannot be copied.
                setattr(own, part, deepcopy(live))
        self.splits_special: bool = original.encode_special_tokens if splits_special is None else splits_special
        own.encode_special_tokens = self.splits_special
        self._add(original.get_added_tokens_decoder())

    def _add(self, tokens: dict[int, Any]) -> None:
        self._own.add_tokens([tokens[number] for number in sorted(tokens)])
        if any(self.id_of(token.content) != number for number, token in tokens.items()):
            raise ValueError("the tokenizer's added tokens have ids that it cannot reproduce")

    @classmethod
    def from_file(cls, path: str) -> Self:
        return cls(tokenizers.Tokenizer.from_file(path))

    @classmethod
    def from_json(cls, text: str, splits_special: bool, kind: str) -> Self:
        """The exact inverse of `to_json`, for a model of the given `kind`."""
        if kind != "Unigram":
            return cls(tokenizers.Tokenizer.from_str(text), splits_special)
        # The library's parser misreads the last digit of some scores, which flips ties. Python's is exact.
        parts = json.loads(text)
        model, added = parts["model"], parts["added_tokens"]
        exact = tokenizers.models.Unigram(list(map(tuple, model["vocab"])), model["unk_id"], model["byte_fallback"])
        backend = cls(_made_of(parts | {"added_tokens": []}), splits_special, exact)
        backend._add({token.pop("id"): tokenizers.AddedToken(**token) for token in added})
        return backend

    def to_json(self) -> str | None:
        """None if some part is Python code."""
        try:
            return self._own.to_str()
        except Exception:
            return None

    @property
    def kind(self) -> str:
        return type(self._own.model).__name__

    def option(self, name: str) -> Any:
        """One of the model's, or None if it has none of that name."""
        return getattr(self._own.model, name, None)

    def lend_model(self, other: Any) -> None:
        other.model = self._own.model

    def encode(self, text: str, pair: str | None = None, *, framed: bool = False) -> Encoded:
        # The batch methods would start a thread pool, which warns or hangs in a forked worker.
        return self._own.encode(text, pair, add_special_tokens=framed)

    def decode(self, ids: list[int]) -> str:
        return self._own.decode(ids, skip_special_tokens=False)

    def normalize(self, text: str) -> str:
        return text if (own := self._own.normalizer) is None else own.normalize_str(text)

    def id_of(self, piece: str) -> int | None:
        return self._own.token_to_id(piece)

    def ids_by_piece(self) -> dict[str, int]:
        return self._own.get_vocab()

    def added_tokens(self) -> dict[int, Any]:
        """By id. Each has its `content`, and whether it is `special`."""
        return self._own.get_added_tokens_decoder()


def normalizer(part: Part) -> Callable[[str], str]:
    return _made_of({"normalizer": part}).normalizer.normalize_str


def pretoken_counter(parts: list[Part]) -> Callable[[str], int]:
    split = _made_of({"pre_tokenizer": {"type": "Sequence", "pretokenizers": parts}}).pre_tokenizer.pre_tokenize_str
    return lambda text: len(split(text))


def trained_wordpiece(texts: Iterable[str], size: int, specials: list[str]) -> Any:
    """A cased tokenizer of BERT's kind, for transformers to wrap. `specials` must hold [UNK], [CLS] and [SEP]."""
    own = tokenizers.Tokenizer(tokenizers.models.WordPiece(unk_token="[UNK]"))
    own.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=False, strip_accents=False)
    own.pre_tokenizer, own.decoder = tokenizers.pre_tokenizers.BertPreTokenizer(), tokenizers.decoders.WordPiece()
    trainer = tokenizers.trainers.WordPieceTrainer(vocab_size=size, special_tokens=specials, show_progress=False)
    own.train_from_iterator(texts, trainer)
    ends: Any = [(token, own.token_to_id(token)) for token in ("[SEP]", "[CLS]")]
    own.post_processor = tokenizers.processors.BertProcessing(*ends)
    return own


def _made_of(parts: Part) -> Any:
    return tokenizers.Tokenizer.from_str(json.dumps(parts | {"model": _NO_MODEL}))
