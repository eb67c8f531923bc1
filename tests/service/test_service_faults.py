"""A lane with bad data, a slow link, and a connection that dies without a word."""

import json
import random
import socket
import threading
import time
from contextlib import contextmanager, suppress

import pytest

import lazydata as ld
from corpus import ids, take, write_jsonl, write_rows
from lazydata.base.errors import BadData
from lazydata.cli.service import status
from servers import RawPeer, Served, in_process, rows_recipe, status_of
from standin_hub import StandinHub


def break_line(path, number):
    lines = path.read_text().splitlines(keepends=True)
    lines[number - 1] = "{".ljust(len(lines[number - 1]) - 1, "x") + "\n"
    path.write_text("".join(lines))


def test_new_peers_are_given_the_sound_lanes_and_status_names_the_line(tmp_path, capsys):
    recipe = rows_recipe(tmp_path, [1000] * 4, first=1000, format="jsonl")
    break_line(tmp_path / "rows" / "part-000.jsonl", 50)
    with in_process(recipe, lanes=4, epochs=1) as address:
        for _ in range(6):
            with ld.connect(address, 4) as peer:
                assert len(ids(take(peer, 30))) == 120
        found = status_of(address)
        status(address)
    [fault] = found["faults"]
    assert "part-000.jsonl, line 50" in fault["error"] and "on_error: skip" in fault["remedy"]
    assert found["lanes"]["stopped"] == len(fault["lanes"]) == 1
    assert "line 50" in (shown := capsys.readouterr().out) and "on_error: skip" in shown


def test_the_remedy_finishes_the_epoch_over_the_same_ledger(tmp_path):
    recipe, seen = rows_recipe(tmp_path, [100] * 4, first=1000, format="jsonl"), []
    break_line(tmp_path / "rows" / "part-002.jsonl", 50)
    with in_process(recipe, lanes=4, epochs=1) as address, pytest.raises(ld.LazyDataError, match="line 50"):
        for batch in ld.connect(address, 4):
            seen += ids([batch])
    assert len(seen) >= 300
    recipe.write_text(recipe.read_text().replace("path: rows", "path: rows, on_error: skip"))
    with in_process(recipe, lanes=4, epochs=1) as address:
        seen += ids(ld.connect(address, 4))
    assert sorted(seen) == [id for id in range(1000, 1400) if id != 1249]


def edit_row(folder, id):
    """Change the text of one row, and not the size of its file."""
    for path in folder.iterdir():
        path.write_text(path.read_text().replace(f'"row {id}"', f'"ROW {id}"'))


def test_a_restarted_server_does_not_serve_a_lane_whose_data_was_edited(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("lazydata.order.in_memory._FILE_BYTES", 1 << 40)  # All lanes would share a source in memory.
    recipe = rows_recipe(tmp_path, [100] * 2, "shuffle: 50", format="jsonl")
    lanes = [ids(take(ld.load(recipe).batches(4, lanes=2, epochs=1))[lane::2]) for lane in range(2)]
    with in_process(recipe, lanes=2, epochs=1) as address, ld.connect(address, 4) as loader:
        assert ids(take(loader, 1)) == lanes[0][:4]
        loader.acknowledge()
    edit_row(tmp_path / "rows", lanes[0][4])
    seen = []
    with in_process(recipe, lanes=2, epochs=1) as address:
        with pytest.raises(ld.LazyDataError, match=r"not those that the state was saved with.*edited in place"):
            for batch in ld.connect(address, 4):
                seen += ids([batch])
        [fault] = status_of(address)["faults"]
    assert seen == lanes[1]
    assert fault["lanes"] == [0] and "has changed" in fault["error"] and "lane 0 has stopped" in caplog.text


def test_a_peer_that_outlives_the_restart_loses_the_edited_lane(tmp_path):
    recipe = rows_recipe(tmp_path, [100], "shuffle: 50", format="jsonl")
    with in_process(recipe, lanes=1) as address:
        peer = RawPeer(address)
        peer.acquire()
        peer.fetch(batches=2)
        peer.report(4)
    edit_row(tmp_path / "rows", ids(take(ld.load(recipe).batches(4, lanes=1), 2))[-1])
    with in_process(recipe, lanes=1) as address:
        peer.client = RawPeer(address).client
        assert peer.report(8) == {"lost": [0]}
        found = status_of(address)
    assert (found["acknowledged"], found["lanes"]["stopped"]) == (4, 1)
    assert "has changed" in found["faults"][0]["error"]


@pytest.mark.slow
def test_a_peer_that_reads_for_itself_reports_bad_data_and_moves_on(tmp_path):
    write_rows(tmp_path / "rows", [1000] * 2, first=1000, format="jsonl")
    break_line(tmp_path / "rows" / "part-000.jsonl", 50)
    (recipe := tmp_path / "recipe.yaml").write_text("sources: {rows: {path: owner/rows}}")
    script = """
        import sys, lazydata as ld
        from corpus import ids, take
        with ld.connect(sys.argv[1], 4) as peer:
            print(ids(take(peer, 50)))
    """
    with StandinHub() as hub:
        hub.add_repo("owner/rows", tmp_path / "rows")
        with Served(recipe, "--mode=recipe", "--lanes=2", "--epochs=1", env=hub.environment()) as server:
            assert set(json.loads(hub.run(script, server.address))) >= set(range(2000, 2100))
            [fault] = status_of(server.address)["faults"]
    assert "line 50" in fault["error"]


class Proxy:
    """Forwards to a port. After `drop`, open connections stay open and carry nothing; so do new ones if `is_down`.

    With `bits`, all connections share a link of so many bits a second each way, behind a deep buffer.
    """

    def __init__(self, listener, port, bits=None):
        self._bits, self._links = bits, (threading.Lock(), threading.Lock())
        self.address, self.is_down = f"grpc://127.0.0.1:{listener.getsockname()[1]}", False
        self.sockets, self._dropped = [], set()
        threading.Thread(target=self._accept, args=(listener, port), daemon=True).start()

    def drop(self):
        self._dropped.update(self.sockets)

    def _accept(self, listener, port):
        with suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                self.sockets += ends
                for pair, link in zip((ends, ends[::-1]), self._links, strict=True):
                    threading.Thread(target=self._forward, args=(*pair, link), daemon=True).start()

    def _forward(self, source, sink, link):
        with suppress(OSError):
            while data := source.recv(1400 if self._bits else 1 << 16):
                with link:
                    time.sleep(8 * len(data) / self._bits if self._bits else 0)
                if not self.is_down and source not in self._dropped:
                    sink.sendall(data)


@contextmanager
def proxied(address, bits=None):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        proxy = Proxy(listener, int(address.rpartition(":")[2]), bits)
        try:
            yield proxy
        finally:
            for end in listener, *proxy.sockets:
                with suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)
                end.close()


