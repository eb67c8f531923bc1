"""The mode in which peers read the Hub themselves."""

import json
from contextlib import contextmanager

import pytest
from pyarrow import flight

import lazydata as ld
from corpus import ids, take, write_rows
from launch import free_port
from lazydata.service import wire
from servers import RawPeer, Served, in_process, rows_recipe, status_of, wait_until
from standin_hub import StandinHub
from toy import toy_tokenizer

PEER = """
    import json, sys
    import lazydata as ld
    from corpus import take

    with ld.connect(sys.argv[1], 4) as first:
        found = take(first, 30)
        first.acknowledge()
    found += take(ld.connect(sys.argv[1], 4))
    print(json.dumps([found, take(ld.load(sys.argv[2]).batches(4, epochs=1, lanes=2))]))
"""


@pytest.mark.slow
def test_peers_read_the_hub_and_go_on_from_each_others_cursors(tmp_path):
    write_rows(tmp_path / "rows", [150, 250])
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("sources: {rows: {path: owner/rows}}\nshuffle: 50")
    with StandinHub() as hub:
        hub.add_repo("owner/rows", tmp_path / "rows")
        with Served(recipe, "--mode=recipe", "--lanes=2", "--epochs=1", env=hub.environment()) as server:
            assert hub.data_bytes_sent == 0
            found, local = json.loads(hub.run(PEER, server.address, recipe))
            status = status_of(server.address)
    assert sorted(found, key=str) == sorted(local, key=str)
    assert sorted(ids(found)) == list(range(400))
    assert (status["mode"], status["repeats"], status["lanes"]["finished"]) == ("recipe", 0, 2)


def test_a_server_does_not_hand_out_local_paths(tmp_path):
    with pytest.raises(ld.LazyDataError, match="--mode instances"), in_process(rows_recipe(tmp_path), peers_read=True):
        pass


@contextmanager
def mock_server(*, without=(), **changes):
    """Answers hello with `changes` and `without` some fields, grants a lane, and sends bytes that are no batch."""
    times = {"lease_seconds": 30, "turn_items": 1000, "turn_seconds": 600}
    run = {"protocol": 1, "run": "r", "lanes": 1, "seed": 0, "epochs": None, "labels": {"": "rows"}, "info": {}}
    stream = {"forms": [[None, None]], "recipe": None, "fingerprint": None, "order": 2, "history": None}
    hello = times | run | stream | {"release": ld.__version__} | changes
    hello = {name: value for name, value in hello.items() if name not in without}
    replies = {"hello": hello, "acquire": {"outcome": "granted"}, "fetch": {"outcome": "more"}}

    class Mock(flight.FlightServerBase):
        def do_action(self, context, action):
            return [json.dumps(replies.get(action.type, {"lost": []})).encode(), b"no batch"]

    with Mock("grpc://127.0.0.1:0") as server:
        yield f"grpc://127.0.0.1:{server.port}"


def test_recipes_that_name_files_urls_or_code_are_refused(tmp_path, monkeypatch):
    folder = write_rows(tmp_path / "owner" / "rows", [10])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lazydata.sources.catalog.hub.HubSplit.resolve", lambda _: pytest.fail("it asked the Hub"))
    with StandinHub() as hub:
        url = hub.add_file(tmp_path / "owner" / "rows" / "part-000.parquet")
        places = [folder, "owner/rows", "owner/*", "../rows", "~/rows", f"file://{folder}", url, ["some/repo"]]
        on_hub = {"sources": {"a": {"path": "some/repo"}}}
        recipes = [{"sources": {"a": {"path": place}}} for place in places]
        recipes += [on_hub | {"task": {"name": "sop", "tokenizer": place}} for place in places]
        recipes += [{"sources": {"a": {"path": "some/repo", "task": {"name": "sop", "tokenizer": folder}}}}]
        recipes += [on_hub | {"task": {"name": "os.getcwd", "tokenizer": "some/repo"}}, on_hub | {"map": "os.getcwd"}]
        recipes += [{"sources": {"a": {"path": "some/repo", "endpoint": hub.url}}}]
        recipes += [on_hub | {"task": {"name": "sop", "tokenizer": "some/repo", "trust_remote_code": True}}]
        for recipe in recipes:
            with mock_server(recipe=recipe) as address, pytest.raises(ld.LazyDataError, match="the server's recipe"):
                take(ld.connect(address, 4), 1)
        assert hub.log == []


@pytest.mark.parametrize(
    ("hello", "named"),
    [
        ({"release": "9.1.0"}, "'9.1.0'"),
        ({"release": "9.1.0", "protocol": 2, "forms": None}, "'9.1.0'"),
        ({"without": ["release"]}, "does not name its release"),
        ({"without": ["release", "order", "history"]}, "does not name its release"),
    ],
    ids=str,
)
def test_a_server_of_another_release_is_refused_with_both_releases(hello, named):
    with mock_server(**hello) as address, pytest.raises(ld.LazyDataError, match="same release") as caught:
        take(ld.connect(address, 4), 1)
    assert named in str(caught.value) and f"this peer runs lazydata {ld.__version__!r}" in str(caught.value)


def test_a_peer_refuses_a_server_that_comes_back_with_another_release(tmp_path, monkeypatch, caplog):
    recipe, network = rows_recipe(tmp_path), {"port": free_port()}
    with in_process(recipe, network=network, lease_seconds=1) as address:
        loader = ld.connect(address, 64)
        take(loader, 1)
    wait_until(lambda: "does not answer" in caplog.text)
    monkeypatch.setattr(wire, "RELEASE", "9.1.0")  # The peer has imported the name, and so keeps its release.
    with in_process(recipe, network=network), pytest.raises(ld.LazyDataError, match=r"'9\.1\.0'.*same release"):
        take(loader, 1000)


