import json
import logging
import random
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pyarrow.parquet as pq
import pytest

from lazydata.base.errors import Closed, LazyDataError
from lazydata.base.rows import BlockSizes
from lazydata.sources.base.session import THREAD_NAME, Session
from lazydata.sources.source import make_source
from lazydata.sources.transport import http
from reading import ALL, ROWS, read, rows_of, write
from standin_hub import Fault, StandinHub

TOKEN = "hf_madeUpForThisTest"


@pytest.fixture
def hub():
    with StandinHub(page_size=2) as server:
        yield server


def noise(count):
    rng = random.Random(0)
    return [{"text": rng.randbytes(500).hex(), "other": rng.randbytes(500).hex()} for _ in range(count)]


def in_turn(*faults):
    waiting = list(faults)
    return lambda request: waiting.pop(0) if waiting else None


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("name", ["a b.parquet", "a.jsonl", "a.json.gz"])
def test_a_url_reads_like_its_file_and_redirects_once(hub, tmp_path, name):
    path = write(tmp_path / name)
    source = make_source(hub.add_file(path, redirect=True))
    assert source.describe() == make_source(path).describe()
    hub.log.clear()
    with closing(Session(block_sizes=BlockSizes(stream_bytes=20_000))) as session:
        assert rows_of(source.open(session, None)) == ROWS
    assert len(hub.requests("file")) == 1


def test_only_the_needed_columns_are_fetched_and_only_once(hub, tmp_path):
    rows = noise(4000)
    path = write(tmp_path / "a.parquet", rows, group=500)
    footer = pq.read_metadata(path)
    needed = sum(footer.row_group(group).column(0).total_compressed_size for group in range(8))
    with closing(Session()) as session:
        assert rows_of(make_source(hub.add_file(path)).open(session, ["text"])) == [{"text": r["text"]} for r in rows]
    assert needed < session.counts["bytes_fetched"] == hub.data_bytes_sent - 1 < 1.05 * needed
    assert session.counts["requests"] == 1 + 8


def test_a_large_row_group_is_fetched_bit_by_bit(hub, tmp_path):
    path = write(tmp_path / "a.parquet", noise(12_000), group=12_000)
    with closing(Session(open_blocks=256)) as session:
        assert len(next(make_source(hub.add_file(path)).open(session, ["text"]).read(0, 0, ALL))) < 2000
    assert hub.data_bytes_sent < path.stat().st_size / 5


def test_a_hint_fetches_the_block_before_it_is_read(hub, tmp_path):
    with closing(Session()) as session:
        reader = make_source(hub.add_file(write(tmp_path / "a.parquet"))).open(session, None)
        reader.prefetch_blocks([(0, 2)], 1)
        until(lambda: session.counts["requests"] == 2)
        assert [row for batch in reader.read(0, 2, ALL) for row in batch.to_pylist()] == ROWS[200:300]
        assert session.counts["requests"] == 2


@pytest.mark.parametrize(
    "faults",
    [
        [Fault(status=502)] * 3,
        [None, Fault(cut=True), Fault(drop=True)],
        [Fault(status=429, headers={"RateLimit": '"resolvers";r=0;t=1'})],
    ],
)
def test_faults_change_no_row_and_log_one_line(hub, tmp_path, caplog, faults):
    source = make_source(hub.add_file(write(tmp_path / "a.parquet"), redirect=True))
    source.describe()
    hub.hook, start = in_turn(*faults), time.monotonic()
    with closing(Session()) as session, caplog.at_level(logging.INFO):
        assert rows_of(source.open(session, None)) == ROWS
    assert session.counts["retries"] == len(list(filter(None, faults)))
    assert len(caplog.records) == 1
    assert "secret" not in caplog.text
    assert faults[-1].status != 429 or time.monotonic() - start >= 1


def test_an_expired_signed_url_is_renewed(hub, tmp_path):
    with closing(Session()) as session:
        reader = make_source(hub.add_file(write(tmp_path / "a.parquet"), redirect=True)).open(session, None)
        reader.blocks(0)
        hub.expire_signed_urls()
        assert rows_of(reader) == ROWS
    assert [request.status for request in hub.log].count(403) == 1


def test_a_server_that_ignores_ranges_gives_the_right_rows_or_an_error(hub, tmp_path, monkeypatch):
    url = hub.add_file(write(tmp_path / "a.parquet"))
    hub.hook = lambda request: Fault(ignore_range=True)
    assert read(url) == ROWS
    monkeypatch.setattr(http, "_MAX_BYTES_WITHOUT_RANGES", 100)
    with pytest.raises(LazyDataError, match="ignores Range"):
        read(url)


