import multiprocessing
import random
import resource
import signal
import time
from contextlib import closing

import pyarrow.parquet as pq
import pytest

import lazydata as ld
from lazydata.sources.base.files import File
from lazydata.sources.base.session import KB, MB, Session
from lazydata.sources.source import make_source
from lazydata.sources.transport.disk_cache import DiskCache
from reading import rows_of, write
from standin_hub import StandinHub

DATA = random.Random(0).randbytes(3 * MB)
URL = "http://127.0.0.1/a.parquet"  # Only a name: these tests hand the cache its bytes.
FILE = File(URL, len(DATA), "a.parquet", "v1")
FORK = multiprocessing.get_context("fork")


def fetched(cache, start=0, stop=3 * MB, file=FILE):
    """Reads a range, checks it, and returns the gaps that had to be fetched."""
    gaps = []
    data, found = cache.read(file, start, stop, lambda *gap: gaps.append(gap) or DATA[slice(*gap)])
    assert data == DATA[start:stop]
    assert found + sum(last - first for first, last in gaps) == stop - start
    return gaps


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def noise(count):
    rng = random.Random(0)
    return [{"text": rng.randbytes(500).hex(), "other": rng.randbytes(500).hex()} for _ in range(count)]


def test_no_byte_is_fetched_twice_or_unasked(tmp_path):
    cache, rng, asked, total = DiskCache(tmp_path, 100 * MB), random.Random(1), bytearray(len(DATA)), 0
    for _ in range(100):
        start = rng.randrange(len(DATA))
        stop = min(len(DATA), start + int(2 ** rng.uniform(0, 20)))
        total += sum(last - first for first, last in fetched(cache, start, stop))
        asked[start:stop] = b"\1" * (stop - start)
        assert total == asked.count(1)


@pytest.mark.parametrize(
    ("location", "version", "shared"),
    [
        (f"{URL}?X-Amz-Signature=hush&X-Amz-Date=2&token=hush", "v1", True),
        (f"{URL}?sv=1&se=2&sig=hush", "v1", True),
        (URL.replace("//", "//me:hush@"), "v1", True),
        (f"{URL}?part=2", "v1", False),
        (URL, "v2", False),
    ],
)
def test_the_key_is_the_file_and_its_version(tmp_path, location, version, shared):
    cache = DiskCache(tmp_path, 100 * MB)
    fetched(cache, 0, 10)
    assert fetched(cache, 0, 10, File(location, FILE.size, FILE.name, version)) == ([] if shared else [(0, 10)])


def test_a_file_without_a_version_is_kept_only_at_a_commit(tmp_path):
    cache = DiskCache(tmp_path, 100 * MB)
    for revision, again in ("main", [(0, 10)]), ("a" * 40, []):
        file = File(f"http://127.0.0.1/datasets/a/b/resolve/{revision}/a.parquet", FILE.size, FILE.name)
        assert [fetched(cache, 0, 10, file) for _ in range(2)] == [[(0, 10)], again]


def test_what_was_used_longest_ago_makes_room(tmp_path):
    (tmp_path / "mine.txt").write_text("x")
    cache = DiskCache(tmp_path, 500 * KB)
    for start in range(100 * KB, 1200 * KB, 100 * KB):
        assert bool(fetched(cache, 0, 100 * KB)) == (start == 100 * KB)
        time.sleep(0.02)  # File times are coarse.
        fetched(cache, start, start + 100 * KB)
        assert size_of(tmp_path) <= 500 * KB
    assert fetched(cache, 100 * KB, 200 * KB)
    assert (tmp_path / "mine.txt").exists()


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[1:] + data[:1]])
def test_damage_is_fetched_again_and_mended(tmp_path, damage):
    cache = DiskCache(tmp_path, 100 * MB)
    fetched(cache)
    for path in [*tmp_path.rglob(f"{MB}-{2 * MB}"), *tmp_path.rglob("used")]:
        path.write_bytes(damage(path.read_bytes()))
    assert [fetched(cache), fetched(cache)] == [[(MB, 2 * MB)], []]


