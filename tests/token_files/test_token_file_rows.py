"""The rows of token files, and what is refused."""

import gzip
import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import lazydata as ld
import reading
from lazydata.base.rows import BlockSizes
from lazydata.sources.formats.tokens import blocks, indexes, opening
from token_writers import (
    EOS,
    flat,
    random_documents,
    write_datatrove,
    write_llm_c,
    write_megatron,
    write_megatron_index,
    write_olmo,
    write_raw,
)
from toy import toy_tokenizer
from write_fixtures import documents

WRITTEN = Path(__file__).parent / "written"
DOCUMENTS = random_documents(300)


def read(what, block_tokens=2000, **options):
    rows = reading.read(what, sizes=BlockSizes(store_tokens=block_tokens), batch_bytes=3000, **options)
    return [row["input_ids"] for row in rows]


def overwrite(path, offset, value):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(value.tobytes())


@pytest.fixture(scope="module")
def expected():
    return documents(toy_tokenizer("bpe"))


@pytest.mark.parametrize(
    "name",
    [
        "whole_text_document.bin",
        "sentences_text_document.idx",
        "datatrove_00000_tokens.bin",
        "plain_00000_unshuffled.ds",
        "plain_00000_unshuffled.ds.index",
        "part-0-00000.npy",
    ],
)
def test_files_of_the_real_writers_give_their_documents(expected, name):
    assert [row["input_ids"] for row in ld.source(WRITTEN / name)] == expected


def test_the_writers_of_these_tests_agree_with_the_real_ones(tmp_path, expected):
    write_megatron(tmp_path, expected, name="whole_text_document")
    write_megatron(tmp_path, expected, "int32", "sentences_text_document", 40)
    write_datatrove(tmp_path, expected, name="plain_00000_unshuffled").with_suffix(".ds.metadata").unlink()
    for path in tmp_path.iterdir():
        assert path.read_bytes() == (WRITTEN / path.name).read_bytes()


@pytest.mark.parametrize(
    ("write", "options"),
    [
        (write_megatron, {"dtype": "uint16"}),
        (write_megatron, {"dtype": "int32", "sequence_length": 30}),
        (write_megatron, {"dtype": "int64"}),
        (write_datatrove, {"dtype": "uint16"}),
        (write_datatrove, {"dtype": "uint32"}),
        (write_olmo, {"dtype": "uint16"}),
        (write_olmo, {"dtype": "uint32"}),
    ],
)
def test_an_index_gives_a_row_for_each_document(tmp_path, monkeypatch, write, options):
    monkeypatch.setattr(blocks, "_LOOKED_UP_DOCUMENTS", 7)
    monkeypatch.setattr(indexes, "_CSV_CHUNK_BYTES", 500)
    stored = [[], *random_documents(300, end=()), [], [7] * 5000, []]
    path = write(tmp_path, stored, **options)
    assert read(path) == read(path, 1 << 20) == stored
    assert ld.source(path).count() == len(stored)
    assert read(write(tmp_path, [], **options)) == []


def test_sequences_are_documents_where_the_writer_ended_none(tmp_path):
    path = write_megatron(tmp_path, DOCUMENTS)
    write_megatron_index(tmp_path / "a.idx", list(map(len, DOCUMENTS)), [0])
    assert read(path) == DOCUMENTS


@pytest.mark.parametrize(
    ("dtype", "header"),
    [
        ("uint16", (20240520, 1, 0)),
        ("uint32", (20240801, 7, 0)),
        ("uint16", (278895051, 1, 2)),
        ("uint32", (278895051, 1, 4)),
    ],
)
def test_a_header_tells_the_width(tmp_path, dtype, header):
    path = write_llm_c(tmp_path, DOCUMENTS, dtype, header=header)
    assert flat(read(path)) == flat(DOCUMENTS)
    assert read(path, eos_id=EOS) == DOCUMENTS


@pytest.mark.parametrize("dtype", ["<u2", ">i4", "<i8"])
def test_a_real_npy_tells_its_type(tmp_path, dtype):
    path = write_olmo(tmp_path, DOCUMENTS)
    np.save(path, np.array(flat(DOCUMENTS), dtype))
    assert read(path) == DOCUMENTS
    (tmp_path / "a.csv.gz").unlink()
    assert flat(read(path)) == flat(DOCUMENTS)


