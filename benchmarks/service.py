"""A remote peer against the local loader, and a crowd of peers that fetch for minutes. All on loopback."""

import os
import random
import re
import resource
import secrets
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import yaml

from harness import Figures, Meter, command_line, measure, report
from sop import BATCH_SIZE, LENGTH, SHUFFLE, WEIGHTS, copy_corpora

LANES = 8
HEARTBEAT_SECONDS = 7.5  # As in a real peer.
CROWD_BATCH_SIZE, CROWD_SHUFFLE, JOIN_SECONDS, STAY_SECONDS = 32, 256, 60, 120
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "LAZYDATA_TOKEN": secrets.token_hex(16)}
COLUMNS = {
    "tokens_per_second": ("Tokens per s", ",.0f"),
    "share": ("Of local", ".0%"),
    "cpu_seconds": ("CPU s", ".2f"),
    "server_cpu_seconds": ("Server CPU s", ".2f"),
    "items_per_second": ("Items per s", ",.0f"),
    "items_wanted_per_second": ("Wanted", ",.0f"),
    "longest_first_wait": ("Longest first wait s", ".2f"),
    "median_wait": ("Median wait s", ".3f"),
    "wait_99": ("99th percentile", ".3f"),
    "longest_wait": ("Longest", ".2f"),
    "visits": ("Visits", ","),
    "vanished": ("Vanished", ","),
    "expiries": ("Expiries", ","),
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
    """Has a connection and a lease of its own. Each turn it acknowledges its last batches and fetches more."""

    def __init__(self, address: str) -> None:
        from lazydata.service import wire
        from lazydata.service.channel import Channel, Endpoint

        self.channel = Channel(Endpoint.checked(address, None, None), patience=60)
        self._identity = {"run": self.channel.call("hello", None, wire.Hello)[0].run, "peer": secrets.token_hex(16)}
        request = wire.Acquire(**self._identity, name="simulated", batch_size=CROWD_BATCH_SIZE)
        grant, _ = self.channel.call("acquire", request, wire.Grant)
        assert grant.outcome == "granted"
        self._lease, self._offset = {"lane": grant.lane, "fence": grant.fence}, grant.offset

    def take_turn(self) -> None:
        from lazydata.service import wire
        from lazydata.service.items import decode

        self.report()
        fetch = wire.Fetch(**self._identity, **self._lease, offset=self._offset, batches=1)
        with ThreadPoolExecutor(1) as pool:
            fetching = pool.submit(self.channel.call, "fetch", fetch, wire.Fetched, timeout=600)
            while not wait([fetching], HEARTBEAT_SECONDS).done:
                self.report()
        self._offset += sum(len(items.keys) for items in decode(fetching.result()[1]))

    def report(self, ending: Any = None) -> None:
        from lazydata.service import wire

        progress = wire.Report(**self._lease, delivered=self._offset, acknowledged=self._offset, ending=ending)
        self.channel.call("heartbeat", wire.Heartbeat(**self._identity, reports=[progress]), wire.Renewal)


def run_crowd(meter: Meter, address: str, server: int, size: int, step_seconds: float, minutes: int) -> Figures:
    """Each peer has a thread. They join within `JOIN_SECONDS`, and then each wants a batch every `step_seconds`.

    A peer stays for about `STAY_SECONDS`, then leaves or vanishes, and a new one takes its place.
    """
    import numpy as np

    from lazydata.service.channel import Channel, Endpoint
    from lazydata.service.wire import Status

    firsts: list[float] = []
    waits: list[float] = []
    vanished: list[int] = []
    done, process = threading.Event(), psutil.Process(server)

    def run_peer(number: int) -> None:
        done.wait(JOIN_SECONDS * number / size)
        chance = random.Random(number)
        while not done.is_set():
            start, peer, times = time.monotonic(), SimulatedPeer(address), firsts
            leaves_at = start + chance.expovariate(1 / STAY_SECONDS)
            while not done.is_set() and start < leaves_at:
                peer.take_turn()
                times.append(waited := time.monotonic() - start)
                done.wait(step_seconds - waited)
                start, times = time.monotonic(), waits
            if not done.is_set() and chance.random() < 0.5:
                vanished.append(number)
            elif not done.is_set():
                peer.report("release")

    channel = Channel(Endpoint.checked(address, None, None), patience=60)
    with ThreadPoolExecutor(size) as pool:
        peers = pool.map(run_peer, range(size))
        try:
            time.sleep(JOIN_SECONDS + step_seconds)
            before = channel.call("status", None, Status, timeout=120)[0].root
            cpu_before, memory = cpu_seconds(server), [process.memory_info().rss / 1e6]
            meter.restart()
            for _ in range(minutes):
                time.sleep(60)
                memory.append(process.memory_info().rss / 1e6)
            after, seconds = channel.call("status", None, Status, timeout=120)[0].root, meter.seconds
        finally:
            done.set()
        list(peers)
    return {
        "leases_held": after["lanes"]["leased"],
        "items_per_second": (after["acknowledged"] - before["acknowledged"]) / seconds,
        "items_wanted_per_second": size * CROWD_BATCH_SIZE / step_seconds,
        "longest_first_wait": max(firsts),
        **dict(zip(("median_wait", "wait_99", "longest_wait"), np.percentile(waits, [50, 99, 100]), strict=True)),
        "visits": len(firsts),
        "vanished": len(vanished),
        "expiries": after["expired_leases"],
        "server_cpu_seconds": cpu_seconds(server) - cpu_before,
        "server_mb_by_minute": memory,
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


def crowd(data: Path, scratch: Path, copies: int, size: int, step_seconds: float, minutes: int) -> dict[str, Figures]:
    """Sentence-order pairs, with the small windows that a server of so many lanes needs."""
    corpora = copy_corpora(data / "bn", scratch / "crowd", copies)
    sources = {name: {"path": str(corpora / name), "weight": weight} for name, weight in WEIGHTS.items()}
    task = {"name": "sop", "tokenizer": str(data / "tokenizers" / "sahajbert"), "max_length": LENGTH}
    recipe = scratch / "crowd.yaml"
    recipe.write_text(yaml.safe_dump({"sources": sources, "task": task, "shuffle": CROWD_SHUFFLE}))
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4 * size + 256), hard))
    with served(recipe, f"--lanes={size * 5 // 4 + 8}") as server:
        imports = ["lazydata.service.channel"]
        figures = measure(run_crowd, *server, size, step_seconds, minutes, imports=imports, environment=OFFLINE)
    memory = enumerate(figures["server_mb_by_minute"])
    return {f"{size:,} peers": figures} | {f"after {minute} min": {"server_mb": mb} for minute, mb in memory}


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--only", choices=("rates", "crowd"))
    parser.add_argument("--copies", type=int, default=4, help="the size of the data, in copies of the corpora")
    parser.add_argument("--peers", type=int, default=1000)
    parser.add_argument("--step-seconds", type=float, default=8, help="how long a peer of the crowd trains on a batch")
    parser.add_argument("--minutes", type=int, default=3, help="how long the crowd fetches, once all have joined")
    options = parser.parse_args()
    if min(options.copies, options.peers, options.step_seconds, options.minutes) < 1:
        parser.error("--copies, --peers, --step-seconds and --minutes must be at least 1")
    results: dict[str, Figures] = {}
    with TemporaryDirectory() as scratch:
        if options.only != "crowd":
            results |= rates(options.data, Path(scratch), options.copies)
        if options.only != "rates":
            results |= crowd(
                options.data, Path(scratch), options.copies, options.peers, options.step_seconds, options.minutes
            )
    columns = {key: column for key, column in COLUMNS.items() if any(key in row for row in results.values())}
    report(results, columns, as_json=options.json)


if __name__ == "__main__":
    main()