@pytest.mark.slow
def test_a_peer_leaves_a_silent_connection_for_a_new_one_and_gives_up_if_all_are_silent(tmp_path):
    with in_process(rows_recipe(tmp_path), lanes=1) as address, proxied(address) as proxy:
        with ld.connect(proxy.address, 400, patience=5) as loader:
            seen = ids(take(loader, 2))
            proxy.drop()
            assert seen + ids(take(loader, 98)) == [*range(400)] * 100
            assert len(proxy.sockets) > 2
            proxy.is_down, start = True, time.monotonic()
            with pytest.raises(ld.LazyDataError, match="no answer"):
                take(loader, 1000)
        assert time.monotonic() - start < 60  # Without pings, the system notices after a quarter of an hour.


@pytest.mark.slow
def test_a_peer_on_a_slow_link_makes_progress_and_keeps_its_lease(tmp_path, caplog):
    """Each batch takes longer to arrive than a lease lasts."""
    texts = [random.Random(id).randbytes(900).hex() for id in range(1000)]
    write_jsonl(tmp_path / "rows.jsonl", [{"id": id, "text": text} for id, text in enumerate(texts)])
    (recipe := tmp_path / "recipe.yaml").write_text("sources: {rows: {path: rows.jsonl}}")
    with in_process(recipe, lanes=1, lease_seconds=3) as address, proxied(address, 64_000) as proxy:
        with ld.connect(proxy.address, 32, acknowledge="manual") as loader:
            for number in range(2):
                assert take(loader, 1)[0]["text"] == texts[32 * number : 32 * number + 32]
            loader.acknowledge()
            assert loader.stats()["leases"] == {"granted": 1, "lost": 0}
        assert status_of(address)["acknowledged"] == 64
    assert "does not answer" not in caplog.text


def test_status_names_the_line_until_the_lane_is_tried_again(tmp_path):
    recipe = rows_recipe(tmp_path, [100], format="jsonl")
    break_line(tmp_path / "rows" / "part-000.jsonl", 50)
    with in_process(recipe, lanes=1, epochs=1, stall_seconds=3) as address:
        with pytest.raises(ld.LazyDataError, match="line 50"):
            list(ld.connect(address, 4))
        time.sleep(3.1)
        assert "line 50" in status_of(address)["faults"][0]["error"]


def test_a_fault_of_one_machine_is_not_called_bad_data(tmp_path):
    class Lacking(ld.Task):
        columns = ("id",)

        def build(self, rows, keys, counts):
            raise ImportError("no such package here")

    with pytest.raises(ld.LazyDataError, match="no such package") as caught:
        take(ld.source(write_rows(tmp_path / "rows", [10])).build(Lacking()).batches(2), 1)
    assert not isinstance(caught.value, BadData)
