"""Which token files a path gives, and finding the files beside them wherever they are kept."""

import json
from contextlib import closing

import fsspec
import numpy as np
import pytest

import lazydata as ld
import reading
from lazydata.base.rows import BlockSizes
from lazydata.sources.base.session import Session
from lazydata.sources.source import is_hub_repo, make_source
from standin_hub import StandinHub
from token_writers import flat, random_documents, write_datatrove, write_llm_c, write_megatron, write_olmo, write_raw

FIRST, SECOND = random_documents(20, seed=1), random_documents(20, seed=2)
WRITERS = [write_megatron, write_datatrove, write_olmo]


def read(what, **options):
    return [row["input_ids"] for row in reading.read(what, **options)]


def names(what, release=None, **options):
    source = make_source(what, **options)
    return [file.name for file in (source.as_released(release) if release else source).files]


@pytest.mark.parametrize("write", WRITERS)
def test_a_folder_a_glob_and_a_list_give_each_file_once(tmp_path, caplog, write):
    paths = [write(tmp_path, SECOND, name="b"), write(tmp_path, FIRST, name="a")]
    (tmp_path / "all.ds.metadata").write_text("toy|2\n1\n1 T")
    for what in tmp_path, tmp_path / "*", tmp_path / f"*{paths[0].suffix}", paths, list(tmp_path.iterdir()):
        assert read(what) == FIRST + SECOND
        assert make_source(what).describe() == make_source(paths).describe()
    assert read(tmp_path, format=paths[0].suffix[1:]) == FIRST + SECOND
    assert not caplog.records


def test_an_index_without_its_ids_is_named(tmp_path):
    write_megatron(tmp_path, FIRST)
    write_megatron(tmp_path, SECOND, name="b").unlink()
    for what in tmp_path, tmp_path / "*", tmp_path / "b.idx":
        with pytest.raises(ld.LazyDataError, match=r"'b.idx' without 'b.bin'"):
            read(what)


def test_names_tell_the_split(tmp_path):
    write_llm_c(tmp_path, FIRST, name="fineweb_train_000001")
    write_llm_c(tmp_path, SECOND, name="fineweb_val_000000")
    (tmp_path / "fineweb_val_000000.bos.idx").write_bytes(bytes(8))
    (tmp_path / "meta.pkl").write_bytes(b"x")
    assert (flat(read(tmp_path)), flat(read(tmp_path, split="validation"))) == (flat(FIRST), flat(SECOND))


def test_another_extension_needs_the_format(tmp_path):
    write_raw(tmp_path / "a.tok", FIRST)
    assert flat(read(tmp_path, format="bin", dtype="uint16")) == flat(FIRST)
    assert not is_hub_repo("data/train.bin") and not is_hub_repo("data/a.idx")


def test_megatrons_cached_arrays_are_no_data(tmp_path):
    write_megatron(tmp_path, FIRST)
    np.save(tmp_path / "a_train_indexmap_doc_idx.npy", np.arange(9))
    assert read(tmp_path) == FIRST


@pytest.mark.parametrize("release", [None, 1, 2])
def test_unrelated_binary_files_leave_a_folder_of_text_as_it_was(tmp_path, release):
    (tmp_path / "corpus.txt").write_text("Some text.\n")
    for name in "pytorch_model.bin", "training_args.bin", "train.npy", "embeddings.npy", "faiss.idx":
        (tmp_path / name).write_bytes(bytes(1000))
    assert names(tmp_path, release) == ["corpus.txt"]
    assert reading.read(tmp_path) == [{"text": "Some text."}]


def test_token_files_that_outweigh_other_data_are_a_question_for_new_runs_only(tmp_path):
    reading.write(tmp_path / "stats.jsonl", [{"text": "a"}])
    write_megatron(tmp_path, FIRST)
    with pytest.raises(ld.LazyDataError, match="format='bin'"):
        read(tmp_path)
    assert read(tmp_path, format="bin") == FIRST
    assert names(tmp_path, 1) == names(tmp_path, 2) == names(tmp_path, format="jsonl") == ["stats.jsonl"]
    assert "is_refused" not in make_source(tmp_path).as_released(2).describe()


def test_stored_runs_keep_the_table_beside_an_array_and_may_gain_token_files(tmp_path):
    write_olmo(tmp_path, FIRST)
    assert names(tmp_path, 1) == names(tmp_path, 2) == names(tmp_path, format="csv") == ["a.csv.gz"]
    (folder := tmp_path / "added").mkdir()
    write_megatron(folder, FIRST)
    assert names(folder, 1) == names(folder, 2) == ["a.bin"]


@pytest.mark.parametrize("write", WRITERS)
def test_a_store_is_read_as_a_disk_is(tmp_path, write):
    paths = [write(tmp_path, [document], name=f"{number:02}") for number, document in enumerate(FIRST)]
    memory, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    memory.put(str(tmp_path), url, recursive=True)
    try:
        assert read(url) == read(f"{url}/*{paths[0].suffix}") == FIRST
        assert read(f"{url}/{paths[3].name}") == [FIRST[3]]
    finally:
        memory.rm(url, recursive=True)


@pytest.mark.parametrize("write", [*WRITERS, write_llm_c])
def test_a_url_finds_its_index_and_a_block_fetches_little_more_than_itself(tmp_path, write):
    stored = random_documents(3000, longest=1000)
    path = write(tmp_path, stored, name="a b")
    with StandinHub() as hub, closing(Session(block_sizes=BlockSizes(store_tokens=1 << 16))) as session:
        hub.files |= {f"/files/{file.name}": (file, False) for file in tmp_path.iterdir()}
        source = make_source(f"{hub.url}/files/a%20b{path.suffix}")
        assert source.describe() == make_source(path).describe()
        reader = source.open(session, None)
        assert list(reader.read(0, 5, reading.ALL))
        assert hub.data_bytes_sent < path.stat().st_size / 6
        assert flat(row["input_ids"] for row in reading.rows_of(reader)) == flat(stored)
        assert hub.data_bytes_sent < 1.2 * path.stat().st_size


@pytest.mark.slow
def test_paths_on_the_hub(tmp_path):
    (folder := tmp_path / "data").mkdir()
    write_megatron(folder, FIRST)
    script = """
        import json
        import lazydata as ld

        places = "data", "data/*.bin", "data/a.idx"
        print(json.dumps([[row["input_ids"] for row in ld.source(f"hf://datasets/a/b/{at}")] for at in places]))
    """
    with StandinHub() as hub:
        hub.add_repo("a/b", tmp_path)
        assert json.loads(hub.run(script)) == [FIRST] * 3


def test_a_folder_with_two_indexed_formats_asks_which(tmp_path):
    write_megatron(tmp_path, [[7, 8]])
    write_datatrove(tmp_path, [[9]], name="b")
    with pytest.raises(ld.LazyDataError, match="choose one with format="):
        ld.source(tmp_path).head()
    assert ld.source(tmp_path, format="ds").head() == [{"input_ids": [9]}]
