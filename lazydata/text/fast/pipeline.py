"""Reads a tokenizer's description and accepts only the pipelines whose behaviour the kernels can reproduce."""

import re
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from lazydata.text.backend import Backend, Part
from lazydata.text.fast.known_patterns import Pattern, pattern_of

MARKER = "\u2581"
BYTE_PIECES = [f"<0x{byte:02X}>" for byte in range(256)]
PUNCTUATED = re.compile('[A-Za-z0-9][(-/:;"]')  # No known pattern puts these two into one pretoken.
_MAX_VOCABULARY = (1 << 20) - 1
_LOOKBEHIND = re.compile(r"\(\?<=\[[^\[\]]+\]\)([\w:;,!])")
_BEFORE_BYTE_LEVEL = {"NFC", "NFD", "NFKC", "NFKD", "Lowercase"}  # None of these normalizers deletes a character.
_COLLAPSE_SPACES = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}
# transformers ends the normalizers of a converted SentencePiece model with these.
_CONVERTED_ENDING = [
    {"type": "Strip", "strip_left": False, "strip_right": True},
    _COLLAPSE_SPACES | {"content": MARKER},
]
_REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": MARKER}


class Unsupported(Exception):
    """The reason why a tokenizer stays off the fast path."""


class Step(NamedTuple):
    """One normalizer, and how a character's neighbours can change what it does."""

    part: Part
    context: str  # "none", "marks", "graphemes", "spaces", a look "behind", a literal "pair" or a longer "string".
    triggers: str = ""  # The characters at which the last three can act.
    needle: str = ""  # It changes no text that lacks this.


@dataclass
class Pipeline:
    """A supported tokenizer but for its vocabulary, in the terms of the kernels. Its fields fit in JSON."""

    model: str
    steps: list[Step] = field(default_factory=list)
    added: list[Part] = field(default_factory=list)  # The added tokens that can be found before normalizing.
    hidden: list[str] = field(default_factory=list)  # A word that holds one of these afterwards is delegated.
    splitters: list[Part] = field(default_factory=list)  # The pre-tokenizers, without Metaspace or a pattern.
    metaspace: bool = False
    strips_ends: bool = False  # Whitespace is dropped before an added token and at the end of the text.
    pattern: Pattern | None = None  # Of byte-level BPE.
    unsplit: bool = False  # BPE gets a whole text, with markers for spaces.
    cuts_lines: bool = True  # False if a word may not start at a line break.
    cuts_punctuation: bool = False  # Whether one may start inside PUNCTUATED.
    clinging: str = ""  # Characters after which the text may not be cut.
    prefix: str = "never"  # What gets a leading space or marker: "always" a stretch of text, the "first", or "never".
    prefixes_spaces: bool = False  # It gets one even if it has one.
    trims: bool = False  # Offsets leave out a token's spaces...
    keeps_first_space: bool = False  # ...except for a single one at the start of the text.

    def __post_init__(self) -> None:
        # JSON gives both back as plain lists.
        self.steps = [Step(*fields) for fields in self.steps]
        self.pattern = self.pattern and Pattern(*self.pattern)

    def has(self, *contexts: str) -> bool:
        """Return whether some normalizer has one of `contexts`."""
        return any(step.context in contexts for step in self.steps)

    @property
    def splits_by_kind(self) -> bool:
        """Whether a pretoken ends where the kind of symbol changes, and not by a pattern or at the end of the text."""
        return not (self.pattern or self.unsplit)


