import json
import logging
import shutil
import threading
import traceback
from contextlib import closing

import psutil
import pytest
from torch.utils.data import DataLoader

import lazydata as ld
from lazydata.sources.base.session import Session
from lazydata.sources.source import make_source
from reading import ALL, ROWS, read, rows_of, write
from seaweed import BUCKET, KEY, SECRET, Seaweed, isolate_client

pytestmark = pytest.mark.xdist_group("s3")


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    pytest.importorskip("s3fs")
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS is missing; put its `weed` on the PATH")
    with pytest.MonkeyPatch.context() as patch:
        isolate_client(patch)
        with Seaweed(tmp_path_factory.mktemp("seaweed")) as server:
            yield server


@pytest.fixture
def put(s3, tmp_path):
    """Writes rows to an object of this test's own, and gives its URL."""
    return lambda name, rows=ROWS: s3.put(
        f"{tmp_path.name}/{name}", write(tmp_path / name.replace("/", "-"), rows).read_bytes()
    )


def test_files_globs_and_folders_read_like_local_ones(s3, put, tmp_path):
    first = put("a b.parquet", ROWS[:200])
    put("more/b.jsonl", ROWS[200:300])
    put("more/c.json.gz", ROWS[300:])
    folder = s3.put(f"{tmp_path.name}/_SUCCESS", b"").removesuffix("/_SUCCESS")
    for what, rows in {
        first: ROWS[:200],
        folder: ROWS,
        f"{folder}/": ROWS,
        f"{folder}/*.parquet": ROWS[:200],
        f"{folder}/*/*.json*": ROWS[200:],
        f"{folder}/**/*.gz": ROWS[300:],
    }.items():
        assert read(what, storage_options=s3.options) == rows


def test_the_server_listens_on_loopback_only(s3):
    assert {connection.laddr.ip for connection in psutil.Process(s3.pid).net_connections()} == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        (f"{BUCKET}/nothing.parquet", {}, "does not exist"),
        ("no-such-bucket/a.parquet", {}, "does not exist"),
        (f"{BUCKET}/nothing/*.parquet", {}, "no file matches"),
        (f"{BUCKET}/*.parquet", {"secret": SECRET + "-old"}, "403.*check the credentials"),
        (f"{BUCKET}/ready", {"key": KEY + "-old"}, "403.*check the credentials"),
        (f"{BUCKET}/ready", {"secrett": SECRET}, "names and values in storage_options"),
    ],
)
def test_missing_and_forbidden_fail_at_once_and_tell_no_secret(s3, caplog, path, options, message):
    with pytest.raises(ld.LazyDataError, match=message) as caught:
        read(f"s3://{path}", storage_options=s3.options | options)
    told = "".join(traceback.format_exception(caught.value)) + caplog.text
    assert SECRET not in told and KEY not in told and "retrying" not in told


def test_secrets_are_in_no_state_repr_or_log(s3, put, caplog):
    caplog.set_level(logging.INFO)
    url = put("a.parquet")
    stream, source = ld.source(url, storage_options=s3.options), make_source(url, storage_options=s3.options)
    with closing(stream.batches(10)) as loader:
        assert next(iter(loader))["id"].tolist() == list(range(10))
        told = json.dumps(loader.state_dict()) + repr([stream, loader, loader.stats(), source.files, vars(source)])
    assert SECRET not in told + caplog.text and KEY not in told + caplog.text
    with pytest.raises(ld.LazyDataError, match="pass a dict") as caught:
        ld.source(url, storage_options=SECRET)
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize("rows", [ROWS[::-1], ROWS[:1], None], ids=["same size", "shorter", "removed"])
def test_a_changed_object_is_an_error(s3, put, tmp_path, rows):
    source = make_source(put("a.jsonl"), storage_options=s3.options)
    source.describe()
    put("a.jsonl", rows) if rows else s3.delete(f"{tmp_path.name}/a.jsonl")
    with closing(Session()) as session, pytest.raises(ld.LazyDataError, match="changed" if rows else "does not exist"):
        rows_of(source.open(session, None))


def test_the_disk_cache_serves_only_the_version_that_it_holds(s3, put, tmp_path):
    url, fetched = put("a.jsonl"), []
    for rows in ROWS, ROWS, ROWS[::-1]:
        put("a.jsonl", rows)
        with closing(Session()) as session:
            source = make_source(url, storage_options=s3.options, cache=tmp_path / "cache")
            assert rows_of(source.open(session, None)) == rows
        fetched.append(session.counts["bytes_fetched"] > 0)
    assert fetched == [True, False, True]


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_workers_read_after_the_parent_has(s3, put, start_method):
    stream = ld.source(put("a.parquet"), columns=["id"], storage_options=s3.options)

    def ids(batches):
        return [id for batch in batches for id in batch["id"].tolist()]

    alone = ids(stream.batches(50, epochs=1, lanes=2))
    loader = stream.batches(50, epochs=1, lanes=2)
    assert ids(DataLoader(loader, batch_size=None, num_workers=2, multiprocessing_context=start_method)) == alone
    assert sorted(alone) == list(range(len(ROWS)))
    assert ids(stream.batches(50, epochs=1, lanes=2)) == alone


def test_an_outage_is_waited_out_within_patience(s3, put, caplog):
    url = put("a.parquet")
    with closing(Session()) as session, closing(Session()) as hasty:
        reader = make_source(url, storage_options=s3.options).open(session, None)
        impatient = make_source(url, storage_options=s3.options, patience=0.3).open(hasty, None)
        reader.blocks(0)
        s3.kill()
        restart = threading.Timer(1, s3.start)
        try:
            with pytest.raises(ld.LazyDataError, match="resume"):
                impatient.blocks(0)
        finally:
            restart.start()
        caplog.clear()
        assert [row for batch in reader.read(0, 1, ALL) for row in batch.to_pylist()] == ROWS[100:200]
        restart.join()
    assert session.counts["retries"] > 0
    assert caplog.text.count("retrying") == 1
