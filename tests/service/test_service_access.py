"""Tokens, TLS, and peers that send what they should not."""

import traceback
import urllib.request
from contextlib import closing
from urllib.error import HTTPError

import pytest
import trustme
from pyarrow import flight
from typer.testing import CliRunner

import lazydata as ld
from corpus import ids, take
from lazydata.cli.service import tokens
from lazydata.service import server, wire
from lazydata.service.access import Authenticator
from lazydata.service.ledger import Ledger
from lazydata.service.runs import Settings
from servers import RawPeer, in_process, rows_recipe, status_of


@pytest.fixture(autouse=True)
def no_ambient_token(monkeypatch):
    monkeypatch.delenv("LAZYDATA_TOKEN", raising=False)


@pytest.mark.slow
def test_a_shared_token_guards_every_call_and_is_never_shown(tmp_path, monkeypatch, caplog, capfd):
    right, wrong = "right-secret", "wrong-secret"
    with server.serving(rows_recipe(tmp_path), tmp_path / "l", Settings(), token=right, http_port=0) as (address, web):
        for token in None, wrong, wrong + "\n":
            with pytest.raises(ld.LazyDataError, match="token") as caught:
                take(ld.connect(address, 4, token=token), 1)
            assert "-secret" not in "".join(traceback.format_exception(caught.value))
        with flight.FlightClient(address) as client:
            for verb in "hello", "acquire", "heartbeat", "fetch", "status":
                with pytest.raises(flight.FlightUnauthenticatedError):
                    list(client.do_action(verb))
        assert urllib.request.urlopen(web + "/healthz").read() == b"ok\n"
        with pytest.raises(HTTPError, match="401"):
            urllib.request.urlopen(web + "/metrics")
        request = urllib.request.Request(web + "/metrics", headers={"Authorization": f"Bearer {right}"})
        assert b"lazydata_peers 0" in urllib.request.urlopen(request).read()
        monkeypatch.setenv("LAZYDATA_TOKEN", right)
        with ld.connect(address, 4) as loader:
            assert take(loader, 1)
            assert right not in repr(vars(loader)) + repr(status_of(address))
    assert "-secret" not in caplog.text + "".join(capfd.readouterr())
    assert b"-secret" not in (tmp_path / "l").read_bytes()


@pytest.mark.slow
def test_a_peers_own_token_is_revoked_in_mid_run(tmp_path):
    def command(*words):
        return CliRunner().invoke(tokens, [*words, f"--ledger={tmp_path / 'recipe.ledger'}"]).stdout.strip()

    with in_process(rows_recipe(tmp_path), lanes=2) as address:
        issued = {name: command("add", name) for name in ("ann", "bo")}
        with pytest.raises(ld.LazyDataError, match="token"):
            status_of(address)
        with ld.connect(address, 64, token=issued["ann"]) as ann, ld.connect(address, 64, token=issued["bo"]) as bo:
            assert take(ann, 1) and take(bo, 1)
            assert [peer["name"] for peer in status_of(address, issued["bo"])["peers"]] == ["ann", "bo"]
            command("revoke", "ann")
            with pytest.raises(ld.LazyDataError, match="revoked"):
                take(ann, 100)
            assert len(take(bo, 100)) == 100
    assert command("list").split()[2:] == ["ann", "revoked", "bo", "valid"]
    assert issued["bo"].encode() not in (tmp_path / "recipe.ledger").read_bytes()


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "host.invalid"])
def test_other_addresses_need_a_token(tmp_path, monkeypatch, host):
    monkeypatch.setattr(server, "_Server", lambda *_: pytest.fail("it would have listened"))
    with (
        pytest.raises(ld.LazyDataError, match="needs a token"),
        in_process(rows_recipe(tmp_path), network={"host": host}),
    ):
        pass
    with closing(Ledger(tmp_path / "l")) as ledger:
        assert Authenticator(host, "secret", ledger).admit("Bearer secret") is None


def test_a_shared_token_that_no_peer_could_send_is_refused(tmp_path):
    with closing(Ledger(tmp_path / "l")) as ledger, pytest.raises(ld.LazyDataError, match="no spaces"):
        Authenticator("127.0.0.1", "secret\n", ledger)


def test_tls(tmp_path):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
    recipe, pair = rows_recipe(tmp_path), (issued.cert_chain_pems[0].bytes(), issued.private_key_pem.bytes())
    with in_process(recipe, lanes=1, network={"tls": pair}) as address:
        with ld.connect(address, 4, tls_ca=tmp_path / "ca.pem") as loader:
            assert ids(take(loader, 1)) == [0, 1, 2, 3]
        for target, ca in (address, tmp_path / "other.pem"), (address.replace("+tls", ""), None):
            with pytest.raises(ld.LazyDataError, match="agree on TLS"):
                take(ld.connect(target, 4, tls_ca=ca, patience=0), 1)
    with pytest.raises(ld.LazyDataError, match="PEM"), in_process(recipe, lanes=1, network={"tls": (b"no", b"no")}):
        pass


def test_bad_messages_are_refused_while_a_good_peer_goes_on(tmp_path):
    recipe = rows_recipe(tmp_path, [400] * 2)
    with in_process(recipe, lanes=2, epochs=1) as address, ld.connect(address, 4) as good:
        bad = RawPeer(address)
        bad.acquire()
        bad.fetch(batches=2)
        seen = []
        for attempt, problem in [
            (lambda: bad.send("acquire", b" " * (wire.MAX_MESSAGE_BYTES + 1)), "at most"),
            (lambda: bad.send("acquire", b"\xff{"), "not valid"),
            (lambda: bad.send("heartbeat", b"[" * 100_000), "not valid"),
            (lambda: bad.send("dance", b""), "does not know"),
            (lambda: bad.call("acquire", name="x" * 101, batch_size=1), "not valid"),
            (lambda: bad.call("acquire", name="x", batch_size=8193), "not valid"),
            (lambda: bad.call("acquire", name="x", batch_size=1, run="other"), "another ledger"),
            (lambda: bad.fetch(-1), "not valid"),
            (lambda: bad.fetch(12), "outside"),
            (lambda: bad.fetch(batches=4096), "at most"),
            (lambda: bad.report(0, lane=2), "no lane 2"),
            (lambda: bad.report(12), "claims more"),
            (lambda: bad.report(8, delivered=4), "claims more"),
            (lambda: bad.report(8, ending="finish"), "not at its end"),
        ]:
            assert problem in attempt()["error"]
            seen += ids(take(good, 1))
        assert bad.report(0, ending="release") == {"lost": []}
        assert sorted(seen + ids(take(good))) == list(range(800))


def test_leases_and_unacknowledged_items_are_limited(tmp_path, monkeypatch):
    monkeypatch.setattr("lazydata.service.leases.MAX_UNACKNOWLEDGED", 8)
    with in_process(rows_recipe(tmp_path, [6400], group=100)) as address:
        greedy = RawPeer(address)
        assert [greedy.acquire()["outcome"] for _ in range(17)] == ["granted"] * 16 + ["limit"]
        other = RawPeer(address)
        other.acquire()
        assert other.fetch(batches=2) == {"outcome": "more", "fault": None}
        assert "acknowledge" in other.fetch(8)["error"]