def test_a_file_that_changes_is_an_error(hub, tmp_path):
    source = make_source(hub.add_file(write(tmp_path / "a.jsonl")))
    source.describe()
    write(tmp_path / "a.jsonl", ROWS[::-1])
    with closing(Session()) as session, pytest.raises(LazyDataError, match="changed while"):
        rows_of(source.open(session, None))


def test_failures_are_named_without_credentials(hub, tmp_path):
    url = hub.add_file(write(tmp_path / "a.parquet")).replace("://", "://me:secret@") + "?key=secret"
    assert read(url) == ROWS
    for status in 403, 404, 503:
        hub.hook = lambda request, status=status: Fault(status=status)
        with pytest.raises(LazyDataError, match=rf"a\.parquet: HTTP {status}") as caught:
            read(url, patience=0.3)
        assert "secret" not in str(caught.value) + make_source(url).name


@pytest.mark.parametrize("fault", [Fault(delay=200), Fault(status=429, headers={"Retry-After": "200"})])
def test_closing_ends_blocked_reads_and_leaves_no_thread(hub, tmp_path, fault):
    session = Session()
    reader = make_source(hub.add_file(write(tmp_path / "a.parquet"))).open(session, None)
    hub.log.clear()
    hub.hook = lambda request: fault
    reader.prefetch(0)
    with ThreadPoolExecutor(3) as pool:
        reads = [pool.submit(rows_of, reader) for _ in range(3)]
        until(lambda: hub.log)
        session.close()
        assert all(isinstance(blocked.exception(10), Closed) for blocked in reads)
    until(lambda: THREAD_NAME not in [thread.name for thread in threading.enumerate()])


CLIENT = """
import json, pickle, sys
from contextlib import closing
from unittest import mock
import datasets
from lazydata import LazyDataError
from lazydata.sources.catalog import hub
from lazydata.sources.base.session import Session
from lazydata.sources.source import make_source
from reading import rows_of

# Shows whether lazydata would set off the two calls that ignore HF_ENDPOINT, without letting them out.
strays = []
datasets.config.USE_PARQUET_EXPORT = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = True
datasets.load.increase_load_count = lambda name: strays.extend([name] * datasets.config.HF_UPDATE_DOWNLOAD_COUNTS)
datasets.load._dataset_viewer.get_exported_dataset_infos = lambda **options: strays.append("viewer") or {}

results = {"strays": strays}
for case, options in json.loads(sys.argv[1]).items():
    try:
        source = make_source(**options)
        source.pin()
        make_source(**options).pin()
        with mock.patch.object(hub.HubSplit, "resolve", None), closing(Session()) as session:
            results[case] = rows_of(pickle.loads(pickle.dumps(source)).open(session, None))
    except LazyDataError as error:
        results[case] = str(error)
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The stand-in Hub after one client process has tried every case, and what that process got."""
    folder = tmp_path_factory.mktemp("hub")
    for shard in range(5):
        write(folder / "bn" / f"train-{shard}.parquet", ROWS[shard * 100 : shard * 100 + 100])
    write(folder / "bn" / "test-0.parquet", ROWS[:3])
    write(folder / "en" / "part one.json.gz", ROWS[:7])
    write(folder / "script" / "script.py", [])
    write(folder / "converted" / "converted.py", [])
    for number, split in enumerate(["bn/train-part0", "bn/train-part1", "bn/test", "en/partial-train"]):
        write(folder / "conversion" / split / "0000.parquet", ROWS[number * 100 : number * 100 + 100])
    write(folder / "filtered" / "a.parquet")
    card = "configs: [{config_name: default, data_files: a.parquet, filters: [[id, '<', 5]]}]"
    (folder / "filtered" / "README.md").write_text(f"---\n{card}\n---\n")
    (folder / "nested").mkdir()
    (folder / "nested" / "a.json").write_text(json.dumps({"rows": ROWS[:4], "others": ROWS[4:6]}))
    card = "configs: [{config_name: default, data_files: a.json, field: rows}]"
    (folder / "nested" / "README.md").write_text(f"---\n{card}\n---\n")
    with StandinHub(page_size=2) as hub:
        hub.add_repo("org/nested", folder / "nested")
        hub.add_repo("org/filtered", folder / "filtered")
        commit = hub.add_repo("org/wiki", {"bn": folder / "bn", "de": folder / "bn"})
        hub.add_repo("org/plain", folder / "en")
        hub.add_repo("org/busy", folder / "en")
        hub.add_repo("org/gated", folder / "en", token=TOKEN)
        hub.add_repo("org/script", folder / "script")
        scripted = hub.add_repo("org/converted", folder / "converted")
        conversion = hub.add_conversion("org/converted", folder / "conversion")
        busy = in_turn(Fault(status=429, headers={"RateLimit": '"api";r=0;t=0'}), None, Fault(status=502))
        hub.hook = lambda request: busy(request) if request.path.startswith("/api/datasets/org/busy") else None
        cases = {
            "train": {"what": "org/wiki", "config": "bn"},
            "test": {"what": "org/wiki", "config": "bn", "split": "test"},
            "commit": {"what": "org/wiki", "config": "de", "split": "test", "revision": commit},
            "plain": {"what": "org/plain"},
            "busy": {"what": "org/busy"},
            "gated": {"what": "org/gated"},
            "wrong token": {"what": "org/gated", "token": TOKEN + "x"},
            "token": {"what": "org/gated", "token": TOKEN},
            "repo": {"what": "org/nothing"},
            "config": {"what": "org/wiki", "config": "fr"},
            "no config": {"what": "org/wiki"},
            "only config": {"what": "org/plain", "config": "fr"},
            "split": {"what": "org/wiki", "config": "bn", "split": "dev"},
            "revision": {"what": "org/wiki", "config": "bn", "revision": "v9"},
            "script": {"what": "org/script"},
            "converted": {"what": "org/converted", "config": "bn"},
            "pinned conversion": {"what": "org/converted", "config": "bn", "revision": conversion},
            "old script": {"what": "org/converted", "config": "bn", "revision": scripted},
            "partial": {"what": "org/converted", "config": "en"},
            "converted config": {"what": "org/converted"},
            "filtered": {"what": "org/filtered"},
            "card's field": {"what": "org/nested"},
            "own field": {"what": "org/nested", "field": "others"},
            "file": {"what": "folder/a.parquet"},
        }
        yield hub, json.loads(hub.run(CLIENT, json.dumps(cases)))