def read_pipeline(description: Part, backend: Backend) -> Pipeline:
    """Return the pipeline that a tokenizer's JSON describes, or raise `Unsupported` for any unknown part."""
    model = description["model"]
    pipeline = Pipeline(model["type"])
    normalizers = _parts(description["normalizer"], "normalizers")
    splitters = _parts(description["pre_tokenizer"], "pretokenizers")
    if pipeline.model == "BPE" and all(part["type"] == "Split" or not part.get("split", True) for part in splitters):
        _read_unsplit(pipeline, model, normalizers, splitters)
    else:
        if normalizers[-2:] == _CONVERTED_ENDING and splitters and splitters[0]["type"] == "Metaspace":
            # Metaspace turns the one space that is left into the same marker.
            normalizers, pipeline.strips_ends = [*normalizers[:-2], _COLLAPSE_SPACES], True
        pipeline.steps = [_step(part) for part in normalizers]
        if sum(step.context == "spaces" for step in pipeline.steps) > 1:
            raise Unsupported("spaces collapsed twice")
        if splitters and splitters[-1]["type"] == "ByteLevel":
            _read_byte_level(pipeline, normalizers, splitters)
        else:
            _read_pre_tokenizer(pipeline, splitters)
    _check_model(pipeline, model)
    _read_post_processor(pipeline, _parts(description["post_processor"], "processors"))
    for token in description["added_tokens"]:
        _read_added(pipeline, token, backend, is_normalized=token["normalized"] and bool(normalizers))
    if model.get("unk_id") is not None:
        # Unigram fuses a literal unknown piece with its like and looks the result up, so such words are delegated too.
        unknown = model["vocab"][model["unk_id"]][0]
        if not unknown or MARKER in unknown:
            raise Unsupported("an unknown token that starts a word")
        pipeline.hidden.append(unknown)
    return pipeline


def _read_added(pipeline: Pipeline, token: Part, backend: Backend, *, is_normalized: bool) -> None:
    """Add an added token to `pipeline`, with the cuts that it forbids.

    No cut may fall inside a token, or between it and whitespace that it strips or a prefix that it causes.
    """
    text = backend.normalize(token["content"]) if is_normalized else token["content"]
    clinging = "".join(re.findall(r"(.)(?=[ \n])", text)).replace(" ", "")
    if token["rstrip"] or (pipeline.unsplit and pipeline.prefix == "always" and not is_normalized):
        clinging += text[-1:]
    if not text or (token["single_word"] and text[0].isspace()):
        raise Unsupported("an added token that is empty, or a single word that starts with whitespace")
    # The kernel looks for a normalized token in the raw text only where ASCII is sure to stay as it is.
    is_found_in_raw_text = not is_normalized or bool(
        pipeline.pattern and all(step.part["type"] == "NFC" for step in pipeline.steps)
    )
    if is_normalized:
        # Leading markers lie inside a word. With `single_word`, the character before them would matter.
        hidden = text.lstrip(MARKER) if pipeline.unsplit and not token["single_word"] else text
        is_plain = hidden.split() == [hidden] and MARKER not in hidden and not clinging
        if not (is_plain or (is_found_in_raw_text and clinging.isascii())):
            raise Unsupported("a normalized added token that takes in whitespace")
        if pipeline.pattern and hidden in pipeline.hidden:
            raise Unsupported("added tokens that normalize to the same text")
        pipeline.hidden.append(hidden)
    if is_found_in_raw_text:
        is_delegated = token["single_word"] or (token["special"] and backend.splits_special)
        pipeline.added.append(token | {"content": text, "is_delegated": is_delegated})
    pipeline.clinging += clinging
    pipeline.cuts_punctuation &= not PUNCTUATED.search("a" * token["single_word"] + text)


def _parts(part: Part | None, key: str) -> list[Part]:
    """Return the steps of `part` as a flat list. A Sequence holds its steps under `key`."""
    if part is None:
        return []
    return [leaf for child in part[key] for leaf in _parts(child, key)] if part["type"] == "Sequence" else [part]


def _step(part: Part) -> Step:
    kind = part["type"]
    if kind in ("Lowercase", "StripAccents", "Nmt"):
        return Step(part, "none")
    if kind in ("NFC", "NFD", "NFKC", "NFKD"):
        return Step(part, "marks")
    if kind == "BertNormalizer":
        decomposes = part["lowercase"] if part["strip_accents"] is None else part["strip_accents"]
        return Step(part, "marks" if decomposes else "none")
    if kind == "Precompiled":
        return Step(part, "graphemes")
    if kind != "Replace":
        raise Unsupported(f"{kind} normalizer")
    literal, regex = part["pattern"].get("String", ""), part["pattern"].get("Regex", "")
    if len(literal) == 1:
        return Step(part, "none", needle=literal)
    if literal.split() == [literal]:
        return Step(part, *(("pair", literal[1]) if len(literal) == 2 else ("string", literal)), needle=literal)
    if part == _COLLAPSE_SPACES:
        return Step(part, "spaces", needle="  ")
    if behind := _LOOKBEHIND.fullmatch(regex):
        return Step(part, "behind", behind[1], needle=behind[1])
    raise Unsupported("an unknown Replace pattern")


