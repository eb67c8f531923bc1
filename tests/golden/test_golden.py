"""Pins the order and a stored state. A change here breaks users' checkpoints: it needs a new order version."""

import hashlib
import json
from pathlib import Path

import pytest

import lazydata as ld
from corpus import ids, take, write_rows
from toy import toy_tokenizer

STATE = Path(__file__).with_name("golden_state_v1.json")


def digest(batches):
    return hashlib.sha256(json.dumps(batches, sort_keys=True).encode()).hexdigest()[:16]


def sop_loader(folder):
    """Plain JSON Lines, because the size of a file is in the state and other formats' sizes vary with their writer."""
    wiki = ld.source(write_rows(folder / "wiki", [30, 50], format="jsonl", documents=True))
    web = ld.source(write_rows(folder / "web", [5] * 32, first=100, format="jsonl", documents=True))
    mixed = ld.mix({"wiki": wiki, "web": web}, weights={"wiki": 0.23, "web": 0.77})
    return mixed.build(ld.SOP(toy_tokenizer("unigram"), max_length=64)).shuffle(300).batches(16, order=1, seed=7)


@pytest.mark.parametrize(
    ("sizes", "group", "expected"),
    [([2000, 3000], 100, "7db1e930c2edba1a"), ([4000], 1500, "302f673429efee5c"), ([100] * 40, 30, "e8f0c454dfc2be30")],
    ids=["blocks", "row ranges", "files"],
)
def test_the_order_of_rows(tmp_path, sizes, group, expected):
    stream = ld.source(write_rows(tmp_path, sizes, group=group)).shuffle(500)
    assert digest(ids(stream.batches(64, order=1, epochs=2, seed=1))) == expected


def test_the_rows_held_out(tmp_path):
    _, held_out = ld.source(write_rows(tmp_path, [100])).holdout(0.1, key="id")
    assert ids(held_out.batches(100, order=1, epochs=1)) == [4, 10, 19, 20, 21, 52, 63, 68]


def test_masked_pairs_and_a_stored_state(tmp_path):
    batches = take(sop_loader(tmp_path), 200)
    assert digest(batches) == "3441e9acb717918f"
    resumed = sop_loader(tmp_path)
    resumed.load_state_dict(json.loads(STATE.read_text()))
    assert take(resumed, 47) == batches[153:]
