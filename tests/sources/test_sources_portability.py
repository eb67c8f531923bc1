"""What differs on Windows and macOS, imitated here."""

import ntpath
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from lazydata.sources import source
from lazydata.sources.base.files import File
from lazydata.sources.base.session import MB
from lazydata.sources.catalog import listing
from lazydata.sources.transport.disk_cache import DiskCache
from reading import ROWS, read, write


def test_a_file_url_is_decoded_and_may_be_a_glob(tmp_path):
    path = write(tmp_path / "বই 1" / "a.jsonl")
    assert read(path.as_uri()) == read(f"{path.parent.as_uri()}/?.jsonl") == ROWS
    assert read(path.as_uri().replace("://", "://localhost")) == ROWS


@pytest.mark.parametrize("url", ["file:///C:/my%20data/a.jsonl", "file://C:/my data/a.jsonl"])
def test_a_file_url_may_name_a_drive(monkeypatch, url):
    monkeypatch.setattr(source, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(source, "os", SimpleNamespace(path=ntpath, PathLike=os.PathLike))
    assert source.location_of(url) == r"C:\my data\a.jsonl"


def test_backslashes_do_not_change_the_order_of_files(monkeypatch):
    found = [File(location, 1, "a.jsonl") for location in (r"C:\part1\a.jsonl", r"C:\part10\a.jsonl")]
    monkeypatch.setattr(listing, "os", SimpleNamespace(sep="\\"))
    monkeypatch.setattr(listing.Locations, "_expand", lambda *_: listing.Listing(found[::-1], {}))
    assert listing.Locations(("C:\\",), "train", None).resolve().files == found


@pytest.mark.timeout(10)
def test_a_glob_on_a_missing_drive_matches_nothing(monkeypatch):
    monkeypatch.setattr(listing, "os", SimpleNamespace(path=ntpath))
    assert listing._list(r"Q:\nowhere\*.jsonl", listing.Policy()) == ("glob", {})


def test_the_disk_cache_evicts_around_an_entry_that_is_open(monkeypatch, tmp_path):
    cache, file, unlink = DiskCache(tmp_path, 5 * MB // 2), File("http://127.0.0.1/a", 3 * MB, "a", "v1"), Path.unlink

    def refuse_the_first(path, **options):
        if path.name == f"0-{MB}":
            raise PermissionError
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", refuse_the_first)
    cache.read(file, 0, 3 * MB, lambda start, stop: bytes(stop - start))
    assert {path.name for path in tmp_path.glob("*/*/*")} == {f"0-{MB}", f"{2 * MB}-{3 * MB}"}
