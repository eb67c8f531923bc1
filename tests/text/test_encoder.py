"""The encoder against tokenizers trained here, so that nothing needs a download. The text is model-written."""

import multiprocessing
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pyarrow as pa
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

import lazydata as ld
from lazydata.base.errors import RowError
from lazydata.text.fast import engine
from lazydata.text.fast.speller import Speller

CORPUS = [
    "The ferry left at 10:45, and we're told it'll be back by noon. It's a long wait, isn't it?",
    "নদীর ধারে ছোট একটি গ্রাম। সেখানে বৃষ্টি হয়, নৌকা চলে, আর ছেলেরা বড় মাঠে খেলে। দুঃখ নেই।",
    "今天的天气很好，我们去河边散步。",
    "Café crème, naïve señor; ΟΔΟΣ 한국어 ``quoted'' aaaa !!!! ----\n\nNew   paragraph\there.",
]
TRAPS = [
    *" \n\t\r\x00\x01\x0b\x0c\x1c\x85\xa0\xa8\xad\u200b\u200c\u200d\u2028\u2581\u3000\ufeff\ufffd",
    *"\u0301\u0323\u0327\u0600\u064e\u0651\u09bc\u09be\u09c7\u09cd\u09d7\u09df\u09e4\u1100\u1161\u11a8\uff9e",
    *"İﬁ½…ﷺ😀𓀀:|'`1২",
    "\U0001d164\u064c",
    *["'s", "'re", "'ll", "ক:", "\r\n", "  ", "<unk>", "[MASK]", "[mask]", "［MASK］", "<s>", "xyz", "##a", "a" * 101],
]
BENGALI = [
    norm.Nmt(),
    norm.NFKC(),
    norm.Replace(Regex(" {2,}"), " "),
    norm.Replace("|", "।"),
    norm.Replace(Regex(r"(?<=[\u0980-\u09ff]):"), "ঃ"),
    norm.Lowercase(),
]
STRIPPING = [norm.Replace("``", '"'), norm.Replace("xyz", "q"), norm.NFKD(), norm.StripAccents()]
CONVERTED = [norm.Strip(left=False), norm.Replace(Regex(" {2,}"), "▁")]
FAST = {
    "bert-cased": ("WordPiece", [norm.BertNormalizer(lowercase=False)], [pre.BertPreTokenizer()], None),
    "bert-uncased": ("WordPiece", [norm.BertNormalizer()], [pre.BertPreTokenizer()], None),
    "words": ("WordPiece", [norm.NFC()], [pre.Whitespace(), pre.Digits(True)], None),
    "bengali": ("Unigram", BENGALI, [pre.Metaspace(), pre.Digits(True), pre.Punctuation()], None),
    "stripping": ("Unigram", STRIPPING, [pre.WhitespaceSplit(), pre.Metaspace()], None),
    "first": ("Unigram", [norm.NFD()], [pre.Metaspace(prepend_scheme="first"), pre.Digits(False)], None),
    "split-first": ("Unigram", [], [pre.WhitespaceSplit(), pre.Metaspace(prepend_scheme="first")], None),
    "converted": ("Unigram", [norm.NFKC(), *CONVERTED], [pre.Metaspace()], None),
    "never": ("Unigram", [], [pre.Metaspace(prepend_scheme="never")], None),
    "bytes": ("BPE", [], [pre.ByteLevel(add_prefix_space=False)], processors.ByteLevel(trim_offsets=True)),
    "prefixed": ("BPE", [], [pre.ByteLevel()], processors.RobertaProcessing(("<s>", 1), ("<s>", 1))),
    "untrimmed": ("BPE", [], [pre.ByteLevel()], None),
    "characters": ("BPE", [], [pre.Metaspace()], None),
}
SLOW = {
    "strip": ("WordPiece", [norm.Strip()], [pre.Whitespace()], None),
    "regex": ("WordPiece", [norm.Replace(Regex(r"a\s+"), "b")], [pre.Whitespace()], None),
    "no-spaces": ("WordPiece", [norm.Replace(" ", "")], [pre.Whitespace()], None),
    "unsplit": ("Unigram", [], [pre.Metaspace(split=False)], None),
    "cut-before-markers": ("BPE", [], [pre.Punctuation(), pre.Metaspace()], None),
}


