"""A remote peer against the local loader, and a crowd of peers that hold leases. All on loopback."""

import os
import re
import resource
import secrets
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import yaml

from harness import Figures, Meter, command_line, measure, report
from sop import BATCH_SIZE, LENGTH, SHUFFLE, WEIGHTS, copy_corpora

LANES = 8
CROWD_THREADS = 16
CROWD_BATCH_SIZE = 4
JOIN_THREADS = 4
JOIN_PERIODS = 2
BEATS_PER_LEASE = 4  # As an idle `ld.connect` does.
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "LAZYDATA_TOKEN": secrets.token_hex(16)}
COLUMNS = {
    "tokens_per_second": ("Tokens per s", ",.0f"),
    "share": ("Of local", ".0%"),
    "cpu_seconds": ("CPU s", ".2f"),
    "server_cpu_seconds": ("Server CPU s", ".2f"),
    "connections": ("Connections", ","),
    "heartbeats": ("Heartbeats", ","),
    "false_expiries": ("Expiries", ","),
    "longest_silence": ("Longest gap s", ".1f"),
    "server_mb": ("Server MB", ",.1f"),
}


@contextmanager
def served(recipe: Path, *options: str) -> Iterator[tuple[str, int]]:
    """The address and process id of a new server with a new ledger."""
    with TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "lazydata", "serve", str(recipe), "--port=0", f"--ledger={folder}/ledger"]
        with subprocess.Popen([*command, *options], env=os.environ | OFFLINE, stdout=subprocess.PIPE, text=True) as run:
            try:
                if not (address := re.search(r"grpc\S+", run.stdout.readline())):
                    sys.exit("the server did not start")
                yield address[0], run.pid
            finally:
                run.terminate()


def cpu_seconds(pid: int) -> float:
    return sum(psutil.Process(pid).cpu_times()[:2])


def drain(meter: Meter, loader: Any) -> Figures:
    with loader:
        meter.restart()
        for _ in loader:
            pass
        tokens, seconds = loader.stats()["tokens"], meter.seconds
    return {"tokens": tokens, "tokens_per_second": tokens / seconds}


def run_local(meter: Meter, recipe: Path, threads: int) -> Figures:
    import lazydata as ld

    return drain(meter, ld.load(recipe).batches(BATCH_SIZE, epochs=1, lanes=LANES, threads=threads))


def run_remote(meter: Meter, address: str, server: int, lanes: int, tokenizer: Path) -> Figures:
    import lazydata as ld

    ld.SOP(str(tokenizer), max_length=LENGTH).layout.prepare()  # The local loader also loads kernels off the clock.
    before = cpu_seconds(server)
    figures = drain(meter, ld.connect(address, BATCH_SIZE, lanes=lanes))
    return {**figures, "server_cpu_seconds": cpu_seconds(server) - before}


class SimulatedPeer:
    """Has a connection and a lease of its own. It fetches `batches` on joining, and each beat acknowledges one."""

    def __init__(self, address: str, batches: int) -> None:
        from lazydata.service import wire
        from lazydata.service.channel import Channel, Endpoint

        self.channel = Channel(Endpoint.checked(address, None, None), patience=5)
        self._identity = {"run": self.channel.call("hello", None, wire.Hello)[0].run, "peer": secrets.token_hex(16)}
        request = wire.Acquire(**self._identity, name="simulated", batch_size=CROWD_BATCH_SIZE)
        grant, _ = self.channel.call("acquire", request, wire.Grant)
        assert grant.outcome == "granted"
        self._lease = {"lane": grant.lane, "fence": grant.fence}
        fetch = wire.Fetch(**self._identity, **self._lease, offset=grant.offset, batches=batches)
        self.channel.call("fetch", fetch, wire.Fetched)
        self.offset, self.heartbeats, self.longest_silence, self._heard = grant.offset, 0, 0.0, time.monotonic()

    def beat(self) -> None:
        from lazydata.service import wire

        self.offset += CROWD_BATCH_SIZE
        progress = wire.Report(**self._lease, delivered=self.offset, acknowledged=self.offset)
        self.channel.call("heartbeat", wire.Heartbeat(**self._identity, reports=[progress]), wire.Renewal)
        now = time.monotonic()
        self.longest_silence, self._heard = max(self.longest_silence, now - self._heard), now
        self.heartbeats += 1


