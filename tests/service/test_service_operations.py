"""Status, metrics, stopping, and the ledger file."""

import json
import sqlite3
import urllib.request
from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

import lazydata as ld
from corpus import ids, take
from lazydata.cli.service import status
from lazydata.service.ledger import LaneRecord, Ledger
from lazydata.service.runs import Settings
from lazydata.service.server import serving
from servers import Served, in_process, rows_recipe, status_of
from toy import toy_tokenizer

FLAT_KEYS = {
    "seed": 0,
    "epochs": None,
    "peer": None,
    "stages": "data",
    "data.files": "f",
    "lanes": 2,
    "order version": 1,
}
VERSION_1 = f"""
PRAGMA application_id = 1280984148;
PRAGMA user_version = 1;
CREATE TABLE run (id TEXT NOT NULL, recipe TEXT NOT NULL);
INSERT INTO run VALUES ('0123456789abcdef', '{json.dumps(FLAT_KEYS)}');
CREATE TABLE lanes (
    lane INTEGER PRIMARY KEY, acknowledged INTEGER NOT NULL, cursor TEXT NOT NULL, sent INTEGER NOT NULL,
    repeats INTEGER NOT NULL, expiries INTEGER NOT NULL, finished INTEGER NOT NULL, fence INTEGER NOT NULL,
    holder TEXT, account TEXT NOT NULL, name TEXT NOT NULL, batch_size INTEGER NOT NULL
);
INSERT INTO lanes VALUES (1, 8, '[0, 0, 0, 8]', 12, 5, 2, 0, 3, 'h', 'token ann', 'ann', 4);
CREATE TABLE tokens (digest TEXT PRIMARY KEY, name TEXT NOT NULL, revoked INTEGER NOT NULL DEFAULT 0);
INSERT INTO tokens VALUES ('ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad', 'ann', 0);
"""


def test_status_and_metrics_agree_with_what_a_peer_did(tmp_path, capsys):
    recipe = rows_recipe(tmp_path, [400], group=100)
    recipe.write_text("""sources: {'a "b" \\': {path: rows}}""")
    with serving(recipe, tmp_path / "l", Settings(lanes=2), http_port=0) as (address, web):
        with ld.connect(address, 10, name="[red]\x1b[2Jann") as loader:
            take(loader, 15)
            loader.acknowledge()
            status(address)
            [peer] = status_of(address)["peers"]
            assert peer["items_per_second"] > 0 and 0 <= peer["silent_seconds"] < 30
            text = urllib.request.urlopen(web + "/metrics").read().decode()
        assert status_of(address)["peers"] == []
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    found = {(sample.name, *sample.labels.values()): sample.value for sample in samples}
    assert found[("lazydata_acknowledged_items_total",)] == 150
    assert found[("lazydata_peers",)] == found["lazydata_lanes", "leased"] == found["lazydata_lanes", "free"] == 1
    assert found["lazydata_epochs_covered", 'a "b" \\'] == 150 / 400
    shown = capsys.readouterr().out
    assert "[red]\\x1b[2Jann" in shown and "0.375" in shown and "\x1b" not in shown


def test_sigterm_stops_the_server_under_a_peer_that_then_goes_on(tmp_path):
    recipe = rows_recipe(tmp_path)
    with Served(recipe, "--lanes=1", "--http-port=0") as server, ld.connect(server.address, 50) as loader:
        seen = ids(take(loader, 3))
        assert urllib.request.urlopen(server.web + "/healthz").status == 200
        with pytest.raises(ld.LazyDataError, match="another server"), in_process(recipe, lanes=1):
            pass
        other = rows_recipe(tmp_path / "other")
        with pytest.raises(ld.LazyDataError, match="free port"), in_process(other, network={"port": server.port}):
            pass
        assert server.stop() == 0
        assert server.log.read_text() == ""
        with in_process(recipe, lanes=1, network={"port": server.port}):
            assert seen + ids(take(loader, 77)) == [*range(400)] * 10
            loader.close()


@pytest.mark.parametrize("change", [{"seed": 1}, {"epochs": 2}, {"lanes": 3}, {}])
def test_a_ledger_of_another_run_is_refused(tmp_path, change):
    recipe = rows_recipe(tmp_path)
    with in_process(recipe):
        pass
    if not change:
        recipe.write_text(recipe.read_text() + "shuffle: 10")
    with pytest.raises(ld.LazyDataError, match=f"ledger.*{next(iter(change), '')}"), in_process(recipe, **change):
        pass


def test_a_version_1_ledger_opens_and_other_files_do_not(tmp_path):
    for name, script in ("old", VERSION_1), ("new", VERSION_1 + "PRAGMA user_version = 4"), ("db", "CREATE TABLE t(a)"):
        with closing(sqlite3.connect(tmp_path / name)) as db:
            db.executescript(script)
    (tmp_path / "text").write_text("notes " * 100)
    with closing(Ledger(tmp_path / "old")) as ledger:
        assert (ledger.run_id, ledger.order, ledger.notes) == ("0123456789abcdef", 1, {})
        fingerprint = ledger.fingerprint
        assert fingerprint.pop("plan") == {"name": "data", "settings": {"files": "f"}, "inputs": {}}
        assert fingerprint == {"seed": 0, "epochs": None, "peer": None, "lanes": 2, "order version": 1}
        assert ledger.lanes(2) == [
            LaneRecord(0),
            LaneRecord(1, 8, "[0, 0, 0, 8]", 12, 5, 2, False, 3, "h", "token ann", "ann", 4),
        ]
        assert ledger.owner_of("abc") == "ann"
    for name, problem in ("new", "upgrade"), ("db", "not a lazydata ledger"), ("text", "not a database"):
        with pytest.raises(ld.LazyDataError, match=problem):
            Ledger(tmp_path / name)
    assert (tmp_path / "text").read_text() == "notes " * 100


def test_a_new_filter_needs_its_word_and_holds_from_the_restart(tmp_path):
    task = "task: {name: mlm, tokenizer: tokenizer, max_length: 64}"
    recipe = rows_recipe(tmp_path, [60], f"{task}\nshuffle: 20", documents=True)
    toy_tokenizer().save_pretrained(tmp_path / "tokenizer")
    with in_process(recipe, lanes=1) as address, ld.connect(address, 4) as loader:
        take(loader, 1)
        loader.acknowledge()
    recipe.write_text(recipe.read_text().replace("max_length: 64", "max_length: 64, min_tokens: 50"))
    with pytest.raises(ld.LazyDataError, match="--allow"), in_process(recipe, lanes=1):
        pass
    with in_process(recipe, lanes=1, allow=["filters"]) as address, ld.connect(address, 4) as loader:
        assert min(sum(row) for batch in take(loader, 30) for row in batch["attention_mask"]) >= 50
        assert status_of(address)["changes"][0]["words"] == ["filters"]


def test_a_wrong_column_stops_the_server_before_its_ledger_is_fixed(tmp_path):
    recipe = rows_recipe(tmp_path)
    sound = recipe.read_text()
    recipe.write_text(sound.replace("path: rows", "path: rows, columns: [ld]"))
    with pytest.raises(ld.LazyDataError, match="no column 'ld'"), in_process(recipe):
        pass
    recipe.write_text(sound)
    with in_process(recipe) as address:
        assert status_of(address)["acknowledged"] == 0
