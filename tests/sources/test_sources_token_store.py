import pickle
from pathlib import Path

import numpy as np
import pytest

import lazydata as ld
from lazydata.base.rows import BlockSizes
from lazydata.sources.base.session import Session
from lazydata.sources.formats import token_store
from lazydata.sources.formats.token_store import TokenStore
from lazydata.sources.source import make_source


def write(folder, rows, name="a", dtype=np.uint16, save=np.savez, **extra):
    """A store as ERNIE-Health's preprocessing writes it."""
    np.save(folder / f"{name}_ids.npy", np.array([i for row in rows for i in row], dtype))
    save(folder / f"{name}_idx.npz", **{"lens": np.array([len(row) for row in rows], np.int32), **extra})
    return folder / f"{name}_ids.npy"


def read(what, sizes=BlockSizes(), **options):
    session = Session(block_sizes=sizes)
    session.batch_bytes = 2000
    try:
        reader = make_source(what, **options).open(session, None)
        return [
            row
            for file in range(reader.file_count)
            for block in range(len(reader.blocks(file)))
            for batch in reader.read(file, block, slice(0, None, 1))
            for row in batch["input_ids"].to_pylist()
        ]
    finally:
        session.close()


def random_rows(count):
    rng = np.random.default_rng(count)
    return [rng.integers(0, 65535, length).tolist() for length in rng.integers(0, 12, count)]


@pytest.mark.parametrize("count", [0, 1, 256, 1300])
@pytest.mark.parametrize(("dtype", "save"), [("<u2", np.savez), (">i4", np.savez_compressed), ("<i8", np.savez)])
def test_rows_come_as_stored(tmp_path, monkeypatch, count, dtype, save):
    monkeypatch.setattr(token_store, "_SCAN_ROWS", 512)
    rows = random_rows(count)
    path = write(tmp_path, rows, dtype=dtype, save=save)
    assert read(path, BlockSizes(store_tokens=2000)) == rows
    assert read(path, BlockSizes(store_tokens=300, store_group_rows=24)) == rows
    store = pickle.loads(pickle.dumps(TokenStore(path)))
    assert (len(store), store.version, store.tokenizer_size) == (count, 0, None)
    assert [store[i].tolist() for i in range(-count, count, 37)] == (rows + rows)[::37]
    for outside in count, -count - 1:
        with pytest.raises(IndexError):
            store[outside]


def test_folders_and_globs_pair_the_files_in_sorted_order(tmp_path, caplog):
    write(tmp_path, [[3], [4, 5]], "b")
    write(tmp_path, [[1, 2]], "a", np.int32)
    assert read(tmp_path) == read(tmp_path / "*") == read(tmp_path, format="tokens") == [[1, 2], [3], [4, 5]]
    assert not caplog.records


@pytest.mark.parametrize(("gone", "message"), [("b_idx.npz", "b_idx.npz is missing"), ("b_ids.npy", "without 'b_ids")])
def test_a_missing_partner_is_named(tmp_path, gone, message):
    write(tmp_path, [[1]], "a")
    write(tmp_path, [[2]], "b")
    (tmp_path / gone).unlink()
    with pytest.raises(ld.LazyDataError, match=message):
        read(tmp_path)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"lens": [2, 2]}, "add up to 4, but .* holds 3"),
        ({"lens": [4, -1]}, "row 1 the length -1"),
        ({"lens": [1.5, 1.5]}, "whole numbers"),
        ({"lens": [[1, 2]]}, "flat list"),
        ({"format_version": 2}, "version 2.*upgrade"),
        ({"format_version": "one"}, "format_version"),
    ],
)
def test_a_bad_index_is_refused(tmp_path, extra, message):
    with pytest.raises(ld.LazyDataError, match=message):
        read(write(tmp_path, [[1], [2, 3]], **extra))


@pytest.mark.parametrize("name", ["a_ids.npy", "a_idx.npz"])
@pytest.mark.parametrize("kept", [0, 20, -2])
def test_a_cut_file_is_named(tmp_path, name, kept):
    write(tmp_path, [[1], [2, 3]])
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:kept])
    with pytest.raises(ld.LazyDataError, match=f"cannot read .*{name}"):
        read(tmp_path)


class Toucher:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("where", ["ids", "lens", "compressed lens", "tokenizer_size"])
def test_object_arrays_are_never_unpickled(tmp_path, where):
    objects = np.array([Toucher(tmp_path / "touched")])
    save = np.savez_compressed if "compressed" in where else np.savez
    path = write(tmp_path, [[1]], save=save, **{where.split()[-1]: objects})
    if where == "ids":
        np.save(path, objects)
    with pytest.raises(ld.LazyDataError, match="Python objects"):
        read(path)
    assert not (tmp_path / "touched").exists()


def test_a_remote_store_is_refused_with_a_remedy(tmp_path):
    import fsspec

    memory = fsspec.filesystem("memory")
    memory.put(str(write(tmp_path, [[1]])), "/stores/a_ids.npy")
    with pytest.raises(ld.LazyDataError, match="download its two files"):
        read("memory://stores/a_ids.npy")
    memory.rm("/stores", recursive=True)
