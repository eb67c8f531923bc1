"""Bad networks, through whole loaders."""

import gc
import json
import logging
import os
import random
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lazydata as ld
from corpus import ids, plain, stored, take, write_rows
from lazydata.sources.base.session import THREAD_NAME
from lazydata.sources.transport import http
from standin_hub import Fault, StandinHub
from test_sources_remote import in_turn, until

pytestmark = pytest.mark.slow

ROWS, GROUP = 1200, 50


@pytest.fixture
def hub():
    with StandinHub() as server:
        yield server


def write_noise(path, rows=ROWS, group=GROUP, seed=0):
    """Every seed gives a file of one size. Half of it is the column `other`."""
    rng = random.Random(seed)
    columns = {name: [rng.randbytes(1000).hex() for _ in range(rows)] for name in ("text", "other")}
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    pq.write_table(pa.table({"id": range(rows), **columns}), path, row_group_size=group, **options)
    return path


@pytest.fixture
def path(tmp_path):
    return write_noise(tmp_path / "a.parquet")


def loader_of(what, *, shuffle=True, threads=None, **options):
    stream = ld.source(what, columns=["id", "text"], **options)
    loader = (stream.shuffle(20) if shuffle else stream).batches(10, epochs=1, threads=threads)
    loader.state_dict()  # Lists the files.
    return loader


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("format", ["parquet", "jsonl.gz"])
def test_random_faults_of_every_kind_leave_the_stream_as_it_is(hub, tmp_path, format):
    folder = write_rows(tmp_path, [100] * 36, format=format)
    rng = random.Random(0)
    page = Fault(status=200, headers={"Content-Type": "text/html"})
    faults = [Fault(cut=True), Fault(drop=True), Fault(status=502), Fault(status=408), Fault(ignore_range=True), page]
    urls = [hub.add_file(file, redirect=True) for file in sorted(tmp_path.iterdir())]
    expected = take(loader_of(urls))
    loader = loader_of(urls)
    hub.hook = lambda request: rng.choice(faults) if rng.random() < 0.2 else None
    assert take(loader) == expected
    assert sorted(ids(expected)) == sorted(ids(loader_of(folder)))
    assert {502, 408} & {request.status for request in hub.log}


def test_a_cut_body_three_502s_and_a_failed_open_change_nothing(hub, path):
    hub.hook = in_turn(Fault(status=503), None, None, Fault(drop=True), None, Fault(cut=True), *[Fault(status=502)] * 3)
    assert take(loader_of(hub.add_file(path, redirect=True))) == take(loader_of(path))
    assert [request.status for request in hub.log].count(502) == 3


def test_an_outage_is_one_log_line_for_all_threads(hub, path, caplog):
    loader, failed = loader_of(hub.add_file(path), threads=8), []

    def outage(request):
        if len(hub.requests()) > 2 and (not failed or time.monotonic() < failed[0][0] + 1):
            failed.append((time.monotonic(), request.range))
            return Fault(drop=True)
        return None

    hub.hook = outage
    assert take(loader) == take(loader_of(path))
    assert len({asked for _, asked in failed}) > 4
    assert len(warnings_in(caplog)) == 1


def test_separate_incidents_get_a_line_each(hub, tmp_path, caplog):
    url = hub.add_file(write_noise(tmp_path / "a.parquet", 100, 100))
    loader = loader_of(url, shuffle=False)
    hub.hook = in_turn(Fault(status=500), None, Fault(status=504))
    take(loader)
    assert warnings_in(caplog) == [f"{url}: HTTP {status}; retrying" for status in (500, 504)]


@pytest.mark.parametrize("fault", [Fault(delay=200), Fault(trickle=0.2)])
def test_a_stalled_request_is_made_again(hub, path, monkeypatch, fault):
    monkeypatch.setattr(http, "STALL_SECONDS", 1.0)
    loader = loader_of(hub.add_file(path), shuffle=False)
    hub.log.clear()
    hub.hook = in_turn(fault)
    assert take(loader) == take(loader_of(path, shuffle=False))
    assert hub.log[0].range in [request.range for request in hub.log[1:]]


