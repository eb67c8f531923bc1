"""Order 3, with states, a ledger and receipts of 0.2.0. A failure here means that users' checkpoints are broken."""

import sqlite3
import subprocess
from contextlib import closing
from itertools import islice

import numpy as np
import pytest

import lazydata as ld
from golden_cases import EXPECTED, expected, recipe, rows, tokenizer
from golden_corpus import corpus
from golden_second_cases import digest_of_tokens
from golden_service import COMMAND, served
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


def stored_ledger(path):
    with closing(sqlite3.connect(path)) as database:
        database.executescript((EXPECTED / "ledger_third.sql").read_text(encoding="utf-8"))
        assert database.execute("PRAGMA user_version").fetchone() == (3,)
    return path


def assert_serves_the_sequel(ledger):
    with served("changed", ledger, ["--lanes=1"]) as address, ld.connect(address, 8) as peer:
        assert digest_of_tokens(islice(peer, RECORD["ledger"]["count"])) == RECORD["ledger"]["digest"]


def test_the_ledger_goes_on(tmp_path):
    assert_serves_the_sequel(stored_ledger(tmp_path / "run.ledger"))


@pytest.mark.slow
def test_a_run_goes_back_to_a_stored_snapshot(tmp_path):
    """A snapshot is a ledger without tokens, and the stored one has none."""
    ledger, snapshot = stored_ledger(tmp_path / "run.ledger"), stored_ledger(tmp_path / "snapshot")
    assert_serves_the_sequel(ledger)
    subprocess.run([*COMMAND, "rollback", f"--ledger={ledger}", f"--to={snapshot}"], check=True)
    assert_serves_the_sequel(ledger)


def test_a_stored_token_store_knows_its_tokenizer():
    with np.load(corpus() / "store-3" / "tokens_idx.npz") as index:
        assert {"tokenizer_base", "tokenizer_last_tokens"} <= set(index)
    with pytest.raises(ld.LazyDataError, match="tokenizer"):
        rows("store-3").build(ld.Causal(tokenizer("bpe"))).head(1)


@pytest.mark.parametrize("name", ["before-change", "changed"])
def test_a_stored_receipt_gives_its_batch(name):
    pin = RECORD["ledger"]["receipts"][name]
    assert digest_of_tokens([recipe(name).replay(pin["receipt"])]) == pin["digest"]