@cache
def trained(name):
    kind, normalizers, splitters, processor = (FAST | SLOW)[name]
    tokenizer = Tokenizer(models.WordPiece(unk_token="<unk>") if kind == "WordPiece" else getattr(models, kind)())
    tokenizer.normalizer = norm.Sequence(normalizers) if normalizers else None
    tokenizer.pre_tokenizer = pre.Sequence(splitters)
    tokenizer.post_processor = processor
    options = {"Unigram": {"unk_token": "<unk>"}, "BPE": {"initial_alphabet": pre.ByteLevel.alphabet()}}.get(kind, {})
    if name == "untrimmed":
        options = {}  # Bytes that the corpus lacks have no id.
    trainer = getattr(trainers, "BpeTrainer" if kind == "BPE" else f"{kind}Trainer")
    tokenizer.train_from_iterator(
        CORPUS * 3, trainer(vocab_size=400, special_tokens=["<unk>", "<s>"], show_progress=False, **options)
    )
    tokenizer.add_tokens([AddedToken("[MASK]", lstrip=True, normalized=True), AddedToken("noon", single_word=True)])
    return tokenizer


def random_texts(count, *, seed, extra=()):
    rng = random.Random(seed)
    words, traps = " ".join(CORPUS).split(), [*TRAPS, *extra]
    draws = [
        lambda: " ",
        lambda: rng.choice(traps),
        lambda: rng.choice(traps),
        lambda: rng.choice(words),
        lambda: rng.choice(rng.choice(words)),
        lambda: chr(rng.randrange(*rng.choice([(0, 0x400), (0x980, 0xA00), (0, 0xD800), (0xE000, 0x110000)]))),
    ]
    return ["".join(rng.choice(draws)() for _ in range(rng.randrange(12))) for _ in range(count)]


def assert_same_as(reference, encoder, texts):
    """Checks ids, offsets, and a mark before every character but a text's first; then ids with no marks, and few."""
    encodings = [reference.encode(text, add_special_tokens=False) for text in texts]
    marks, expected, byte, token = [], [], 0, 0
    for text, encoding in zip(texts, encodings, strict=True):
        ends, index = [end for _, end in encoding.offsets], 0
        for position, character in enumerate(text):
            while index < len(ends) and ends[index] <= position:
                index += 1
            if position:
                marks.append(byte)
                expected.append(token + index)
            byte += len(character.encode())
        token += len(ends)
    tokens = encoder.tokenize(pa.array(texts), marks=np.array(marks), spans=True)
    for row, (text, encoding) in enumerate(zip(texts, encodings, strict=True)):
        own = slice(*tokens.bounds[row : row + 2])
        assert tokens.ids[own].tolist() == encoding.ids, ascii(text)
        assert list(zip(tokens.starts[own], tokens.ends[own], strict=True)) == encoding.offsets, ascii(text)
    assert tokens.marks.tolist() == expected
    assert encoder.encode(texts).to_pylist() == [encoding.ids for encoding in encodings]
    some = encoder.tokenize(pa.array(texts), marks=np.array(marks[::7]))
    assert some.marks.tolist() == expected[::7] and some.ids.tolist() == tokens.ids.tolist()


def own_ids(name, texts):
    return [trained(name).encode(text, add_special_tokens=False).ids for text in texts]


@pytest.mark.parametrize("name", FAST)
def test_fast_path_equals_the_tokenizer_with_an_empty_and_a_warm_table(name):
    encoder, texts = ld.Encoder(trained(name)), CORPUS + TRAPS + random_texts(2000, seed=0)
    assert encoder.path == f"fast ({FAST[name][0]})"
    assert_same_as(trained(name), encoder, texts)
    assert_same_as(trained(name), encoder, texts[::-3])


@pytest.mark.parametrize("name", SLOW)
def test_other_pipelines_run_through_the_tokenizer(name):
    encoder = ld.Encoder(trained(name))
    assert encoder.path.startswith("tokenizer (")
    assert_same_as(trained(name), encoder, CORPUS + random_texts(200, seed=0))


@pytest.mark.parametrize("token", [AddedToken("long wait"), AddedToken("ferry", rstrip=True)])
def test_added_tokens_may_reach_across_spaces(token):
    tokenizer = Tokenizer.from_str(trained("bytes").to_str())
    tokenizer.add_tokens([token])
    assert_same_as(tokenizer, ld.Encoder(tokenizer), CORPUS)