@pytest.mark.parametrize("array", [np.zeros((3, 4), int), np.zeros(3), np.array([{}])])
def test_an_npy_that_is_no_list_of_ids_is_refused(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(ld.LazyDataError, match="one flat array"):
        read(tmp_path / "a.npy")


@pytest.mark.parametrize("marks", [{}, {"eos_id": 1}, {"bos_id": 2}, {"eos_id": 1, "bos_id": 2}])
@pytest.mark.parametrize("seed", range(6))
def test_rows_end_at_marks_and_at_windows_without_any_whatever_the_blocks(tmp_path, monkeypatch, marks, seed):
    monkeypatch.setattr(blocks, "PIECE_TOKENS", 16)
    monkeypatch.setattr(blocks, "_LOOK_AHEAD_TOKENS", 5)
    rng, rate = np.random.default_rng(seed), [0.02, 0.3][seed % 2]
    ids = rng.choice([1, 2, 9], 4096 + seed // 2, p=[rate, rate, 1 - 2 * rate]).tolist()
    eos, bos = marks.get("eos_id"), marks.get("bos_id")
    cuts = {0} | {at for at in range(1, len(ids)) if ids[at - 1] != ids[at] and (ids[at - 1] == eos or ids[at] == bos)}
    cuts |= {at for at in range(0, len(ids), 16) if cuts.isdisjoint(range(at, at + 16))}
    expected = [ids[start:stop] for start, stop in pairwise([*sorted(cuts), len(ids)])]
    path = write_raw(tmp_path / "train.bin", [ids], "int64")
    assert read(path, 1, dtype="int64", **marks) == read(path, 1 << 20, dtype="int64", **marks) == expected


@pytest.mark.parametrize("name", ["train.bin", "a.npy", "a.ds"])
def test_the_width_is_asked_for_and_never_guessed(tmp_path, name):
    path = write_raw(tmp_path / name, DOCUMENTS, "uint32")
    with pytest.raises(ld.LazyDataError, match="Pass dtype='uint16' or dtype='uint32'"):
        read(path)
    with pytest.raises(ld.LazyDataError, match="ids of 4 bytes are read as 2"):
        read(path, dtype="uint16")
    assert read(path, dtype="uint32", eos_id=EOS) == DOCUMENTS
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ld.LazyDataError, match="no whole number of uint32"):
        read(path, dtype="uint32")


@pytest.mark.parametrize("write", [write_megatron, write_datatrove, write_olmo, write_llm_c])
def test_a_dtype_that_the_file_contradicts_is_refused(tmp_path, write):
    with pytest.raises(ld.LazyDataError, match="dtype='int64' does not fit"):
        read(write(tmp_path, DOCUMENTS), dtype="int64")


@pytest.mark.parametrize("write", [write_megatron, write_datatrove, write_olmo, write_llm_c])
@pytest.mark.parametrize("change", [-4, -1, 4, 0.5])
def test_ids_that_are_cut_or_too_long_are_refused(tmp_path, write, change):
    path = write(tmp_path, DOCUMENTS)
    content = path.read_bytes()
    path.write_bytes((content + bytes(4))[: len(content) // 2 if change == 0.5 else len(content) + change])
    with pytest.raises(ld.LazyDataError, match=rf"{path.name}.*cut short"):
        read(path)


@pytest.mark.parametrize(
    ("write", "name"), [(write_megatron, "a.idx"), (write_datatrove, "a.ds.index"), (write_olmo, "a.csv.gz")]
)
@pytest.mark.parametrize("kept", [0, 20, -8, -3])
def test_a_cut_index_is_named(tmp_path, write, name, kept):
    path = write(tmp_path, DOCUMENTS)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:kept])
    with pytest.raises(ld.LazyDataError, match=name):
        read(path)


@pytest.mark.parametrize(
    ("offset", "value", "message"),
    [
        (17, np.uint8(7), "whole numbers"),
        (34 + 4 * 150, np.int32(3), "disagree"),
        (34 + 4 * 300 + 8 * 150, np.int64(2**40), "disagree"),
        (34 + 12 * 300 + 8 * 150, np.int64(-1), "cannot be theirs"),
        (34 + 12 * 300, np.int64(1), "cannot be theirs"),
        (34 + 12 * 300 + 8 * 300, np.int64(299), "cover 299 of its 300"),
        (34 + 20 * 300 + 8, np.ones(300, np.int8), "multimodal"),
    ],
)
def test_a_megatron_index_that_does_not_fit_is_refused(tmp_path, offset, value, message):
    path = write_megatron(tmp_path, DOCUMENTS)
    overwrite(tmp_path / "a.idx", offset, value)
    with pytest.raises(ld.LazyDataError, match=f"a.idx.*{message}"):
        read(path)


def test_a_bad_bound_is_refused_or_costs_its_block(tmp_path):
    path = write_datatrove(tmp_path, DOCUMENTS)
    overwrite(tmp_path / "a.ds.index", 8 * 150, np.int64(3))
    with pytest.raises(ld.LazyDataError, match=r"a.ds.index.*out of order"):
        read(path)
    kept = read(path, on_error="skip")
    assert 250 < len(kept) < 300 and all(row in DOCUMENTS for row in kept)


@pytest.mark.parametrize("lines", ["start,end\n0,4\n", "0,2\n3,4\n", "4\n", "0,\n"])
def test_a_csv_that_is_no_list_of_bounds_is_refused(tmp_path, lines):
    path = write_olmo(tmp_path, [[6, 7, 8, 9]])
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(lines.encode()))
    with pytest.raises(ld.LazyDataError, match=r"a.csv.gz"):
        read(path)


