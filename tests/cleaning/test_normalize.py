"""`.normalize`, against Python's own."""

import random
import unicodedata

import pyarrow as pa
import pytest

import lazydata as ld
from corpus import take, write_jsonl
from lazydata.text.cleaning.forms import FORMS, normalized
from toy import toy_tokenizer

ACTIVE = [
    character
    for character in map(chr, range(0x30000))
    if unicodedata.combining(character) or unicodedata.decomposition(character)
]


@pytest.mark.parametrize("form", FORMS)
def test_it_gives_what_unicodedata_gives(form):
    rng = random.Random(0)
    related = [*"aeAকডযো\u09bc\u09d7 \u0301\u0323\u0338<가각\u1100\u1161\u11a8😀"]
    texts = [*ACTIVE, *(unicodedata.normalize("NFD", character) for character in ACTIVE), "", None]
    for _ in range(20_000):
        texts.append("".join(rng.choices([*related, *rng.choices(ACTIVE, k=8)], k=6)))
        texts.append(rng.choice(related) + unicodedata.normalize("NFKD", rng.choice(ACTIVE)) + rng.choice(ACTIVE))
    found = normalized(pa.array(["skipped", *texts], pa.large_string())[1:], form).to_pylist()
    assert found == [text and unicodedata.normalize(form, text) for text in texts]


def test_it_changes_one_column_and_takes_running_text(tmp_path):
    rows = ld.source(write_jsonl(tmp_path / "a.jsonl", [{"title": "e\u0301", "text": "e\u0301"}]))
    assert rows.normalize("NFC", text="title").head() == [{"title": "é", "text": "e\u0301"}]
    with pytest.raises(ld.LazyDataError, match="NFKC"):
        rows.normalize("nfc")
    for name, letter in ("composed", "\u09cb"), ("split", "\u09c7\u09be"):
        (tmp_path / f"{name}.txt").write_text(f"ক{letter} ka\n" * 9000, encoding="utf-8")
    task = ld.Causal(toy_tokenizer("bpe"))
    found = take(ld.source(tmp_path / "split.txt").normalize().build(task).batches(8, epochs=1))
    assert found == take(ld.source(tmp_path / "composed.txt").build(task).batches(8, epochs=1))
