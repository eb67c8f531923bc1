"""Random tokenizers over a small alphabet, so that ties, overlaps and odd vocabularies are common."""

from tokenizers import AddedToken, Regex, Tokenizer, models, processors
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

from test_encoder import BENGALI, TRAPS

SPECIALS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "</s>"]
COMMON = "aab  .1'sA\n"
RARE = [*TRAPS, *'#_éÉΣ中。।”"?!কা한\U0002b820\u09fd\u32ff', "[SEP]", "[SE\u200bP]", "</s>", "''", "``"]
ADDED = [
    "sA",
    "A.",
    "'A",
    "▁A",
    "A▁",
    "b",
    "中",
    "Aé",
    "  ",
    "   ",
    "\n",
    "\n\n",
    "b ",
    "1 s",
    ".\n",
    " A",
    "\xa0",
    "s",
    "Ġ",
]
ADDED += ["b.", ".s", "."]
NORMALIZERS = [
    *BENGALI,
    *(make() for make in (norm.NFC, norm.NFD, norm.NFKD, norm.StripAccents, norm.BertNormalizer)),
    norm.BertNormalizer(clean_text=False, handle_chinese_chars=False, strip_accents=True, lowercase=False),
    *(norm.Replace(*rule) for rule in [("''", '"'), ("ab", "b"), ("b", ""), (".", " ."), ("\n", " "), ("é", "ab")]),
    *(norm.Replace(*rule) for rule in [(" ", "▁"), ("b1s", "a"), ("a.", ""), ("1", " "), ("b.", "b ")]),
    norm.Replace(Regex("(?<=[ab])s"), "b"),
]


def random_alphabet(rng):
    return [*COMMON, *rng.sample(RARE, 8)]


def random_text(rng, alphabet, longest=14):
    return "".join(rng.choices(alphabet, k=rng.randrange(longest)))


def numbered(rng, pieces):
    pieces = list(dict.fromkeys(pieces))
    rng.shuffle(pieces)
    return {piece: index for index, piece in enumerate(pieces)}


def byte_level(rng, alphabet):
    spell = pre.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    pieces, merges = sorted(set(spell("".join(alphabet))[0][0])), []
    for _ in range(rng.choice([0, 30, 200])):
        merges.append((rng.choice(pieces[:40]), rng.choice(pieces)))
        pieces.append("".join(merges[-1]))
    if rng.random() < 0.3:
        rng.shuffle(merges)
    others = sorted(pre.ByteLevel.alphabet()) if rng.random() < 0.8 else []
    model = models.BPE(numbered(rng, SPECIALS + pieces + others), merges, unk_token=rng.choice([None, "[UNK]"]))
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=rng.random() < 0.5)
    if rng.random() < 0.6:
        options = {"trim_offsets": True, "add_prefix_space": rng.random() < 0.5}
        ends = [(token, tokenizer.token_to_id(token)) for token in ("[SEP]", "[CLS]")]
        tokenizer.post_processor = processors.RobertaProcessing(*ends, **options)
    return tokenizer


def by_character(rng, alphabet):
    steps = rng.sample(NORMALIZERS, rng.randrange(4))
    text = "".join(alphabet)
    symbols = sorted(set(text + norm.Sequence(steps).normalize_str(text) + "▁"))
    pieces = [symbol for symbol in symbols if rng.random() < 0.9] + ["a"]
    pieces += ["".join(rng.choices(rng.choice([symbols, "▁aab"]), k=rng.randint(2, 4))) for _ in range(80)]
    if rng.random() < 0.5:
        prefix = rng.choice(["##", "##", "", "a"])
        vocab = numbered(rng, SPECIALS + pieces + [prefix + piece for piece in pieces] + ["##"])
        limit = rng.choice([3, 100, 10_000])
        model = models.WordPiece(
            vocab, unk_token="[UNK]", continuing_subword_prefix=prefix, max_input_chars_per_word=limit
        )
    else:
        scores = rng.choice([[-1.0, -2.0, -3.0], [-0.1, -0.2, -0.3, -0.7], [0.0, 1.5, -30.0]])
        unknown = rng.choice([0, 0, 0, len(SPECIALS)])  # The unknown piece may be an ordinary one.
        fallback = [f"<0x{byte:02X}>" for byte in text.encode()[::2]] if rng.random() < 0.2 else []
        scored = [(piece, rng.choice(scores)) for piece in SPECIALS + pieces + fallback]
        model = models.Unigram(scored, unknown, bool(fallback))
    metaspace = pre.Metaspace(prepend_scheme=rng.choice(["always", "always", "first", "never"]))
    plain = [[make()] for make in (pre.WhitespaceSplit, pre.BertPreTokenizer, pre.Whitespace)]
    splitters = rng.choice([[metaspace], [metaspace], [pre.WhitespaceSplit(), metaspace], *plain])
    splitters += rng.sample([pre.Digits(True), pre.Digits(False), pre.Punctuation()], rng.randrange(3))
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = norm.Sequence(steps) if steps else None
    tokenizer.pre_tokenizer = pre.Sequence(splitters)
    return tokenizer


def random_tokenizer(rng, alphabet):
    tokenizer = (byte_level if rng.random() < 0.25 else by_character)(rng, alphabet)
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.encode_special_tokens = rng.random() < 0.2
    if rng.random() < 0.6:
        add_random_tokens(rng, tokenizer)
    return tokenizer


def add_random_tokens(rng, tokenizer):
    chances = {"lstrip": 0.3, "rstrip": 0.3, "single_word": 0.15, "normalized": 0.4}
    normalize = tokenizer.normalizer.normalize_str if tokenizer.normalizer else str
    # Of two that normalize alike, each copy of a tokenizer picks one at random.
    for content in {normalize(own): own for own in rng.sample(ADDED, rng.randint(1, 4))}.values():
        tokenizer.add_tokens([AddedToken(content, **{name: rng.random() < own for name, own in chances.items()})])
