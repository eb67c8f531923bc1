"""`hf://buckets`, against a stand-in that the Hub's own client can read."""

import json
import pickle
from pathlib import Path

import pytest
from huggingface_hub import HfApi, HfFileSystem, constants

import lazydata as ld
from corpus import ids, take, write_rows
from standin_hub import Fault, StandinHub
from test_network import write_noise

BUCKET, TOKEN = "hf://buckets/ana/corpus", "hf_a-secret-of-ana"


def lines(*numbers):
    return "".join(json.dumps({"id": number}) + "\n" for number in numbers).encode()


FILES = {
    "logs/a.jsonl": lines(0, 1),
    "logs/b c#%.jsonl": lines(2),
    "logs/deep/c.jsonl": lines(3),
    "logs-old/d.jsonl": lines(4),
    "logs.jsonl": lines(5),
    "set[1]/e.jsonl": lines(6),
}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with StandinHub(page_size=2) as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no token"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        yield server


def all_ids(url, **options):
    return ids(ld.source(url, **options).batches(100, epochs=1))


@pytest.mark.parametrize("path", ["", "logs", "logs/", "logs.jsonl", "logs/*.jsonl", "logs*/*.jsonl", "**/c.jsonl"])
def test_a_path_gives_the_rows_that_the_hub_s_client_finds(hub, path):
    hub.add_bucket("ana/corpus", FILES)
    client = HfFileSystem(endpoint=hub.url, token=False, live_follow=False, skip_instance_cache=True)
    names = (client.glob if "*" in path else client.find)(f"{BUCKET}/{path}")
    expected = [json.loads(line)["id"] for name in sorted(names) for line in client.cat_file(name).splitlines()]
    assert all_ids(f"{BUCKET}/{path}") == expected != []


def test_only_the_needed_bytes_are_fetched_and_reads_make_no_api_calls(hub, tmp_path):
    path = write_noise(tmp_path / "a.parquet")
    hub.add_bucket("ana/corpus", {"a.parquet": (content := Path(path).read_bytes())})
    assert HfApi(hub.url, token=False).get_bucket_file_metadata("ana/corpus", "a.parquet").size == len(content)
    hub.log.clear()
    for _ in range(2):
        assert all_ids(f"{BUCKET}/a.parquet", cache=tmp_path / "cache") == all_ids(path)
    assert len(hub.requests("api")) == 2 and len(hub.requests("resolve")) == 1
    assert hub.data_bytes_sent < 1.05 * len(content)


@pytest.mark.parametrize("fault", [Fault(status=503), Fault(status=429), Fault(drop=True), Fault(status=200)])
def test_a_failure_of_each_kind_of_request_is_retried(hub, fault):
    hub.add_bucket("ana/corpus", FILES)
    kinds = {"api"} if fault.status == 200 else {"api", "resolve", "signed"}
    hub.hook = lambda request: kinds.remove(request.kind) or fault if request.kind in kinds else None
    assert all_ids(f"{BUCKET}/logs") == [0, 1, 2, 3] and not kinds


@pytest.mark.parametrize("way", ["token", "storage_options", "environment"])
def test_a_token_reaches_only_the_hub_and_no_state(hub, tmp_path, monkeypatch, way):
    folder = Path(write_rows(tmp_path / "rows", [20, 20, 20]))
    hub.add_bucket("ana/corpus", {path.name: path.read_bytes() for path in folder.iterdir()}, token=TOKEN)
    options = {"token": {"token": TOKEN}, "storage_options": {"storage_options": {"token": TOKEN}}}.get(way, {})
    if way == "environment":
        monkeypatch.setenv("HF_TOKEN", TOKEN)
    loader = ld.mix({"a": ld.source(BUCKET, **options), "b": ld.source(folder)}).batches(4)
    in_worker, asked = pickle.loads(pickle.dumps(loader)), len(hub.requests("api"))
    local = ld.mix({"a": ld.source(folder), "b": ld.source(folder)}).batches(4)
    assert take(loader, 5) == take(in_worker, 5) == take(local, 5) and len(hub.requests("api")) == asked
    assert {request.authorization for request in hub.requests("api", "resolve")} == {f"Bearer {TOKEN}"}
    assert {request.authorization for request in hub.requests("signed")} == {None}
    assert BUCKET in (state := json.dumps(loader.state_dict())) and TOKEN not in state + repr(loader)
    local.load_state_dict(loader.state_dict())


@pytest.mark.parametrize("way", ["next page", "redirect"])
def test_a_listing_that_leads_to_another_host_goes_there_without_the_token(hub, way):
    with StandinHub(page_size=2) as other:
        for server in hub, other:
            server.add_bucket("ana/corpus", FILES)
        if way == "next page":
            hub.page_host = other.url
        else:
            moved = {"Location": f"{other.url}/api/buckets/ana/corpus/tree?recursive=true"}
            hub.hook = lambda request: Fault(status=307, headers=moved) if request.kind == "api" else None
        assert sorted(all_ids(BUCKET, token=TOKEN)) == list(range(7))
        assert {request.authorization for request in other.log} == {None}


def test_a_file_that_is_replaced_by_one_of_its_size_is_noticed(hub):
    hub.add_bucket("ana/corpus", files := dict(FILES))
    loader = ld.source(f"{BUCKET}/set[1]").batches(1, epochs=1)
    assert ids(loader) == [6]
    hub.expire_signed_urls()
    files["set[1]/e.jsonl"] = lines(7)
    with pytest.raises(ld.LazyDataError, match="changed while"):
        ids(loader)


def test_mistakes_are_explained(hub, monkeypatch):
    hub.add_bucket("ana/corpus", FILES, token=TOKEN)
    for url, options, message in [
        (BUCKET, {}, "token="),
        (BUCKET, {"token": "hf_wrong"}, "if it is private"),
        (f"{BUCKET}/log", {"token": TOKEN}, "does not exist"),
        (BUCKET, {"revision": "main"}, "no revisions"),
        ("hf://buckets/ana", {}, "owner/name/path"),
    ]:
        with pytest.raises(ld.LazyDataError, match=message):
            all_ids(url, **options)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ld.LazyDataError, match="HF_HUB_OFFLINE"):
        all_ids(BUCKET, token=TOKEN)
