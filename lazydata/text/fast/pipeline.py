"""Reads a tokenizer's description and accepts only the pipelines whose behaviour the kernels can reproduce."""

import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tokenizers
from tokenizers import pre_tokenizers

from lazydata.text.tokenizer import Tokenizer

MARKER = "\u2581"
BYTE_PIECES = [f"<0x{byte:02X}>" for byte in range(256)]
_MAX_VOCABULARY = (1 << 20) - 1
_LOOKBEHIND = re.compile(r"\(\?<=\[[^\[\]]+\]\)([\w:;,!])")
# GPT-4's split pattern as Llama 3 and Qwen 2 write it, and the most digits that each puts in a pretoken.
_DIGIT_RUNS = {
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+": most
    for digits, most in ((r"\p{N}{1,3}", 3), (r"\p{N}", 1))
}
_PREPEND_AND_REPLACE = [
    {"type": "Prepend", "prepend": MARKER},
    {"type": "Replace", "pattern": {"String": " "}, "content": MARKER},
]


class Unsupported(Exception):
    """The reason why a tokenizer stays off the fast path."""


class Step(NamedTuple):
    """One normalizer, and how a character's neighbours can change what it does."""

    normalizer: Any
    context: str  # "none", "marks", "graphemes", "spaces", a look "behind", a literal "pair" or a longer "string".
    triggers: str = ""  # The characters at which the last three can act.
    needle: str = ""  # It changes no text that lacks this.


@dataclass
class Pipeline:
    """A supported tokenizer, in the terms of the kernels."""

    backend: tokenizers.Tokenizer
    model: dict[str, Any]
    steps: list[Step] = field(default_factory=list)
    added: list[str] = field(default_factory=list)  # Added tokens, as written and as normalized.
    splitter: Any = None  # The pre-tokenizer without its Metaspace.
    metaspace: bool = False
    byte_level: bool = False
    digits: Any = None  # The pre-tokenizer that isolates digits before ByteLevel.
    most_digits: int = 0  # The most digits in a pretoken of GPT-4's pattern; 0 for GPT-2's.
    unsplit: bool = False  # BPE gets a whole text, with markers for spaces.
    cuts_lines: bool = True  # False if a word may not start at a line break.
    clinging: str = ""  # Characters after which the text may not be cut.
    prefix: str = "never"  # Where a pretoken gets a leading space or marker: "always", "first" or "never".
    prefixes_spaces: bool = False  # The first pretoken gets one even if it has one.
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
    pipeline = Pipeline(backend, description["model"])
    normalizers = _parts(description["normalizer"], "normalizers")
    splitters = _parts(description["pre_tokenizer"], "pretokenizers")
    if pipeline.model["type"] == "BPE" and not any(part["type"] == "ByteLevel" for part in splitters):
        _read_unsplit(pipeline, normalizers, splitters, description["added_tokens"])
    else:
        pipeline.steps = [_step(part) for part in normalizers]
        if sum(step.context == "spaces" for step in pipeline.steps) > 1:
            raise Unsupported("spaces collapsed twice")
        if splitters and splitters[-1]["type"] == "ByteLevel":
            _read_byte_level(pipeline, normalizers, splitters)
        else:
            _read_pre_tokenizer(pipeline, splitters)
    _check_model(pipeline)
    _read_post_processor(pipeline, _parts(description["post_processor"], "processors"))
    for token in description["added_tokens"]:
        forms = [token["content"]]
        if token["normalized"] and backend.normalizer is not None:
            forms.append(backend.normalizer.normalize_str(token["content"]))
            if pipeline.unsplit and not token["single_word"]:
                # Leading markers lie inside a word. With `single_word`, the character before them would matter.
                forms[1] = forms[1].lstrip(MARKER)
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
        return Step(normalizer, "none", needle=literal)
    if literal.split() == [literal]:
        return Step(normalizer, *(("pair", literal[1]) if len(literal) == 2 else ("string", literal)), needle=literal)
    if regex == " {2,}" and part["content"] == " ":
        return Step(normalizer, "spaces", needle="  ")
    if behind := _LOOKBEHIND.fullmatch(regex):
        return Step(normalizer, "behind", behind[1], needle=behind[1])
    raise Unsupported("an unknown Replace pattern")