@pytest.mark.parametrize(
    ("hello", "problem"),
    [({}, "damaged batch"), ({"forms": None}, "not understood"), ({"forms": [[{"masking": 3}, None]]}, "layout")],
    ids=str,
)
def test_answers_that_make_no_sense_are_refused(hello, problem):
    with mock_server(**hello) as address, pytest.raises(ld.LazyDataError, match=problem):
        take(ld.connect(address, 4), 1)


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    """A local recipe that both sides take for one on the Hub."""
    recipe = rows_recipe(tmp_path, [60, 60], "task: {name: sop, tokenizer: tokenizer}\nshuffle: 20", documents=True)
    toy_tokenizer().save_pretrained(tmp_path / "tokenizer")
    monkeypatch.setattr("lazydata.service.handler.portable", lambda path: {"path": str(path)})
    monkeypatch.setattr("lazydata.recipe.from_portable", lambda fields: ld.load(fields["path"]))
    return recipe


def test_a_peer_that_finds_other_files_stops(recipe):
    with in_process(recipe, peers_read=True) as address:
        write_rows(recipe.parent / "rows", [61], documents=True)
        with pytest.raises(ld.LazyDataError, match="the server's run"):
            take(ld.connect(address, 4), 1)


def numbers_replaced(cursor, number):
    """Every copy of `cursor` that has `number` in one place."""
    if isinstance(cursor, int):
        yield number
    for index, part in enumerate(cursor if isinstance(cursor, list) else []):
        yield from ([*cursor[:index], new, *cursor[index + 1 :]] for new in numbers_replaced(part, number))


def in_epoch(cursor, epoch):
    """`cursor` with its source's part, the only list of four, moved to the start of `epoch`."""
    if not isinstance(cursor, list):
        return cursor
    return [epoch, 0, 0, 0] if len(cursor) == 4 else [in_epoch(part, epoch) for part in cursor]


def honest_cursor(address):
    with ld.connect(address, 4) as loader:
        take(loader, 24)
    peer = RawPeer(address)
    grant = peer.acquire()
    peer.report(grant["offset"], ending="release")
    return grant["cursor"]


def test_lying_reports_are_refused(recipe):
    with in_process(recipe, peers_read=True, lanes=1, epochs=1) as address:
        late = honest_cursor(address)
        liar = RawPeer(address)
        offset = liar.acquire()["offset"]
        for cursor in None, "x", {}, [], [late], *numbers_replaced(late, -1), *numbers_replaced(late, 2**70):
            assert "does not match" in liar.report(offset + 1, cursor=cursor)["error"]
        assert "past the last epoch" in liar.report(offset + 1, cursor=in_epoch(late, 1))["error"]
        for cursor in numbers_replaced(late, 2**40):
            assert "further on" in liar.report(offset + 1, cursor=cursor)["error"]
        assert "claims more" in liar.report(2**62 - 1, cursor=late)["error"]
        assert "claims more" in liar.report(offset, delivered=2**62 - 1, ending="release")["error"]
        assert "builds nothing" in liar.fetch()["error"]
        liar.report(offset, ending="release")
        assert take(ld.connect(address, 4)) == take(ld.load(recipe).batches(4, epochs=1, lanes=1))[offset // 4 :]


def with_checks(cursor, check):
    """`cursor` with `check` at the end of each list in it but the pairs, since a mix's pairs are no cursors."""
    if not isinstance(cursor, list):
        return cursor
    parts = [with_checks(part, check) for part in cursor]
    return parts if len(parts) == 2 else [*parts, check]


@pytest.mark.parametrize("check", ["#00000000", "#" * 10_000], ids=["wrong", "long"])
def test_a_wrong_check_is_not_passed_to_the_next_holder(recipe, check):
    with in_process(recipe, peers_read=True, lanes=1) as address:
        honest, liar = honest_cursor(address), RawPeer(address)
        offset = liar.acquire()["offset"]
        assert "does not match" in liar.report(offset + 1, cursor=[*honest, check, check])["error"]
        assert liar.report(offset + 1, cursor=with_checks(honest, check), ending="release") == {"lost": []}
        assert RawPeer(address).acquire()["cursor"] == honest


def test_a_cursor_cannot_go_back_in_a_source(recipe):
    with in_process(recipe, peers_read=True, lanes=1) as address:
        honest, liar = honest_cursor(address), RawPeer(address)
        offset = liar.acquire()["offset"]
        assert liar.report(offset + 1, cursor=in_epoch(honest, 5)) == {"lost": []}
        assert "backwards" in liar.report(offset + 2, cursor=honest)["error"]


def test_a_far_fetched_cursor_does_not_stop_the_next_holder(recipe):
    with in_process(recipe, peers_read=True, lanes=1) as address:
        honest = honest_cursor(address)
    for cursor in numbers_replaced(honest, 2**32):
        recipe.with_suffix(".ledger").unlink()
        with in_process(recipe, peers_read=True, lanes=1) as address:
            liar = RawPeer(address)
            liar.acquire()
            assert liar.report(1, cursor=cursor) == {"lost": []}
            liar.report(0, ending="release")
            with ld.connect(address, 4) as loader:
                assert len(take(loader, 50)) == 50, cursor
                loader.acknowledge()
            assert status_of(address)["acknowledged"] >= 200
