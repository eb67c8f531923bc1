"""The real Hub's rules and shapes: signed URLs, quotas, slow answers, huge listings and huge footers."""

import json
import time
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lazydata as ld
from corpus import ids, take, write_rows
from huge_parquet import Repeated
from lazydata.order import in_memory
from lazydata.sources.base.session import Session
from lazydata.sources.source import make_source
from standin_hub import Fault, StandinHub
from test_network import loader_of, write_noise
from test_sources_remote import in_turn

pytestmark = pytest.mark.slow


@pytest.fixture
def hub():
    with StandinHub() as server:
        yield server


def test_the_stand_in_binds_a_signed_url_to_its_range_and_has_quotas(tmp_path):
    import httpx2

    (path := tmp_path / "a.txt").write_text("abcdef")
    with StandinHub(quotas={"file": 2}) as hub:
        url = hub.add_file(path, redirect=True)
        bound, free = (httpx2.get(url, headers=own).headers["Location"] for own in ({"Range": "bytes=0-1"}, {}))
        asked = [(bound, "bytes=0-1"), (bound, "bytes=2-3"), (free, "bytes=2-3"), (url, "bytes=0-1")]
        assert [httpx2.get(to, headers={"Range": own}).status_code for to, own in asked] == [206, 403, 206, 429]


def test_a_file_is_resolved_once_for_all_ranges_and_passes(hub, tmp_path):
    loader = loader_of(hub.add_file(write_noise(tmp_path / "a.parquet"), redirect=True))
    assert len(ids(loader)) == len(ids(loader)) == 1200
    assert [request.range for request in hub.requests("file")] == ["bytes=0-0", None]  # Its size, and its signed URL.
    assert {request.status for request in hub.requests("signed")} == {206}


def test_a_second_of_403s_from_the_content_network_is_survived(hub, tmp_path):
    path = write_noise(tmp_path / "a.parquet")
    loader, outage = loader_of(hub.add_file(path, redirect=True)), []

    def refuse(request):
        if request.kind == "signed" and len(hub.log) > 6:
            outage.append(time.monotonic())
            return Fault(status=403) if outage[-1] < outage[0] + 1 else None
        return None

    hub.hook = refuse
    assert take(loader) == take(loader_of(path))
    assert 403 in [request.status for request in hub.log]
    assert len(hub.requests("file")) <= 4


@pytest.mark.parametrize("kind", ["file", "signed"])
def test_402_names_the_allowance(hub, tmp_path, kind):
    loader = loader_of(hub.add_file(write_noise(tmp_path / "a.parquet", 10), redirect=True))
    hub.hook = lambda request: Fault(status=402) if request.kind == kind else None
    with pytest.raises(ld.LazyDataError, match="HTTP 402; the allowance for downloads is used up"):
        take(loader)


def test_64_ranks_list_25000_files_once(hub, tmp_path):
    script = """
        import multiprocessing
        import datasets
        from lazydata.sources.source import make_source

        def files(rank):
            return len(make_source("org/web").files)

        with multiprocessing.get_context("fork").Pool(16, maxtasksperchild=1) as pool:
            print(pool.map(files, range(64), 1))
    """
    files = {f"data/{number % 96}/{number}.parquet": b"x" for number in range(25_000)}
    hub.add_configs("org/web", {"default": ("data/*/*", files)})
    assert json.loads(hub.run(script)) == [25_000] * 64
    assert len(hub.requests("api")) < 64 + 40
    assert len(hub.requests("resolve")) < 20


CHOICES = """
import json, sys, datasets, lazydata as ld
from corpus import ids

def rows(what, **options):
    try:
        return sorted(ids(ld.source(what, **options).batches(100, epochs=1)))
    except ld.LazyDataError as error:
        return str(error)

def theirs(what, split="train", **options):
    return sorted(row["id"] for row in datasets.load_dataset(what, split=split, streaming=True, **options))
"""


def yearly(folder):
    for first, name in enumerate(["2023/a", "2024/a", "2024/b", "2025/a"]):
        write_rows(folder / name, [2, 2], first=4 * first)
    return folder


