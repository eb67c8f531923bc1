"""Reads a tokenizer's description and accepts only the pipelines whose behaviour the kernels can reproduce."""

import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tokenizers
from tokenizers import pre_tokenizers

from lazydata.text.tokenizer import Tokenizer

MARKER = "\u2581"
_MAX_VOCABULARY = (1 << 20) - 1
_LOOKBEHIND = re.compile(r"\(\?<=\[[^\[\]]+\]\)([\w:;,!])")


class Unsupported(Exception):
    """The reason why a tokenizer stays off the fast path."""


class Step(NamedTuple):
    """One normalizer, and how a character's neighbours can change what it does."""

    normalizer: Any
    context: str  # "none", "marks", "graphemes", "spaces", a look "behind", a literal "pair" or a longer "run".
    triggers: str = ""  # The characters at which the last three can act.


@dataclass
class Pipeline:
    """A supported tokenizer, in the terms of the kernels."""

    backend: tokenizers.Tokenizer
    model: dict[str, Any]
    steps: list[Step]
    added: list[str] = field(default_factory=list)  # Added tokens, as written and as normalized.
    splitter: Any = None  # The pre-tokenizer without its Metaspace.
    metaspace: bool = False
    byte_level: bool = False
    prefix: str = "never"  # Where a piece gets a leading space or marker: "always", "first" or "never".
    trims: bool = False  # Offsets leave out a token's spaces...
    keeps_first_space: bool = False  # ...except for a single one at the start of the text.

    def has(self, *contexts: str) -> bool:
        return any(step.context in contexts for step in self.steps)


def read_pipeline(tokenizer: Tokenizer) -> Pipeline:
    """Raises `Unsupported` for anything that it does not know."""
    serialized, backend = tokenizer.serialized(), tokenizer.backend
    if serialized is None or backend is None:
        raise Unsupported("written in Python")
    # The live object's text, read by Python's parser, has the exact scores. The file may not.
    description = json.loads(serialized)
    steps = [_step(part) for part in _parts(description["normalizer"], "normalizers")]
    pipeline = Pipeline(backend, description["model"], steps)
    if sum(step.context == "spaces" for step in steps) > 1:
        raise Unsupported("spaces collapsed twice")
    _read_pre_tokenizer(pipeline, _parts(description["pre_tokenizer"], "pretokenizers"))
    _check_model(pipeline)
    _read_post_processor(pipeline, _parts(description["post_processor"], "processors"))
    for token in description["added_tokens"]:
        forms = [token["content"]]
        if token["normalized"] and backend.normalizer is not None:
            forms.append(backend.normalizer.normalize_str(token["content"]))
        if token["rstrip"] or any(form.split() != [form] for form in forms) or MARKER in "".join(forms[1:]):
            raise Unsupported("an added token that takes in whitespace")
        pipeline.added += forms
    if pipeline.model.get("unk_id") is not None:
        # Unigram fuses a literal unknown piece with its like and looks the result up, so such words are delegated too.
        unknown = pipeline.model["vocab"][pipeline.model["unk_id"]][0]
        if not unknown or MARKER in unknown:
            raise Unsupported("an unknown token that starts a word")
        pipeline.added.append(unknown)
    return pipeline


def _parts(part: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if part is None:
        return []
    return [leaf for child in part[key] for leaf in _parts(child, key)] if part["type"] == "Sequence" else [part]


def _build(role: str, part: dict[str, Any]) -> Any:
    holder = {"model": {"type": "BPE", "vocab": {}, "merges": []}, role: part}
    return getattr(tokenizers.Tokenizer.from_str(json.dumps(holder)), role)


def _step(part: dict[str, Any]) -> Step:
    kind, normalizer = part["type"], _build("normalizer", part)
    if kind in ("Lowercase", "StripAccents", "Nmt"):
        return Step(normalizer, "none")
    if kind in ("NFC", "NFD", "NFKC", "NFKD"):
        return Step(normalizer, "marks")
    if kind == "BertNormalizer":
        decomposes = part["lowercase"] if part["strip_accents"] is None else part["strip_accents"]
        return Step(normalizer, "marks" if decomposes else "none")
    if kind == "Precompiled":
        return Step(normalizer, "graphemes")
    if kind != "Replace":
        raise Unsupported(f"{kind} normalizer")
    literal, regex = part["pattern"].get("String", ""), part["pattern"].get("Regex", "")
    if len(literal) == 1:
        return Step(normalizer, "none")
    if literal.split() == [literal]:
        return Step(normalizer, "pair", literal[1]) if len(literal) == 2 else Step(normalizer, "run", literal)
    if regex == " {2,}" and part["content"] == " ":
        return Step(normalizer, "spaces")
    if behind := _LOOKBEHIND.fullmatch(regex):
        return Step(normalizer, "behind", behind[1])
    raise Unsupported("an unknown Replace pattern")


def _read_pre_tokenizer(pipeline: Pipeline, parts: list[dict[str, Any]]) -> None:
    kinds = [part["type"] for part in parts]
    if kinds == ["ByteLevel"] and parts[0]["use_regex"]:
        if pipeline.steps:
            raise Unsupported("a normalizer before ByteLevel")
        pipeline.byte_level = True
        pipeline.prefix = "first" if parts[0]["add_prefix_space"] else "never"
        pipeline.splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
        return
    names = " ".join(kinds)
    known = r"((WhitespaceSplit )?Metaspace|WhitespaceSplit|BertPreTokenizer|Whitespace)( Digits| Punctuation)*"
    if (
        not re.fullmatch(known, names)
        or not all(part.get("split", True) and part.get("behavior", "Isolated") == "Isolated" for part in parts)
        or any(part.get("replacement", MARKER) != MARKER for part in parts)
        # The kernel tells two kinds of run apart; letters, symbols and digits would be three.
        or ("Whitespace" in kinds and not all(part.get("individual_digits", True) for part in parts))
    ):
        raise Unsupported(f"pre-tokenizer: {names or 'none'}")
    if "Metaspace" in kinds:
        pipeline.metaspace, pipeline.prefix = True, parts[kinds.index("Metaspace")]["prepend_scheme"]
    others = [_build("pre_tokenizer", part) for part in parts if part["type"] != "Metaspace"]
    pipeline.splitter = pre_tokenizers.Sequence(others)


def _check_model(pipeline: Pipeline) -> None:
    model = pipeline.model
    kind = model["type"]
    if kind not in (("BPE",) if pipeline.byte_level else ("WordPiece", "Unigram")):
        raise Unsupported(f"{kind} model {'with' if pipeline.byte_level else 'without'} ByteLevel")
    if (len(model["vocab"]) if kind == "Unigram" else max(model["vocab"].values(), default=0)) >= _MAX_VOCABULARY:
        raise Unsupported("over a million ids")
    if kind == "BPE":
        for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "ignore_merges"):
            if model.get(option):
                raise Unsupported(f"BPE with {option}")


def _read_post_processor(pipeline: Pipeline, parts: list[dict[str, Any]]) -> None:
    for part in parts:
        if part["type"] not in ("TemplateProcessing", "BertProcessing", "RobertaProcessing", "ByteLevel"):
            raise Unsupported(f"{part['type']} post-processor")
        if "single" in part and sum("Sequence" in piece for piece in part["single"]) != 1:
            raise Unsupported("a template that repeats the text")
        if part.get("trim_offsets"):
            if pipeline.trims or not pipeline.byte_level:
                raise Unsupported("unusual trimming of offsets")
            pipeline.trims, pipeline.keeps_first_space = True, part["add_prefix_space"]
