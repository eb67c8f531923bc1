"""Order 3, with states, a ledger and receipts of 0.2.0. A failure here means that users' checkpoints are broken."""

import sqlite3
from contextlib import closing
from itertools import islice

import pytest

import lazydata as ld
from golden_cases import EXPECTED, expected, recipe
from golden_second_cases import digest_of_tokens
from golden_service import served
from golden_third_cases import CHANGED, UNCHANGED, add_files
from test_golden_second_release import assert_goes_on

pytestmark = [pytest.mark.xdist_group("golden-3"), pytest.mark.filterwarnings("ignore:at this change")]
RECORD = expected("third_release")


@pytest.fixture(autouse=True)
def files():
    add_files()


@pytest.mark.parametrize("name", UNCHANGED)
def test_a_new_run_starts_as_recorded_and_its_stored_state_goes_on(name):
    with UNCHANGED[name](order=3) as loader:
        assert digest_of_tokens(islice(loader, 5)) == RECORD[name]["start"]
    assert RECORD[name]["state"]["version"] == 3
    assert_goes_on(UNCHANGED[name], RECORD[name])


@pytest.mark.parametrize("name", CHANGED)
def test_a_stored_state_is_changed_and_that_of_the_changed_run_goes_on(name):
    _, after, allow = CHANGED[name]
    assert_goes_on(after, RECORD[f"changed {name}"]["before"], allow)
    assert_goes_on(after, RECORD[f"changed {name}"]["after"])


def test_the_ledger_goes_on(tmp_path):
    with closing(sqlite3.connect(ledger := tmp_path / "run.ledger")) as database:
        database.executescript((EXPECTED / "ledger_third.sql").read_text(encoding="utf-8"))
        assert database.execute("PRAGMA user_version").fetchone() == (3,)
    with served("changed", ledger, ["--lanes=1"]) as address, ld.connect(address, 8) as peer:
        assert digest_of_tokens(islice(peer, RECORD["ledger"]["count"])) == RECORD["ledger"]["digest"]


@pytest.mark.parametrize("name", ["before-change", "changed"])
def test_a_stored_receipt_gives_its_batch(name):
    pin = RECORD["ledger"]["receipts"][name]
    assert digest_of_tokens([recipe(name).replay(pin["receipt"])]) == pin["digest"]