def _read_unsplit(pipeline: Pipeline, model: Part, normalizers: list[Part], splitters: list[Part]) -> None:
    """Set `pipeline` up for BPE on whole texts, which may be cut only where no merge can join the two sides."""
    if normalizers == [{"type": "Prepend", "prepend": MARKER}, _REPLACE_SPACES] and not splitters:
        pipeline.prefix, pipeline.prefixes_spaces = "always", True
    elif not normalizers and [(part.get("replacement"), part.get("split")) for part in splitters] == [(MARKER, False)]:
        pipeline.prefix = splitters[0]["prepend_scheme"]
    # Gemma splits at spaces, of which none are left.
    elif normalizers != [_REPLACE_SPACES] or any(
        (part.get("pattern"), part.get("invert")) != ({"String": " "}, False) for part in splitters
    ):
        raise Unsupported("BPE that is neither byte-level nor laid out as Llama 2's or Gemma's")
    # Otherwise a character could vanish, which shifts the offsets of all later words.
    if MARKER not in model["vocab"] or not (falls_back_to_bytes(model) or unknown_id(model) >= 0):
        raise Unsupported("BPE on whole texts without a fallback for every byte or an unknown token")
    pipeline.cuts_lines = falls_back_to_bytes(model) or "\n" in model["vocab"]  # Unknown characters may fuse.
    clinging = set()
    for left, right in model["merges"]:
        if not left or not right:
            raise Unsupported("a merge of empty pieces")
        if right[0] == MARKER:
            clinging.add(left[-1])
        pipeline.cuts_lines &= right[0] != "\n" or left[-1] in ("\n", MARKER)
    pipeline.unsplit, pipeline.clinging = True, "".join(sorted(clinging))


def falls_back_to_bytes(model: Part) -> bool:
    """Return whether the BPE `model` spells every character that it lacks as that character's own bytes."""
    return model["byte_fallback"] and all(piece in model["vocab"] for piece in BYTE_PIECES)


def unknown_id(model: Part) -> int:
    """Return the id that the BPE `model` gives to every character that it lacks, or -1 if there is no such id.

    An unknown token that takes part in a merge counts as none, since it would not end the stretch before it.
    """
    vocab, unknown = model["vocab"], model["unk_token"]
    has_bytes = model["byte_fallback"] and any(piece in vocab for piece in BYTE_PIECES)
    return -1 if has_bytes or any(unknown in merge for merge in model["merges"]) else vocab.get(unknown, -1)


def affixes(model: Part) -> tuple[str, str]:
    """Return what the BPE `model` puts before each character of a pretoken but the first, and after the last."""
    return model["continuing_subword_prefix"] or "", model["end_of_word_suffix"] or ""


def _read_byte_level(pipeline: Pipeline, normalizers: list[Part], parts: list[Part]) -> None:
    for part in normalizers:
        if part["type"] not in _BEFORE_BYTE_LEVEL:
            raise Unsupported(f"{part['type']} normalizer before ByteLevel")
    *before, last = parts
    if before and last["add_prefix_space"]:
        raise Unsupported("a space before every pretoken")
    if before in ([], [{"type": "Digits", "individual_digits": True}]) and last["use_regex"]:
        pipeline.pattern, pipeline.splitters = Pattern(most_numerals=len(before)), before
    elif {part["type"] for part in before} != {"Split"} or last["use_regex"]:
        raise Unsupported(f"pre-tokenizer: {' '.join(part['type'] for part in parts)}")
    elif not (pattern := pattern_of(before)):
        raise Unsupported("an unknown Split pattern")
    else:
        pipeline.pattern = pattern
    pipeline.prefix = "always" if last["add_prefix_space"] else "never"
    pipeline.cuts_punctuation = not last["add_prefix_space"]
    # A line break that starts a word would get a space before it, and later patterns join one to punctuation.
    pipeline.cuts_lines = not (last["add_prefix_space"] or pipeline.pattern.by_lines)


