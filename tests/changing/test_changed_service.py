import json
import sqlite3
from collections import Counter
from contextlib import closing
from itertools import islice

import pytest

import lazydata as ld
from corpus import ids, take, write_rows
from launch import free_port
from servers import RawPeer, Served, in_process, status_of
from standin_hub import StandinHub

ONE = "sources: {a: {path: %sa}}\nshuffle: 30"
TWO = "sources: {a: {path: %sa, weight: 1}, b: {path: %sb, weight: 2}}\nshuffle: 30"


@pytest.fixture
def recipe(tmp_path):
    # A peer that has fetched all of its lane takes the next, so these lanes are longer than it fetches ahead.
    write_rows(tmp_path / "a", [900, 1100])
    write_rows(tmp_path / "b", [1000], first=2000)
    return tmp_path / "recipe.yaml"


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.slow
def test_peers_go_on_through_a_change_and_get_every_row_once(recipe, order):
    recipe.write_text(ONE % "")
    settings = {"epochs": 1, "order": order, "network": {"port": free_port()}}
    with in_process(recipe, lanes=2, **settings) as address:
        peers = [ld.connect(address, 4, acknowledge="manual") for _ in range(2)]
        seen = [id for peer in peers for id in ids(take(peer, 9))]
        for peer in peers:
            peer.acknowledge()
        unacknowledged = ids(take(peers[0], 1))
        earlier = RawPeer(address).identity
    recipe.write_text(TWO % ("", ""))
    with (
        pytest.raises(ld.LazyDataError, match="--allow sources --allow lanes"),
        in_process(recipe, lanes=4, **settings),
    ):
        pass
    for _ in range(2):  # The option may stay on the command line.
        with in_process(recipe, lanes=4, allow=["sources", "lanes"], **settings) as address:
            status = status_of(address)
            assert [(own["number"], own["slot"]) for own in status["changes"]] == [(1, 72)]
            assert status["acknowledged"] == 72 and status["repeats"] >= 4 and 0 < status["coverage"]["a"]["epochs"] < 1
            late = RawPeer(address)
            late.identity = earlier
            assert "connect again" in late.call("acquire", name="first release", batch_size=4)["error"]
    with in_process(recipe, lanes=4, **settings):
        for peer in peers:
            peer.acknowledge()  # It learns of the change here or with a later batch, and not by an error.
        for peer, count in zip(peers, (20, None), strict=True):
            with peer:
                for batch in islice(peer, count):
                    seen += ids([batch])
                    peer.acknowledge()
    assert sorted(seen) == list(range(3000)) and set(unacknowledged) < set(seen)
    with closing(sqlite3.connect(recipe.with_suffix(".ledger"))) as ledger:
        assert ledger.execute("PRAGMA user_version").fetchone() == (3,)


PEER = """
    import json, sys
    import lazydata as ld
    from corpus import ids, take

    found = []
    for count in json.loads(sys.argv[2]):
        with ld.connect(sys.argv[1], 4) as peer:
            found += ids(take(peer, count))
            peer.acknowledge()
    print(json.dumps(found))
"""


@pytest.mark.slow
def test_peers_that_read_for_themselves_get_the_history(recipe, tmp_path):
    with StandinHub() as hub:
        for name in "ab":
            hub.add_repo(f"owner/{name}", tmp_path / name)
        seen = Counter()
        later = "--lanes=4", "--allow=sources", "--allow=lanes"
        for text, flags, counts in (ONE % "owner/", ["--lanes=2"], [9]), (TWO % ("owner/", "owner/"), later, [1, None]):
            recipe.write_text(text)
            with Served(recipe, "--mode=recipe", "--epochs=1", *flags, env=hub.environment()) as server:
                seen.update(json.loads(hub.run(PEER, server.address, json.dumps(counts))))
    assert seen == Counter(range(3000))