def _read_unsplit(
    pipeline: Pipeline, normalizers: list[dict[str, Any]], splitters: list[dict[str, Any]], added: list[dict[str, Any]]
) -> None:
    """BPE on whole texts. They may be cut only where no merge can join the two sides."""
    if normalizers == _PREPEND_AND_REPLACE and not splitters:
        scheme, pipeline.prefixes_spaces = "always", True
    elif not normalizers and [(part.get("replacement"), part.get("split")) for part in splitters] == [(MARKER, False)]:
        scheme = splitters[0]["prepend_scheme"]
    else:
        raise Unsupported("BPE that is neither byte-level nor laid out as Llama 2's")
    model, bytes_ = pipeline.model, set(BYTE_PIECES)
    # Otherwise a character could vanish, or fuse with other unknown ones.
    if not model["byte_fallback"] or not all(piece in model["vocab"] for piece in (MARKER, *bytes_)):
        raise Unsupported("BPE without a fallback for every byte")
    if model["ignore_merges"]:
        raise Unsupported("ignore_merges on whole texts")
    for left, right in model["merges"]:
        if not left or not right or left in bytes_ or right in bytes_:
            raise Unsupported("a merge of fallback bytes or empty pieces")
        if right[0] == MARKER and left[-1] != MARKER:
            raise Unsupported("a merge across words")
        pipeline.cuts_lines &= right[0] != "\n"
    pipeline.unsplit, pipeline.prefix = True, "never" if scheme == "never" else "first"
    if scheme == "always":
        # What follows an added token is prefixed anew, so it stays in that token's word.
        restarting = [token for token in added if not (token["normalized"] and normalizers)]
        pipeline.clinging = "".join({token["content"][-1] for token in restarting})


def _read_byte_level(pipeline: Pipeline, normalizers: list[dict[str, Any]], parts: list[dict[str, Any]]) -> None:
    if normalizers not in ([], [{"type": "NFC"}]):
        raise Unsupported("a normalizer other than NFC before ByteLevel")
    *before, last = parts
    if before and last["add_prefix_space"]:
        raise Unsupported("a space before every pretoken")
    if before == [{"type": "Digits", "individual_digits": True}] and last["use_regex"]:
        pipeline.digits = _build("pre_tokenizer", before[0])
    elif [part["type"] for part in before] == ["Split"] and not last["use_regex"]:
        pipeline.most_digits = _DIGIT_RUNS.get(before[0]["pattern"].get("Regex"), 0)
        # The pattern matches all of a text, so keeping only its matches is the same as isolating them.
        keeps_matches = (before[0]["behavior"], before[0]["invert"]) in (("Isolated", False), ("Removed", True))
        if not pipeline.most_digits or not keeps_matches:
            raise Unsupported("an unknown Split pattern")
    elif before or not last["use_regex"]:
        raise Unsupported(f"pre-tokenizer: {' '.join(part['type'] for part in parts)}")
    pipeline.byte_level, pipeline.prefix = True, "first" if last["add_prefix_space"] else "never"
    # A line break that starts a word would get a space before it, and GPT-4's pattern joins one to punctuation.
    pipeline.cuts_lines = not (last["add_prefix_space"] or pipeline.most_digits)
    # Both patterns have the same classes of characters, so GPT-2's can sort them for either.
    pipeline.splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)


def _read_pre_tokenizer(pipeline: Pipeline, parts: list[dict[str, Any]]) -> None:
    kinds = [part["type"] for part in parts]
    names = " ".join(kinds)
    known = r"((WhitespaceSplit )?Metaspace|WhitespaceSplit|BertPreTokenizer|Whitespace)( Digits| Punctuation)*"
    if (
        not re.fullmatch(known, names)
        or not all(part.get("split", True) and part.get("behavior", "Isolated") == "Isolated" for part in parts)
        or any(part.get("replacement", MARKER) != MARKER for part in parts)
        # The kernel tells two kinds of stretch apart; letters, symbols and digits would be three.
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
    if kind not in (("BPE",) if pipeline.byte_level or pipeline.unsplit else ("WordPiece", "Unigram")):
        raise Unsupported(f"{kind} model {'with' if pipeline.byte_level else 'without'} ByteLevel")
    if (len(model["vocab"]) if kind == "Unigram" else max(model["vocab"].values(), default=0)) >= _MAX_VOCABULARY:
        raise Unsupported("over a million ids")
    if kind == "BPE":
        for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
            if model.get(option):
                raise Unsupported(f"BPE with {option}")


def _read_post_processor(pipeline: Pipeline, parts: list[dict[str, Any]]) -> None:
    for part in parts:
        if part["type"] not in ("TemplateProcessing", "BertProcessing", "RobertaProcessing", "ByteLevel"):
            raise Unsupported(f"{part['type']} post-processor")
        if "single" in part and sum("Sequence" in entry for entry in part["single"]) != 1:
            raise Unsupported("a template that repeats the text")
        if part.get("trim_offsets"):
            if pipeline.trims or not pipeline.byte_level:
                raise Unsupported("unusual trimming of offsets")
            pipeline.trims, pipeline.keeps_first_space = True, part["add_prefix_space"]
