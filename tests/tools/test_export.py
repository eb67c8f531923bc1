import json
import signal
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from typer.testing import CliRunner

import lazydata as ld
from lazydata import export
from lazydata.cli.main import app
from lazydata.export import export_instances, export_tokens
from lazydata.sources.formats.token_store import TokenStore

PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "</s>", "a", "play", "##ing", ".", *"我们喜欢北京。"]
TEXTS = ["我们喜欢北京", "", "a playing 北京.", None, "我们喜欢北京。我们喜欢。喜欢北京。"] * 8


def make_tokenizer(size=0):
    pieces = PIECES + [f"unused{i}" for i in range(size - len(PIECES))]
    tokenizer = Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tokenizer


@pytest.fixture
def recipe(tmp_path):
    make_tokenizer().save(str(tmp_path / "tokenizer.json"))
    pq.write_table(pa.table({"text": TEXTS, "id": [f"r{i}" for i in range(40)]}), tmp_path / "a.parquet", 5)
    task = {"name": "sop", "tokenizer": "tokenizer.json", "max_length": 16, "keep": ["id"]}
    (tmp_path / "r.yaml").write_text(json.dumps({"sources": {"a": {"path": "a.parquet"}}, "task": task, "shuffle": 9}))
    return tmp_path / "r.yaml"


@pytest.fixture
def rows(recipe):
    return ld.source(recipe.parent / "a.parquet")


def command(*arguments):
    return CliRunner().invoke(app, ["export", *map(str, arguments)], catch_exceptions=False).output


def as_rows(batches):
    columns = ({name: v if isinstance(v, list) else v.tolist() for name, v in batch.items()} for batch in batches)
    return [dict(zip(batch, row, strict=True)) for batch in columns for row in zip(*batch.values(), strict=True)]


def test_a_store_holds_the_tokenizers_ids_in_order_for_numpy_and_lazydata(recipe, tmp_path):
    output = command(recipe, tmp_path / "out", "--to", "tokens")
    assert "null_rows" in output and "blank_rows" in output
    expected = [make_tokenizer().encode(text, add_special_tokens=False).ids for text in TEXTS if text]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["tokens_ids.npy", "tokens_idx.npz"]
    ids, index = np.load(tmp_path / "out/tokens_ids.npy", mmap_mode="r"), np.load(tmp_path / "out/tokens_idx.npz")
    assert (ids.dtype, index["lens"].dtype) == (np.uint16, np.int32)
    assert [row.tolist() for row in np.split(ids, index["lens"].cumsum()[:-1])] == expected
    assert [row["input_ids"] for row in as_rows(ld.source(tmp_path / "out").batches(7, epochs=1))] == expected
    store = TokenStore(tmp_path / "out/tokens_ids.npy")
    assert (store.version, store.tokenizer_size) == (1, len(PIECES))
    assert store.tokenizer_fingerprint == ld.load(recipe)._plan.input.task.describe()["tokenizer"]


@pytest.mark.parametrize(("size", "dtype"), [(len(PIECES), np.uint16), (60_000, np.int32)])
def test_characters_inside_words_become_suffix_ids_in_a_type_that_holds_them(rows, tmp_path, size, dtype):
    def words(text):
        return [word for word in ("playing", "我们", "喜欢", "北京") if word in text]

    done = export_tokens(rows, make_tokenizer(size), tmp_path / "zh_ids.npy", words=words)
    we, like, city = ([PIECES.index(a), size + ord(b) - 0x4E00] for a, b in ("我们", "喜欢", "北京"))
    store = TokenStore(done.path)
    assert [store[0].tolist(), store[1].tolist()] == [[*we, *like, *city], [6, 7, 8, *city, 9]]
    assert np.load(done.path).dtype == dtype
    assert (done.rows, done.dropped) == (24, {"null_rows": 8, "blank_rows": 8})


@pytest.mark.parametrize(("to", "out"), [("parquet", "out"), ("tfrecord", "out.tfrecord.gz")])
def test_instances_are_the_loaders_own(recipe, tmp_path, monkeypatch, to, out):
    monkeypatch.setattr(export, "_ROW_GROUP_BYTES", 1000)
    command(recipe, tmp_path / out, "--to", to, "--seed", 3, "--batch-size", 2)
    expected = as_rows(ld.load(recipe).batches(2, seed=3, epochs=1))
    if to == "parquet":
        found = pq.read_table(tmp_path / out / "instances.parquet").to_pylist()
    else:
        found = as_rows(ld.source(tmp_path / out).batches(4, epochs=1))
        for row in expected:  # tf.Example holds only lists, and text as bytes.
            row.update(id=[row["id"].encode()], sentence_order_label=[row["sentence_order_label"]])
    assert expected and found == expected