@pytest.mark.parametrize("status", [503, 401, 403, 404])
def test_a_lasting_failure_is_an_error_and_the_state_resumes(hub, path, status):
    url = hub.add_file(path, redirect=True)
    loader, seen = loader_of(url, shuffle=False, patience=0.3 if status in (503, 403) else 600), []
    size = path.stat().st_size

    def spoil(request):
        start = int((request.range or "bytes=0-").removeprefix("bytes=").split("-")[0])
        return Fault(status=status) if 0.6 * size < start < 0.9 * size else None

    hub.hook = spoil
    remedy = {503: "patience=0.3", 401: "token=", 403: "patience=0.3", 404: "still at this address"}[status]
    with pytest.raises(ld.LazyDataError, match=rf"a\.parquet: HTTP {status}.*{remedy}") as caught:
        seen.extend(map(plain, loader))
    state = stored(loader.state_dict())
    hub.hook = lambda request: None
    resumed = loader_of(url, shuffle=False)
    resumed.load_state_dict(state)
    assert seen
    assert seen + take(resumed) == take(loader_of(path, shuffle=False))
    assert "secret" not in str(caught.value) + json.dumps(state)


def test_patience_applies_to_listing(hub, path):
    hub.hook = lambda request: Fault(status=503)
    with pytest.raises(ld.LazyDataError, match="patience=0"):
        loader_of(hub.add_file(path), patience=0)
    assert len(hub.log) == 1


def test_one_refused_connection_among_eight_threads(hub, path, monkeypatch):
    loader, connect, calls = loader_of(hub.add_file(path), threads=8), socket.create_connection, []

    def refuse_the_fourth(*arguments, **options):
        calls.append(threading.get_ident())
        if calls[3:4] == [threading.get_ident()] and "refused" not in calls:
            calls.append("refused")
            raise ConnectionRefusedError
        return connect(*arguments, **options)

    monkeypatch.setattr(socket, "create_connection", refuse_the_fourth)
    hub.delay = 0.1
    assert take(loader) == take(loader_of(path))
    assert "refused" in calls
    ranges = [request.range for request in hub.log]
    assert len(ranges) == len(set(ranges)), "the other threads' requests were disturbed"


def test_a_signed_url_may_expire_at_any_moment(hub, path):
    loader = loader_of(hub.add_file(path, redirect=True), shuffle=False)
    hub.log.clear()
    hub.hook = lambda request: hub.expire_signed_urls() if len(hub.log) in (2, 12) else None
    assert take(loader) == take(loader_of(path, shuffle=False))
    assert hub.log[1].status == 403


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_file_replaced_by_one_of_its_size_gives_no_wrong_row(hub, tmp_path, remote, in_place):
    path, other = (write_noise(tmp_path / f"{seed}.parquet", 3000, 1000, seed) for seed in (0, 1))
    assert path.stat().st_size == other.stat().st_size
    texts, seen, replaced = pq.read_table(path)["text"].to_pylist(), [], threading.Event()
    size = path.stat().st_size

    def replace_once(batch):
        if not replaced.is_set():
            path.write_bytes(other.read_bytes()) if in_place else os.replace(other, path)
            replaced.set()
        return batch

    def hold_back(request):
        """Read-ahead could otherwise have the whole file before it is replaced."""
        if 0.4 * size < int(request.range.removeprefix("bytes=").split("-")[0]) < 0.95 * size:
            replaced.wait(20)

    hub.hook = hold_back
    stream = ld.source(hub.add_file(path) if remote else path).map(replace_once, batched="arrow")
    with pytest.raises(ld.LazyDataError, match="changed while"):
        seen.extend(text for batch in stream.batches(10, epochs=1) for text in batch["text"])
    assert seen == texts[: len(seen)]