def test_lists_of_bounds_that_are_too_large_give_way_to_marks(tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "_MOST_CSV_BYTES", 100)
    path = write_olmo(tmp_path, DOCUMENTS)
    with pytest.raises(ld.LazyDataError, match="eos_id="):
        read(path)
    assert read(path, eos_id=EOS, dtype="uint32") == DOCUMENTS


def test_datatroves_index_or_metadata_alone_tells_the_width(tmp_path):
    for gone in ".ds.metadata", ".ds.index":
        path = write_datatrove(tmp_path, DOCUMENTS, "uint32")
        path.with_suffix(gone).unlink()
        assert flat(read(path)) == flat(DOCUMENTS)


def test_a_loss_mask_that_excludes_tokens_is_refused(expected):
    path = WRITTEN / "masked_00000_unshuffled.ds"
    with pytest.raises(ld.LazyDataError, match=r"ds.loss excludes token 0 .* ignore_loss_mask=True"):
        read(path, on_error="skip")
    assert read(path, ignore_loss_mask=True) == expected


@pytest.mark.parametrize("marks", [{}, {"eos_id": EOS, "dtype": "uint32"}])
def test_a_loss_mask_is_checked_to_its_end(tmp_path, marks):
    stored = random_documents(600)
    write_olmo(tmp_path, stored, name="token_ids_part_0000")
    mask, path = np.ones(len(flat(stored)), bool), tmp_path / "labels_mask_part_0000.npy"
    mask.tofile(path)
    assert read(tmp_path, **marks) == read(tmp_path / "*.npy", **marks) == stored
    overwrite(path, len(mask) - 1, np.False_)
    with pytest.raises(ld.LazyDataError, match=f"excludes token {len(mask) - 1:,}"):
        read(tmp_path, **marks)
    mask[:-1].tofile(path)
    with pytest.raises(ld.LazyDataError, match="loss mask has"):
        read(tmp_path, **marks)


def test_a_token_file_in_an_archive_is_refused(tmp_path):
    (folder := tmp_path / "in").mkdir()
    write_megatron(folder, DOCUMENTS)
    with pytest.raises(ld.LazyDataError, match="unpack"):
        read(shutil.make_archive(tmp_path / "a", "tar", folder), format="bin")


@pytest.mark.parametrize(
    "option", [{"dtype": "float32"}, {"dtype": np.uint16}, {"eos_id": -1}, {"ignore_loss_mask": 1}]
)
def test_bad_options_are_refused_at_once(option):
    with pytest.raises(ld.LazyDataError, match=f"{next(iter(option))}=.* is not usable"):
        ld.source("a.bin", **option)