def run_crowd(meter: Meter, address: str, server: int, size: int, lease_seconds: float, periods: int) -> Figures:
    """Peers join for at most two lease periods. Then they all hold on for `periods` more."""
    from lazydata.service.wire import Status

    peers: list[SimulatedPeer] = []
    interval, start, before = lease_seconds / BEATS_PER_LEASE, time.monotonic(), cpu_seconds(server)
    beats, done = (JOIN_PERIODS + periods + 1) * BEATS_PER_LEASE, threading.Event()

    def join(_: int) -> None:
        if meter.seconds < JOIN_PERIODS * lease_seconds:
            peers.append(SimulatedPeer(address, beats))

    def drive(thread: int) -> None:
        for beat in range(beats):
            for index in range(thread, size, CROWD_THREADS):
                if done.wait(max(0, start + (beat + index / size) * interval - time.monotonic())):
                    return
                if index < len(peers):
                    peers[index].beat()

    meter.restart()
    process = psutil.Process(server)
    with ThreadPoolExecutor(CROWD_THREADS) as pool:
        drivers = pool.map(drive, range(CROWD_THREADS))
        try:
            with ThreadPoolExecutor(JOIN_THREADS) as door:
                list(door.map(join, range(size)))
            join_seconds, memory = meter.seconds, [process.memory_info().rss / 1e6]
            for _ in range(periods):
                time.sleep(lease_seconds)
                memory.append(process.memory_info().rss / 1e6)
        finally:
            done.set()
        list(drivers)
    status = peers[0].channel.call("status", None, Status, timeout=60)[0].root
    return {
        "connections": sum(link.status == psutil.CONN_ESTABLISHED for link in process.net_connections()),
        "leases_held": status["lanes"]["leased"],
        "heartbeats": sum(peer.heartbeats for peer in peers),
        "peers": len(peers),
        "join_seconds": join_seconds,
        "items_acknowledged": status["acknowledged"],
        "false_expiries": status["expired_leases"],
        "longest_silence": max(peer.longest_silence for peer in peers),
        "server_cpu_seconds": cpu_seconds(server) - before,
        "server_mb_by_period": memory,
    }


def rates(data: Path, scratch: Path, copies: int) -> dict[str, Figures]:
    tokenizer, corpora = data / "tokenizers" / "sahajbert", copy_corpora(data / "bn", scratch / "corpora", copies)
    sources = {name: {"path": str(corpora / name), "weight": weight} for name, weight in WEIGHTS.items()}
    task = {"name": "sop", "tokenizer": str(tokenizer), "max_length": LENGTH}
    recipe = scratch / "sop.yaml"
    recipe.write_text(yaml.safe_dump({"sources": sources, "task": task, "shuffle": SHUFFLE}))
    results = {}
    for width in 1, 2:
        with served(recipe, "--epochs=1", f"--lanes={LANES}") as server:
            local = measure(run_local, recipe, width, environment=OFFLINE)
            remote = measure(run_remote, *server, width, tokenizer, environment=OFFLINE)
        assert remote["tokens"] == local["tokens"], "the two did different work"
        remote["share"] = remote["tokens_per_second"] / local["tokens_per_second"]
        results |= {f"local, threads={width}": local, f"remote, lanes={width}": remote}
    return results


def crowd(scratch: Path, size: int, lease_seconds: float, periods: int) -> dict[str, Figures]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    # Plain rows, so that the figures are those of the leases and not of a thousand shuffle windows.
    pq.write_table(pa.table({"id": range(256 * size)}), scratch / "rows.parquet", row_group_size=8192)
    recipe = scratch / "rows.yaml"
    recipe.write_text("sources: {rows: {path: rows.parquet}}")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4 * size + 256), hard))
    with served(recipe, f"--lanes={size}", f"--lease-seconds={lease_seconds}") as server:
        imports = ["lazydata.service.channel"]
        figures = measure(run_crowd, *server, size, lease_seconds, periods, imports=imports, environment=OFFLINE)
    memory = enumerate(figures["server_mb_by_period"])
    return {f"{figures['peers']:,} peers": figures} | {
        f"after {n * lease_seconds:g} s": {"server_mb": mb} for n, mb in memory
    }


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--only", choices=("rates", "crowd"))
    parser.add_argument("--copies", type=int, default=4, help="the size of the data, in copies of the corpora")
    parser.add_argument("--peers", type=int, default=1000)
    parser.add_argument("--lease-seconds", type=float, default=15)
    parser.add_argument("--periods", type=int, default=3, help="lease periods to hold on for, once all have joined")
    options = parser.parse_args()
    if min(options.copies, options.peers, options.lease_seconds, options.periods) < 1:
        parser.error("--copies, --peers, --lease-seconds and --periods must be at least 1")
    results: dict[str, Figures] = {}
    with TemporaryDirectory() as scratch:
        if options.only != "crowd":
            results |= rates(options.data, Path(scratch), options.copies)
        if options.only != "rates":
            results |= crowd(Path(scratch), options.peers, options.lease_seconds, options.periods)
    columns = {key: column for key, column in COLUMNS.items() if any(key in row for row in results.values())}
    report(results, columns, as_json=options.json)


if __name__ == "__main__":
    main()