def test_tasks_with_different_keys_share_a_file_even_if_one_comes_late(rows, tmp_path, monkeypatch):
    tasks = {"sop": ld.SOP(make_tokenizer(), max_length=16), "lm": ld.Causal(make_tokenizer(), max_length=8)}
    stream = ld.mix({name: rows.build(task) for name, task in tasks.items()})
    found = pq.read_table(export_instances(stream, tmp_path / "both", batch_size=4).path).to_pylist()
    assert {(row["task"], row["position_ids"] is None) for row in found} == {("sop", True), ("lm", False)}
    monkeypatch.setattr(export, "_ROW_GROUP_BYTES", 1)
    late = pq.ParquetFile(export_instances(stream, tmp_path / "late", batch_size=4).path)
    assert late.num_row_groups > 2 and late.read().to_pylist() == found


@pytest.mark.parametrize("name", ["tokens_ids.npy", "tokens_idx.npz", "instances.parquet", "instances.tfrecord"])
def test_nothing_is_overwritten(recipe, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(ld.LazyDataError, match=f"{name} exists already"):
        command(recipe, tmp_path, "--to", "tokens" if "tokens" in name else name.split(".")[1])
    assert (tmp_path / name).read_text() == "mine"


def test_a_failed_export_names_the_row_and_leaves_nothing(rows, tmp_path):
    with pytest.raises(ld.LazyDataError, match=r"a\.parquet, row 2"):
        export_tokens(rows, make_tokenizer(), tmp_path / "out", words=lambda text: ["我们"])
    with pytest.raises(ld.LazyDataError, match="nothing to export"):
        export_tokens(rows.filter(lambda row: not row["text"]), make_tokenizer(), tmp_path / "out")
    with pytest.raises(ld.LazyDataError, match="empty"):
        export_instances(rows.filter(lambda row: False).build(ld.SOP(make_tokenizer())), tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{0}/a.parquet/out --to tokens", "cannot write"),
        ("{0}/b.parquet --to tokens", "no name for tokens"),
        ("{0}/b.parquet.gz --to parquet", "no name for parquet"),
        ("memory://out --to parquet", "local path"),
        ("{0}/out --to tokens --words lac", "not known"),
    ],
)
def test_bad_arguments_are_refused(recipe, tmp_path, arguments, message):
    with pytest.raises(ld.LazyDataError, match=message):
        command(recipe, *(part.format(tmp_path) for part in arguments.split()))


@pytest.mark.parametrize(
    ("flags", "message"),
    [("tokens --seed 1", "apply to instances"), ("parquet --words jieba", "applies to --to tokens")],
)
def test_flags_of_another_format_are_a_wrong_command_line(recipe, tmp_path, flags, message):
    result = CliRunner().invoke(app, ["export", str(recipe), str(tmp_path / "out"), "--to", *flags.split()])
    assert result.exit_code == 2 and message in result.output


@pytest.mark.parametrize("to", ["tokens", "parquet"])
def test_a_recipe_needs_a_task(recipe, tmp_path, to):
    recipe.write_text("sources: {a: {path: a.parquet}}")
    with pytest.raises(ld.LazyDataError, match="task"):
        command(recipe, tmp_path / "out", "--to", to)


KILLED = """
import os, pathlib, signal, sys
import lazydata as ld
from lazydata import export

def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)

case = sys.argv[1]
if case == "between renames":
    rename = pathlib.Path.rename
    pathlib.Path.rename = lambda *paths: die(rename(*paths))
if case == "tfrecord":
    export.export_instances(ld.load("r.yaml"), "out", to=case, progress=die)
export.export_tokens(ld.source("a.parquet"), "tokenizer.json", "out", progress=die if case == "tokens" else None)
"""


@pytest.mark.parametrize("case", ["tokens", "between renames", "tfrecord"])
@pytest.mark.slow
def test_a_killed_export_never_looks_complete(rows, tmp_path, case):
    assert subprocess.run([sys.executable, "-c", KILLED, case], cwd=tmp_path, check=False).returncode == -signal.SIGKILL
    out = tmp_path / "out"
    assert list(out.iterdir())
    for what in out, out / "*", out / "tokens_ids.npy", out / "instances.tfrecord":
        with pytest.raises(ld.LazyDataError):
            list(ld.source(what).batches(1, epochs=1))
    if case == "tokens":
        done = export_tokens(rows, make_tokenizer(), out)
        assert len(as_rows(ld.source(out).batches(9, epochs=1))) == done.rows == 24
