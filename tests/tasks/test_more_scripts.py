"""Words in scripts without spaces, and Bengali's other full stops, as MLM and SOP see them."""

import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

import lazydata as ld
from lazydata.order.versions import ORDERS
from lazydata.text.vocabulary import WORD_START
from toy import SPECIALS, toy_tokenizer

PHRASES = {
    "Thai": "แม่น้ำไหลผ่านหมู่บ้านเล็กในฤดูฝน",
    "Lao": "ແມ່ນ້ຳໄຫຼຜ່ານບ້ານນ້ອຍໃນລະດູຝົນ",
    "Khmer": "ទន្លេហូរកាត់ភូមិតូចនៅរដូវវស្សា",
    "Myanmar": "မြစ်သည်ရွာငယ်ကိုဖြတ်၍စီးဆင်းသည်",
    "Tibetan": "གཙང་པོ་གྲོང་ཚོ་ཆུང་ངུ་བརྒྱུད་ནས་འབབ",
    "Javanese": "ꦏꦭꦶꦩꦶꦭꦶꦭꦶꦮꦠ꧀ꦢꦺꦱꦕꦶꦭꦶꦏ꧀",
    "Balinese": "ᬢᬸᬓᬤᬫᭂᬫ᭄ᬩᬄᬭᬶᬂᬤᬾᬲᬘᭂᬦᬶᬓ᭄",
    "Tai Tham": "ᨶᩣᩴᨾᩯᨷᩣᨶᨶᩬᨿᨶᩱᩁᨯᩪᨺᩫᨶ",
    "Yi": "ꆈꌠꁱꂷꆈꌠꉙꆀꃅꄷꊿꂷꏦ",
    "Han": "河水流过一个很小的村庄𠀀𠀁𠀂𠀃𠀄",
}
BENGALI = "প্রতিষ্ঠানগুলোতেই গবেষণাগারটিকে দেখলেন"
KINDS = ["wordpiece", "unigram", "fallback", "bytes"]


def tokenizer_of(kind):
    """Each character is a token, or else each byte."""
    if kind == "bytes":
        return toy_tokenizer("bpe")
    letters = sorted(set("".join(PHRASES.values()) + BENGALI + "৷|।a") - {" "})
    pieces = {
        "wordpiece": letters + ["##" + letter for letter in letters],
        "unigram": ["▁", *letters],
        "fallback": ["▁", *(f"<0x{byte:02X}>" for byte in range(256))],
    }[kind]
    ids = {piece: number for number, piece in enumerate([*SPECIALS.values(), *pieces])}
    if kind == "wordpiece":
        backend = Tokenizer(models.WordPiece(ids, unk_token="[UNK]"))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    else:
        backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in ids], 1, kind == "fallback"))
        backend.normalizer, backend.pre_tokenizer = normalizers.Strip(), pre_tokenizers.Metaspace()
    return backend


def built(task, texts, order=3):
    keys = np.arange(len(texts), dtype=np.uint64)
    return task._in_order(ORDERS[order]).build(pa.record_batch({"text": texts}), keys, Counter())[0]


def word_lengths(task, text, order=3):
    flags = built(task, [f"{text}। {text}।"], order)["token_flags"].flatten().to_numpy()
    return np.diff(np.flatnonzero(flags & WORD_START)).tolist()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("task_class", [ld.MLM, ld.SOP])
def test_no_script_without_spaces_is_masked_by_the_phrase(kind, task_class):
    task = task_class(tokenizer_of(kind))
    # A word has at most two letters of three bytes each, a danda, and a separator.
    assert {
        script: longest for script, text in PHRASES.items() if (longest := max(word_lengths(task, text))) > 10
    } == {}
    assert max(word_lengths(task, PHRASES["Thai"], order=2)) >= len(PHRASES["Thai"])
    assert word_lengths(task, BENGALI) == word_lengths(task, BENGALI, order=2)


@pytest.mark.parametrize(("kind", "expected"), [("wordpiece", [2, 1, 2]), ("bytes", [6, 3, 6])])
def test_a_letter_keeps_its_bytes_and_its_vowel_sign(kind, expected):
    flags = built(ld.MLM(tokenizer_of(kind)), ["มู" + "น" + "น้" + "น"])["token_flags"].flatten().to_numpy()
    assert np.diff(np.flatnonzero(flags & WORD_START)).tolist() == expected


@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-multilingual-cased", "FacebookAI/xlm-roberta-base", "FacebookAI/roberta-base"]
)
@pytest.mark.slow
def test_real_tokenizers_give_short_words(pretrained, name):
    task = ld.MLM(pretrained(name))
    assert max(max(word_lengths(task, text * 2), default=0) for text in PHRASES.values()) <= 10
    assert word_lengths(task, BENGALI) == word_lengths(task, BENGALI, order=2)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mark", ["৷", "|"])
def test_a_stand_in_for_the_danda_gives_pairs_and_does_not_betray_their_order(kind, mark):
    rng, tokenizer = random.Random(0), tokenizer_of(kind)
    texts = [f"{mark} ".join(" ".join(rng.sample(BENGALI.split(), 3)) for _ in range(2)) for _ in range(8)]
    task = ld.SOP(tokenizer)
    assert len(built(task, texts, order=2)) == 0
    # The second sentence has no full stop, so the first must lose its own.
    last_token = ld.Encoder(tokenizer).encode([f"দেখলেন{mark}"])[0].as_py()[-1]
    pairs = built(task, texts)["input_ids"].to_pylist()
    assert len(pairs) == len(texts)
    assert not any(ids[place - 1] == last_token for ids in pairs for place in np.flatnonzero(np.equal(ids, 3)))