def _read_pre_tokenizer(pipeline: Pipeline, parts: list[Part]) -> None:
    kinds = [part["type"] for part in parts]
    names = " ".join(kinds)
    # Steps that only cut may come in any order. Metaspace would put a marker after each cut that precedes it.
    at_spaces = "(WhitespaceSplit|BertPreTokenizer|Whitespace)"
    known = f"((WhitespaceSplit )?Metaspace|(Digits |Punctuation )*{at_spaces})( Digits| Punctuation)*"
    if (
        not re.fullmatch(known, names)
        or not all(part.get("split", True) and part.get("behavior", "Isolated") == "Isolated" for part in parts)
        or any(part.get("replacement", MARKER) != MARKER for part in parts)
    ):
        raise Unsupported(f"pre-tokenizer: {names or 'none'}")
    if "Metaspace" in kinds:
        pipeline.metaspace, pipeline.prefix = True, parts[kinds.index("Metaspace")]["prepend_scheme"]
    pipeline.splitters = [part for part in parts if part["type"] != "Metaspace"]


def _check_model(pipeline: Pipeline, model: Part) -> None:
    kind = model["type"]
    if kind not in (("BPE", "WordPiece", "WordLevel", "Unigram") if pipeline.splits_by_kind else ("BPE",)):
        raise Unsupported(f"{kind} model {'with' if pipeline.pattern else 'without'} ByteLevel")
    if (len(model["vocab"]) if kind == "Unigram" else max(model["vocab"].values(), default=0)) >= _MAX_VOCABULARY:
        raise Unsupported("over a million ids")
    if kind == "BPE":
        _check_bpe(pipeline, model)


def _check_bpe(pipeline: Pipeline, model: Part) -> None:
    """Raise `Unsupported` if the BPE `model` has pieces or options that the kernels cannot follow in `pipeline`."""
    if len(set(model["vocab"].values())) < len(model["vocab"]):
        raise Unsupported("pieces that share an id")
    refused_options = ["dropout"]
    if not pipeline.splits_by_kind:
        refused_options += ["continuing_subword_prefix", "end_of_word_suffix"]
    if not pipeline.pattern:
        refused_options.append("ignore_merges")
    if any(affixes(model)):  # The tokenizer would spell an affix in bytes too, at offsets in other words.
        refused_options.append("byte_fallback")
    for option in refused_options:
        if model.get(option):
            raise Unsupported(f"BPE with {option}")
    prefix, _ = affixes(model)
    if prefix and not all(right.startswith(prefix) for _, right in model["merges"]):
        raise Unsupported("a merge whose second piece lacks the continuing_subword_prefix")
    if not pipeline.pattern and falls_back_to_bytes(model):
        if not set(BYTE_PIECES).isdisjoint(chain.from_iterable(model["merges"])):
            raise Unsupported("a merge of fallback bytes")
        if pipeline.metaspace and MARKER not in model["vocab"]:  # The buffers have no room for a marker's bytes.
            raise Unsupported("a marker that falls back to bytes")


def _read_post_processor(pipeline: Pipeline, parts: list[Part]) -> None:
    for part in parts:
        if part["type"] not in ("TemplateProcessing", "BertProcessing", "RobertaProcessing", "ByteLevel"):
            raise Unsupported(f"{part['type']} post-processor")
        if "single" in part and sum("Sequence" in entry for entry in part["single"]) != 1:
            raise Unsupported("a template that repeats the text")
        if part.get("trim_offsets"):
            if pipeline.trims or not pipeline.pattern:
                raise Unsupported("unusual trimming of offsets")
            pipeline.trims, pipeline.keeps_first_space = True, part["add_prefix_space"]