def test_hub_splits_are_read_at_one_commit(served):
    hub, results = served
    assert results["train"] == ROWS
    assert results["test"] == results["commit"] == ROWS[:3]
    assert results["plain"] == results["busy"] == results["token"] == ROWS[:7]
    assert results["converted"] == results["pinned conversion"] == ROWS[:200]
    fetches = [request.path for request in hub.requests("resolve") if re.search("wiki.*bn/train", request.path)]
    assert fetches == [
        f"/datasets/org/wiki/resolve/{hub.repos['org/wiki'].commit}/bn/train-{i}.parquet" for i in range(5)
    ]


def test_a_cards_field_names_the_rows_unless_the_user_does(served):
    assert (served[1]["card's field"], served[1]["own field"]) == (ROWS[:4], ROWS[4:6])


def test_nothing_goes_where_it_should_not(served):
    hub, results = served
    assert results["strays"] == []
    assert {request.authorization for request in hub.requests("signed")} == {None}
    assert TOKEN not in json.dumps(results)
    assert not [request for request in hub.log if "folder" in request.path]


@pytest.mark.parametrize(
    ("case", "phrases"),
    [
        ("gated", ["org/gated is gated", "token="]),
        ("wrong token", ["org/gated is gated", "accept its terms"]),
        ("repo", ["org/nothing", "check the name"]),
        ("config", ["no config 'fr'", "['bn', 'de']"]),
        ("only config", ["no config 'fr'", "['default']"]),
        ("no config", ["several configs", "['bn', 'de']"]),
        ("split", ["no split 'dev'", "['test', 'train']"]),
        ("revision", ["no revision 'v9'", "branch"]),
        ("script", ["loading script", "refs/convert/parquet"]),
        ("old script", ["loading script", "leave out revision="]),
        ("partial", ["only the beginning", "en/partial-train"]),
        ("converted config", ["several configs", "['bn', 'en']"]),
        ("filtered", ["'filters'", "streaming=True"]),
        ("file", ["a.parquet does not exist"]),
    ],
)
def test_hub_errors_name_cause_and_remedy(served, case, phrases):
    assert all(phrase in served[1][case] for phrase in phrases), served[1][case]