def test_data_files_and_data_dir_choose_as_datasets_does_and_list_no_other_folder(hub, tmp_path):
    hub.add_repo("org/years", yearly(tmp_path))
    cases = [
        {"data_files": "2024/a/*.parquet"},
        {"data_files": ["2024/b/part-001.parquet", "202[45]/a/*"]},
        {"data_files": {"train": "2024/a/*", "test": "2025/**"}, "split": "test"},
        {"data_dir": "2024"},
        {"data_dir": "2024", "data_files": "*/part-000.*"},
    ]
    script = (
        CHOICES + "print(json.dumps([globals()[sys.argv[2]]('org/years', **own) for own in json.loads(sys.argv[1])]))"
    )
    found = json.loads(hub.run(script, json.dumps([*cases, {"data_files": "2024/c/*"}]), "rows"))
    assert not [request.path for request in hub.requests("api") if "2023" in request.path]
    assert "check data_files=" in found.pop()
    assert found == json.loads(hub.run(script, json.dumps(cases), "theirs"))
    assert found == [sorted(ids(ld.source(tmp_path, **case).batches(100, epochs=1))) for case in cases]
    assert found[0] == [4, 5, 6, 7]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data_files": "/etc/*"}, "inside the repo"),
        ({"data_files": ["../a"]}, "inside the repo"),
        ({"data_dir": 3}, "inside the repo"),
        ({"data_files": "a/*", "split": "test"}, "has no split 'test'"),
    ],
)
def test_a_wrong_choice_of_files_is_refused_at_once(options, message):
    with pytest.raises(ld.LazyDataError, match=message):
        ld.source("org/years", **options)


def test_an_hf_path_goes_the_way_of_a_repos_name(hub, tmp_path):
    commit = hub.add_repo("org/years", yearly(tmp_path), token="secret")
    limited = in_turn(*[Fault(status=429, headers={"RateLimit": '"api";r=0;t=0'}), None] * 3)
    hub.hook = lambda request: limited(request) if request.kind != "signed" else None
    script = """
root = "hf://datasets/org/years"
paths = [f"{root}/2024/*/*.parquet", f"{root}@main/2025", f"{root}/2023/a/part-001.parquet", root, f"{root}/none"]
refused = rows(paths[0], token=False)
found = [rows(path, token="secret") for path in paths] + [refused]
found.append(rows(paths[2], storage_options={"token": "secret"}))
print(json.dumps([found, ld.source(paths[0], token="secret").batches(1).state_dict()["recipe"]]))
"""
    (*found, missing, gated, by_options), fingerprint = json.loads(hub.run(CHOICES + script))
    assert found == [list(range(4, 12)), list(range(12, 16)), [2, 3], list(range(16))]
    assert "does not exist" in missing and "gated" in gated and by_options == [2, 3]
    assert fingerprint == ld.source(tmp_path / "2024" / "*" / "*.parquet").batches(1).state_dict()["recipe"]
    resolves = Counter(request.path for request in hub.requests("resolve") if request.status == 302)
    assert all(commit in path for path in resolves) and max(resolves.values()) <= 2


def test_api_calls_that_outlast_the_clients_timeout_are_survived(hub, tmp_path):
    hub.add_repo("org/slow", write_rows(tmp_path, [3]))
    slow = in_turn(Fault(delay=2), None, Fault(delay=2))
    hub.hook = lambda request: slow(request) if request.kind == "api" else None
    script = """
from huggingface_hub import constants
from lazydata.sources.catalog import hub, hub_repo
from lazydata.sources.transport import http
constants.HF_HUB_ETAG_TIMEOUT = hub.API_SECONDS = hub_repo.API_SECONDS = 1
http.FIRST_CONTACT_SECONDS = 0.5
print(rows("org/slow"))
"""
    assert hub.run(CHOICES + script) == "[0, 1, 2]\n"


def test_a_huge_footer_is_kept_small_and_gives_every_row_group(tmp_path):
    tables = [
        pa.table({"id": [n] * (n + 1), "text": [str(n) * 2000] * (n + 1), "tags": [[{"on": True}]] * (n + 1)})
        for n in range(3)
    ]
    (path := tmp_path / "a.parquet").write_bytes(Repeated(tables, 400)[:])
    rewritten = tmp_path / "b.parquet"
    pq.write_table(pq.read_table(path), rewritten, row_group_size=2, write_page_index=True, compression="zstd")
    for file in path, rewritten:
        assert [row for batch in take(ld.source(file).batches(1000, epochs=1)) for row in batch["tags"]] == (
            pq.read_table(file)["tags"].to_pylist()
        )
        assert ids(ld.source(file, columns=["id"]).batches(1000, epochs=1)) == pq.read_table(file)["id"].to_pylist()
        session = Session()
        make_source(file).open(session, None).blocks(0)
        assert session.block_files._bytes < pq.read_metadata(file).serialized_size / 8


def test_one_row_group_is_fetched_once_by_all_lanes(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(in_memory, "MEMORY_BYTES", 0)
    path = write_noise(tmp_path / "a.parquet", 10_000, 10_000)
    with pytest.warns(UserWarning, match="cannot be shuffled well"):
        assert len(ids(loader_of(hub.add_file(path)))) == 10_000
    assert hub.data_bytes_sent < 1.1 * path.stat().st_size / 2


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("order", [1, 2])
def test_ranks_that_each_fetch_a_whole_file_are_told_so(hub, tmp_path, recwarn, shuffle, order):
    def warned(files, world_size):
        write_rows(folder := tmp_path / f"{files}-{world_size}", [32_000 // files] * files, format="jsonl.gz")
        stream = ld.source([hub.add_file(path) for path in folder.iterdir()])
        recwarn.clear()
        take((stream.shuffle(10) if shuffle else stream).batches(4, rank=0, world_size=world_size, order=order), 2)
        return [str(warning.message) for warning in recwarn if "fetched" in str(warning.message)]

    (message,), is_held = warned(1, 8), shuffle and order == 2
    assert "up to 8 times over" in message and ("cache=" if is_held else "split it into") in message
    assert warned(1, 1) == []
    assert is_held or warned(32, 8) == []