@pytest.mark.parametrize("name", ["bert-cased", "bengali", "bytes"])
def test_ordinary_words_never_reach_the_tokenizer(name, monkeypatch):
    monkeypatch.setattr(Speller, "_ask", lambda _, word, flags: pytest.fail(word.decode()))
    texts = [*CORPUS[1:], "দু:খ ছ\u09c7\u09beট হ\u09df\u200c  না", "It's 10:45."]
    assert ld.Encoder(trained(name)).encode(texts).to_pylist() == own_ids(name, texts)


@pytest.mark.parametrize("name", ["bengali", "strip"])
def test_every_kind_of_input_gives_int32_lists_and_keeps_nulls(name):
    encoder, texts = ld.Encoder(trained(name)), ["the ferry", None, "", "নদীর ধারে"]
    expected = [None if text is None else own_ids(name, [text])[0] for text in texts]
    arrays = [pa.array(texts, kind) for kind in (pa.string(), pa.large_string(), pa.string_view())]
    chunked = pa.chunked_array([texts[:1], texts[1:]])
    for given in (texts, *arrays, pa.array(["x", *texts])[1:], chunked, arrays[0].dictionary_encode()):
        ids = encoder.encode(given)
        assert ids.type.value_type == pa.int32()
        assert ids.to_pylist() == expected
    assert encoder.encode([]).to_pylist() == encoder.encode(pa.chunked_array([], pa.string())).to_pylist() == []
    assert encoder.encode([None]).to_pylist() == [None]


@pytest.mark.parametrize("texts", ["one text", [1, 2], pa.array([1]), ["\ud800"], None])
def test_what_is_not_a_list_of_strings_is_refused(texts):
    with pytest.raises(ld.LazyDataError, match="list or Arrow array of strings"):
        ld.Encoder(trained("bytes")).encode(texts)


@pytest.mark.parametrize("name", ["bytes", "bengali", "strip"])
@pytest.mark.parametrize("broken", [b"a \xe0\xa6", b"\x80 a", b"\xc0\x80", b"\xed\xa0\x80", b"\xff\xbf\xbf\xbf b"])
def test_broken_utf8_names_its_row(name, broken):
    texts = pa.array([b"fine", b"also fine", b"", broken, b"fine"]).view(pa.string())
    with pytest.raises(RowError, match="UTF-8") as caught:
        ld.Encoder(trained(name)).encode(texts)
    assert caught.value.index == 3


def test_a_text_that_the_tokenizer_refuses_names_its_row():
    tokenizer = Tokenizer(models.Unigram([("▁", -1.0), ("a", -1.0)], None, False))
    tokenizer.pre_tokenizer = pre.Metaspace()
    with pytest.raises(RowError, match="unk") as caught:
        ld.Encoder(tokenizer).encode(["a a", "a b"])
    assert caught.value.index == 1


@pytest.mark.parametrize("name", ["bert-cased", "bengali", "bytes"])
def test_huge_words_and_texts_outgrow_a_small_table(name, monkeypatch):
    monkeypatch.setattr(engine, "TABLE_BYTES", 1 << 14)
    monkeypatch.setattr("lazydata.text.encoder._SLICE_BYTES", 5000)
    texts = [*random_texts(300, seed=2), "ferry" * 14_000, "", "河边" * 5000, " ".join(random_texts(1000, seed=3)), ""]
    encoder = ld.Encoder(trained(name))
    assert_same_as(trained(name), encoder, texts)
    assert encoder._route._table.capacity * 4 == 1 << 14


def test_threads_share_a_table_that_keeps_filling_up(monkeypatch):
    monkeypatch.setattr(engine, "TABLE_BYTES", 1 << 17)
    encoder, chunks = ld.Encoder(trained("bengali")), [random_texts(300, seed=seed) for seed in range(10)]
    encoder.prepare()
    with ThreadPoolExecutor(4) as pool:
        found = [ids.to_pylist() for ids in pool.map(encoder.encode, chunks * 4)]
    assert found == [own_ids("bengali", chunk) for chunk in chunks] * 4


def _encode_into(pipe, encoder):
    pipe.send(encoder.encode(CORPUS + TRAPS).to_pylist())


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_used_encoder_works_in_a_child_process(method):
    encoder = ld.Encoder(trained("bengali"))
    size = len(pickle.dumps(encoder))
    encoder.encode(CORPUS)
    assert len(pickle.dumps(encoder)) == size
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    child = context.Process(target=_encode_into, args=(theirs, encoder))
    child.start()
    theirs.close()
    assert ours.recv() == own_ids("bengali", CORPUS + TRAPS)
    child.join()