def test_small_row_groups_share_requests(hub, tmp_path):
    path = write_noise(tmp_path / "a.parquet", 2000, 4)
    loader = ld.source(hub.add_file(path)).batches(100, epochs=1)
    assert take(loader) == take(ld.source(path).batches(100, epochs=1))
    assert len(hub.log) < 500 / 5
    assert hub.data_bytes_sent < 1.1 * path.stat().st_size


@pytest.mark.parametrize("shuffle", [False, True])
def test_columns_that_nobody_reads_are_not_fetched(hub, tmp_path, shuffle):
    path = write_noise(tmp_path / "a.parquet", 3000, 20)
    assert len(ids(loader_of(hub.add_file(path, redirect=True), shuffle=shuffle))) == 3000
    assert hub.data_bytes_sent < 1.1 * path.stat().st_size / 2
    assert len(hub.requests("file")) == 2  # One for the size and one for the redirect, whatever the lanes.


def test_a_late_resume_fetches_as_little_as_an_early_one(hub, tmp_path):
    path = write_noise(tmp_path / "a.parquet", 5000, 100)
    url, fetched = hub.add_file(path), []
    for done in 5, 450:
        local = loader_of(path, shuffle=False)
        local.skip(done)
        resumed = loader_of(url, shuffle=False)
        resumed.load_state_dict(local.state_dict())
        hub.log.clear()
        with resumed:
            assert ids(take(resumed, 1)) == list(range(done * 10, done * 10 + 10))
        fetched.append(hub.data_bytes_sent)
        until(lambda: THREAD_NAME not in [thread.name for thread in threading.enumerate()])
    assert max(fetched) < path.stat().st_size / 8


def test_dropped_loaders_leave_no_thread_or_connection(hub, tmp_path):
    write_rows(tmp_path, [20] * 200)
    stream = ld.source([hub.add_file(file) for file in tmp_path.iterdir()]).shuffle(50)
    process = psutil.Process()
    threads, files = threading.active_count(), process.num_fds()
    for _ in range(10):
        next(iter(stream.batches(4)))
    gc.collect()
    until(lambda: threading.active_count() <= threads and process.num_fds() <= files + 4)


def test_a_script_exits_while_requests_hang(hub, path):
    code = "import sys, lazydata as ld; batches = iter(ld.source(sys.argv[1]).batches(4)); next(batches); sys.exit(7)"
    size = path.stat().st_size
    hub.hook = lambda request: (
        Fault(delay=600) if size / 4 < int(request.range[6:].split("-")[0]) < size * 0.9 else None
    )
    command = [sys.executable, "-c", code, hub.add_file(path)]
    done = subprocess.run(command, env=hub.environment(), capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (7, "")


def test_a_listing_of_25000_files_comes_in_pages_and_survives_a_failure(hub, tmp_path):
    script = """
        import lazydata as ld
        from lazydata.sources.source import make_source

        print(len(make_source("org/many").files))
        print(next(iter(ld.source("org/many").batches(30)))["id"].tolist())
        try:
            ld.source("org/down", patience=0).batches(1)
        except ld.LazyDataError as error:
            print(error)
    """
    file = Path(write_rows(tmp_path, [10]), "part-000.parquet").read_bytes()
    for name in "org/many", "org/down":
        hub.add_repo(name, tmp_path)
    repo = hub.repos["org/many"]
    repo.files = {"README.md": b"Many.", **{f"data/train-{n:05}-of-25000.parquet": file for n in range(25_000)}}
    pages = in_turn(*[None] * 10, Fault(status=502))
    hub.hook = lambda request: (
        Fault(status=503)
        if request.path.startswith("/api/datasets/org/down/revision")
        else pages(request)
        if "/tree/" in request.path
        else None
    )
    count, rows, error = hub.run(script).splitlines()
    assert (int(count), json.loads(rows)) == (25_000, list(range(10)) * 3)
    assert "patience=0" in error
    assert 502 in [request.status for request in hub.log]
    assert len(hub.requests("api")) < 100