def test_a_disk_that_takes_no_more_only_costs_fetches(tmp_path, caplog):
    cache = DiskCache(tmp_path, 100 * MB)

    def with_no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (64 * KB, 64 * KB))
        assert fetched(cache) == fetched(cache) == [(0, len(DATA))]
        assert caplog.text.count("cannot write to the disk cache") == 1

    child = FORK.Process(target=with_no_room)
    child.start()
    child.join()
    assert child.exitcode == 0
    assert size_of(tmp_path) < KB
    assert [fetched(cache), fetched(cache)] == [[(0, len(DATA))], []]
    (tmp_path / "file").touch()
    assert fetched(DiskCache(tmp_path / "file", MB)) == [(0, len(DATA))]


def test_processes_that_share_it_and_are_killed_leave_it_sound_and_bounded(tmp_path):
    cache = DiskCache(tmp_path, MB)

    def churn(seed, started):
        rng = random.Random(seed)
        while True:
            start = rng.randrange(len(DATA) - 200 * KB)
            fetched(cache, start, start + rng.randrange(1, 200 * KB))
            started.value = 1

    for turn in range(5):
        flags = [FORK.RawValue("b") for _ in range(3)]
        children = [FORK.Process(target=churn, args=(3 * turn + i, flag)) for i, flag in enumerate(flags)]
        for child in children:
            child.start()
        while not all(flag.value for flag in flags) and all(child.is_alive() for child in children):
            time.sleep(0.01)
        for child in children:
            time.sleep(0.03)
            child.kill()
            child.join()
        assert [child.exitcode for child in children] == [-signal.SIGKILL] * 3
        assert 0 < size_of(tmp_path) <= MB
    fetched(cache)
    fetched(cache, 0, 100 * KB)
    assert fetched(cache, 0, 100 * KB) == []


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a.json.gz"])
def test_later_runs_fetch_nothing_however_they_cut_their_requests(tmp_path, name):
    rows = noise(3000)
    path = write(tmp_path / name, rows, group=1000)
    texts = [row["text"] for row in rows]
    needed = path.stat().st_size
    if name == "a.parquet":
        footer = pq.read_metadata(path)
        needed = sum(footer.row_group(group).column(0).total_compressed_size for group in range(3))
    with StandinHub() as hub:
        url, options = hub.add_file(path, redirect=True), {"columns": ["text"], "cache": tmp_path / "cache"}
        with closing(Session(open_blocks=256)) as session:
            assert [row["text"] for row in rows_of(make_source(url, **options).open(session, None))] == texts
        assert needed <= hub.data_bytes_sent < 1.1 * needed
        hub.expire_signed_urls()
        for seed, lanes, batch_size in (0, 1, 100), (1, 8, 7):
            hub.log.clear()
            loader = ld.source(url, **options).shuffle(50).batches(batch_size, seed=seed, lanes=lanes, epochs=2)
            assert sorted(text for batch in loader for text in batch["text"]) == sorted(2 * texts)
            assert hub.data_bytes_sent <= 1  # The question for the file's size and version.


@pytest.mark.slow
def test_a_second_process_fetches_nothing_from_a_hub_repo(tmp_path):
    (tmp_path / "repo").mkdir()
    write(tmp_path / "repo" / "train.parquet")
    script = """
        import sys
        from contextlib import closing
        from lazydata.sources.base.session import Session
        from lazydata.sources.source import make_source
        with closing(Session(open_blocks=int(sys.argv[2]))) as session:
            reader = make_source("owner/name", cache=sys.argv[1]).open(session, None)
            rows = sum(len(batch) for block in range(5) for batch in reader.read(0, block, slice(0, None)))
        print(rows, session.counts["bytes_fetched"] > 0, session.counts["bytes_from_cache"] > 0)
    """
    with StandinHub() as hub:
        hub.add_repo("owner/name", tmp_path / "repo")
        assert hub.run(script, tmp_path / "cache", 1).split()[:2] == ["500", "True"]
        assert hub.run(script, tmp_path / "cache", 100).split() == ["500", "False", "True"]
